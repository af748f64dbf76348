//! Settings for one-sided calls.

use super::settings;

settings! { WINDOWS:
}
