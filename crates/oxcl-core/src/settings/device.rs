//! Settings for GPUs and NCCL.

use super::{parse, settings};

settings! { DEVICE:
    /// The path of `libnccl.so.2`. By default, the system's library paths and PyPI's wheels are searched.
    local NCCL_LIBRARY: Option<String> = parse::text, "nccl_library", ["OXCL_NCCL_LIBRARY"], "";
}
