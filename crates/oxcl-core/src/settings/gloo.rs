//! Settings for the `gloo` backend.

use super::settings;

settings! { GLOO:
}
