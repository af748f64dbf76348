//! Settings for traces, logs and profiler plugins.

use super::settings;

settings! { TRACES:
}
