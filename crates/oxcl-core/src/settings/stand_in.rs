//! Settings for the stand-in `libnccl.so.2`.

use super::{parse, settings};

fn optional_switch(text: &str) -> Result<Option<bool>, String> {
    (!text.is_empty()).then(|| parse::switch(text)).transpose()
}

settings! { STAND_IN:
    /// The path of the stand-in that `oxcl run --nccl` preloads. By default, the one that came with the command.
    local STAND_IN_LIBRARY: Option<String> = parse::text, "stand_in_library", ["OXCL_STAND_IN_LIBRARY"], "";
    /// Whether the stand-in's communicators are blocking, whatever their `ncclConfig_t` says.
    local COMM_BLOCKING: Option<bool> = optional_switch, "comm_blocking", ["NCCL_COMM_BLOCKING"], "";
    /// Fields of the `ncclConfig_t` that the `nccl` backend gives to NCCL, such as `maxCTAs=8,netName=Socket`.
    local NCCL_CONFIG: Option<String> = parse::text, "nccl_config", ["OXCL_NCCL_CONFIG"], "";
}
