//! Settings for the stand-in `libnccl.so.2`.

use super::settings;

settings! { STAND_IN:
}
