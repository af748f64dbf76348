//! Settings for how calls are run, which are fixed when a communicator is made.

use std::time::Duration;

use super::{parse, settings};
use crate::Backend;

/// NCCL spells `auto` as a negative number.
fn is_auto(text: &str) -> bool {
    text.trim().eq_ignore_ascii_case("auto") || text.trim().parse::<i64>().is_ok_and(i64::is_negative)
}

fn threads(text: &str) -> Result<Option<u32>, String> {
    match text.trim().parse() {
        Ok(threads @ 32..=1024) if threads % 32 == 0 => Ok(Some(threads)),
        _ if is_auto(text) => Ok(None),
        _ => Err("expected a multiple of 32 up to 1024, or auto".to_owned()),
    }
}

fn buffer_size(text: &str) -> Result<Option<usize>, String> {
    match parse::bytes(text) {
        Ok(bytes @ 1024..) => Ok(Some(1 << bytes.ilog2())),
        _ if is_auto(text) => Ok(None),
        _ => Err("expected a size of 1K or more, or auto".to_owned()),
    }
}

settings! { GENERAL:
    /// The backend: `native`, `nccl` or `gloo`. With `auto`, device buffers go to NCCL when every rank has it and
    /// a GPU of its own, and all else to `native`.
    shared BACKEND: Option<Backend> = parse::auto_or, "backend", ["OXCL_BACKEND"], "auto";
    /// Seconds that a call, or start-up, may wait for other ranks.
    local TIMEOUT: Duration = parse::seconds, "timeout", ["OXCL_TIMEOUT"], "600";
    /// Threads in each CUDA block of `native`'s collectives. At most 256 are used.
    local THREADS: Option<u32> = threads, "threads", ["OXCL_THREADS", "NCCL_NTHREADS"], "auto";
    /// The most bytes that a collective of `native` stages in one message, rounded down to a power of two.
    shared BUFFER_SIZE: Option<usize> = buffer_size, "buffer_size", ["OXCL_BUFFER_SIZE", "NCCL_BUFFSIZE"], "auto";
    /// A [tuner file](tuning.md#tuner-files), or `none`. By default, `nccl_tuner.conf` if the working directory
    /// has one.
    local TUNER_FILE: Option<String> = parse::text, "tuner_file", ["OXCL_TUNER_FILE", "NCCL_TUNER_CONFIG_FILE"], "";
    /// A [tuner plugin](plugins.md#tuner-plugins), by path or by name, or `none`. By default, `libnccl-tuner.so` if the
    /// system has one.
    local TUNER_PLUGIN: Option<String> = parse::text, "tuner_plugin", ["OXCL_TUNER_PLUGIN", "NCCL_TUNER_PLUGIN"], "";
}
