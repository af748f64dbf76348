//! Settings for how calls are routed and run.

use std::time::Duration;

use super::{parse, settings};
use crate::{Algorithm, Backend, MAX_CHANNELS, Protocol};

fn pat_average_hint(text: &str) -> Result<bool, String> {
    match text.trim() {
        "avg:patavg" => Ok(true),
        "" | "orig" => Ok(false),
        _ => Err("expected avg:patavg or orig".to_owned()),
    }
}

settings! { GENERAL:
    /// The backend: `native` or `nccl`. With `auto`, device buffers go to NCCL when every rank has it and a
    /// GPU of its own, and all else to `native`.
    shared BACKEND: Option<Backend> = parse::auto_or, "backend", ["OXCL_BACKEND"], "auto";
    /// Seconds that a call, or start-up, may wait for other ranks.
    local TIMEOUT: Duration = parse::seconds, "timeout", ["OXCL_TIMEOUT"], "600";
    /// The algorithm for every `native` call that can use it. With `auto`, a cost model chooses.
    shared ALGORITHM: Option<Algorithm> = parse::auto_or, "algorithm", ["OXCL_ALGORITHM"], "auto";
    /// The protocol on shared memory: `ll` or `simple`. With `auto`, the message size chooses.
    shared PROTOCOL: Option<Protocol> = parse::auto_or, "protocol", ["OXCL_PROTOCOL"], "auto";
    /// Sockets per peer for host calls (at most 8 are used), and CUDA blocks per kernel for device calls.
    shared CHANNELS: Option<usize> = parse::auto_or_number::<1, MAX_CHANNELS>, "channels", ["OXCL_CHANNELS"], "auto";
    /// Lets the cost model choose algorithms that add floats in another order than the fixed one.
    shared ANY_ORDER: bool = parse::switch, "any_order", ["OXCL_ANY_ORDER"], "0";
    /// Runs every averaging reduce-scatter by PAT, with one division at the final write. This wins over
    /// `ncclx.comm.algo_reducescatter`.
    shared PAT_AVERAGE: bool = parse::switch, "pat_average", ["NCCL_REDUCESCATTER_PAT_AVG_ENABLE"], "0";
    /// `avg:patavg` turns on what `pat_average` does.
    shared PAT_AVERAGE_HINT: bool = pat_average_hint, "ncclx.comm.algo_reducescatter", [], "orig";
}
