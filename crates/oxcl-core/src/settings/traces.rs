//! Settings for traces, logs and profiler plugins.

use std::time::Duration;

use super::{parse, settings};
use crate::named::named_enum;

named_enum! {
    /// A kind of file in the trace directory.
    TraceFormat {
        /// oxcl's own dumps.
        Json = "json",
        /// Dumps as PyTorch's flight recorder writes them.
        Flight = "flight",
        /// Each call as it ends, in JSON Lines.
        Lines = "lines" | "jsonl",
    }
}

named_enum! {
    /// How much is logged. The aliases are NCCL's names.
    LogLevel {
        /// Nothing.
        Off = "off" | "none",
        /// Errors.
        Error = "error",
        /// Also warnings.
        Warn = "warn" | "version",
        /// Also choices and slow calls.
        Info = "info" | "abort",
        /// Also what was tried.
        Debug = "debug",
        /// Everything.
        Trace = "trace",
    }
}

fn formats(text: &str) -> Result<Vec<TraceFormat>, String> {
    text.split(',').map(|name| name.parse().map_err(|error| format!("{error}, or a list of them"))).collect()
}

fn name(text: &str) -> Result<Option<String>, String> {
    if text.len() > 256 { Err("expected at most 256 bytes".to_owned()) } else { parse::text(text) }
}

fn period(text: &str) -> Result<u32, String> {
    text.trim().parse().map_err(|_| "expected a whole number".to_owned())
}

/// NCCL passes over a level that it does not know.
fn nccl_level(text: &str) -> Result<Option<LogLevel>, String> {
    Ok(text.parse().ok())
}

fn thresholds(text: &str) -> Result<Vec<(String, Duration)>, String> {
    let rule = |rule: &str| {
        let (prefix, milliseconds) = rule.trim().rsplit_once(':')?;
        let threshold = match milliseconds.trim() {
            "-1" => parse::LONGEST_WAIT,
            number => Duration::from_millis(number.parse().ok()?).min(parse::LONGEST_WAIT),
        };
        Some((if prefix == "ANY" { "" } else { prefix }.to_owned(), threshold))
    };
    let rules: Option<_> = text.split(',').filter(|rule| !rule.is_empty()).map(rule).collect();
    rules.ok_or_else(|| "expected a list such as data:500,ANY:-1".to_owned())
}

settings! { TRACES:
    /// What traces, logs and profilers call the communicator.
    local NAME: Option<String> = name, "name", [], "";
    /// The directory for dumps, which are written on failure, on close and on request.
    local TRACE_DIR: Option<String> = parse::text, "trace_dir", ["OXCL_TRACE_DIR"], "";
    /// What is written there: a list of `json`, `flight` (PyTorch's flight recorder) and `lines` (each call as
    /// it ends).
    local TRACE_FORMATS: Vec<TraceFormat> = formats, "trace_formats", ["OXCL_TRACE_FORMATS"], "json";
    /// One in this many device calls is timed on the GPU: with 1 all, with 0 none.
    local TRACE_GPU_EVERY: u32 = period, "trace_gpu_every", ["OXCL_TRACE_GPU_EVERY"], "100";
    /// Seconds from which a call is logged as slow, at the level `info`.
    local SLOW_CALL: Duration = parse::seconds, "slow_call", ["OXCL_SLOW_CALL"], "1";
    /// Seconds from which a call is logged as a warning, even while it still waits.
    local VERY_SLOW_CALL: Duration = parse::seconds, "very_slow_call", ["OXCL_VERY_SLOW_CALL"], "60";
    /// `slow_call` by the start of a communicator's name, as a list of `prefix:milliseconds`. The longest prefix
    /// wins, `ANY` fits all, and -1 is never.
    local SLOW_CALL_BY_NAME: Vec<(String, Duration)> = thresholds, "slow_call_by_name",
        ["NCCL_COLLTRACE_SLOW_COLL_THRESHOLD_BY_PG"], "";
    /// What is printed on stderr: `off`, `error`, `warn`, `info`, `debug` or `trace`. With `auto`, `NCCL_DEBUG`
    /// decides.
    local LOG: Option<LogLevel> = parse::auto_or, "log", ["OXCL_LOG"], "auto";
    /// The same, by NCCL's names: `WARN`, `INFO` or `TRACE`.
    local NCCL_DEBUG: Option<LogLevel> = nccl_level, "nccl_debug", ["NCCL_DEBUG"], "";
    /// An NCCL profiler plugin: a path, `NAME` for `libnccl-profiler-NAME.so`, or `none`. By default,
    /// `libnccl-profiler.so` if there is one.
    local PROFILER_PLUGIN: Option<String> = parse::text, "profiler_plugin",
        ["OXCL_PROFILER_PLUGIN", "NCCL_PROFILER_PLUGIN"], "";
}
