//! Settings for what runs each call. A living communicator can change these.

use super::lists::{self, AlgorithmLists, ProtocolLists};
use super::{Spec, parse, settings};
use crate::named::same_name;
use crate::{Algorithm, Backend, MAX_CHANNELS, Protocol};

/// The value of one of NCCLX's `algo_*` hints.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Ctran {
    /// `orig`: the call keeps its usual backend.
    No,
    /// The call goes to `native`, with this algorithm if the value names one.
    Yes(Option<Algorithm>),
}

fn ctran(text: &str, algorithms: &[(&'static str, Algorithm)]) -> Result<Option<Ctran>, String> {
    let named = algorithms.iter().map(|&(name, algorithm)| (name, Some(Ctran::Yes(Some(algorithm)))));
    let values = [("auto", None), ("orig", Some(Ctran::No)), ("ctran", Some(Ctran::Yes(None)))];
    let values = values.into_iter().chain(named);
    let names = || values.clone().map(|(name, _)| name).collect::<Vec<_>>().join(", ");
    let found = values.clone().find(|(name, _)| same_name(name, text));
    found.map(|(_, value)| value).ok_or_else(|| format!("expected one of {}", names()))
}

fn ctran_plain(text: &str) -> Result<Option<Ctran>, String> {
    ctran(text, &[])
}

fn ctran_all_reduce(text: &str) -> Result<Option<Ctran>, String> {
    use Algorithm::*;
    ctran(text, &[("ctdirect", TwoLevel), ("ctring", Ring), ("ctarg", TwoShot)])
}

fn ctran_all_gather(text: &str) -> Result<Option<Ctran>, String> {
    use Algorithm::*;
    ctran(text, &[("ctdirect", OneShot), ("ctring", Ring), ("ctrd", HalvingDoubling), ("ctbrucks", Pat)])
}

fn pat_average_hint(text: &str) -> Result<bool, String> {
    match text.trim() {
        "avg:patavg" => Ok(true),
        "" | "orig" => Ok(false),
        _ => Err("expected avg:patavg or orig".to_owned()),
    }
}

/// Whether a living communicator can change this setting.
pub fn is_live(spec: &Spec) -> bool {
    CHOICES.iter().any(|live| live.hint == spec.hint)
}

settings! { CHOICES:
    /// The algorithm for every call that can use it, which then runs on `native`.
    shared ALGORITHM: Option<Algorithm> = parse::auto_or, "algorithm", ["OXCL_ALGORITHM"], "auto";
    /// The protocol on shared memory: `ll` or `simple`. With `auto`, the message size chooses.
    shared PROTOCOL: Option<Protocol> = parse::auto_or, "protocol", ["OXCL_PROTOCOL"], "auto";
    /// Sockets per peer for host calls (at most 8 are used), and CUDA blocks per kernel for device calls.
    shared CHANNELS: Option<usize> = parse::auto_or_number::<1, MAX_CHANNELS>, "channels",
        ["OXCL_CHANNELS", "NCCL_NCHANNELS"], "auto";
    /// The algorithms that `native` may choose from, in NCCL's syntax: `ring,tree`, `^ring` or
    /// `ring;allreduce:tree`.
    shared ALGORITHMS: AlgorithmLists = lists::algorithms, "algorithms", ["NCCL_ALGO"], "";
    /// The protocols that `native` may choose from, in the same syntax.
    shared PROTOCOLS: ProtocolLists = lists::protocols, "protocols", ["NCCL_PROTO"], "";
    /// Lets the cost model choose algorithms that add floats in another order than the fixed one.
    shared ANY_ORDER: bool = parse::switch, "any_order", ["OXCL_ANY_ORDER"], "0";
    /// Runs every averaging reduce-scatter by PAT, with one division at the final write. This wins over
    /// `ncclx.comm.algo_reducescatter`.
    shared PAT_AVERAGE: bool = parse::switch, "pat_average", ["NCCL_REDUCESCATTER_PAT_AVG_ENABLE"], "0";
    /// `avg:patavg` turns on what `pat_average` does.
    shared PAT_AVERAGE_HINT: bool = pat_average_hint, "ncclx.comm.algo_reducescatter", [], "orig";
    /// The backend for all-reduces, over `backend`. `nccl` applies to device buffers only.
    shared ALL_REDUCE_BACKEND: Option<Backend> = parse::auto_or, "backend.all-reduce", [], "auto";
    /// Likewise for broadcasts.
    shared BROADCAST_BACKEND: Option<Backend> = parse::auto_or, "backend.broadcast", [], "auto";
    /// Likewise for reduces.
    shared REDUCE_BACKEND: Option<Backend> = parse::auto_or, "backend.reduce", [], "auto";
    /// Likewise for all-gathers.
    shared ALL_GATHER_BACKEND: Option<Backend> = parse::auto_or, "backend.all-gather", [], "auto";
    /// Likewise for reduce-scatters.
    shared REDUCE_SCATTER_BACKEND: Option<Backend> = parse::auto_or, "backend.reduce-scatter", [], "auto";
    /// Likewise for all-to-alls.
    shared ALL_TO_ALL_BACKEND: Option<Backend> = parse::auto_or, "backend.all-to-all", [], "auto";
    /// Likewise for gathers.
    shared GATHER_BACKEND: Option<Backend> = parse::auto_or, "backend.gather", [], "auto";
    /// Likewise for scatters.
    shared SCATTER_BACKEND: Option<Backend> = parse::auto_or, "backend.scatter", [], "auto";
    /// Likewise for barriers. With `nccl`, a barrier sums one byte on the GPU.
    shared BARRIER_BACKEND: Option<Backend> = parse::auto_or, "backend.barrier", [], "auto";
    /// Likewise for sends and receives.
    shared SEND_RECV_BACKEND: Option<Backend> = parse::auto_or, "backend.send-recv", [], "auto";
    /// Sends every call to `native`, but for those whose `algo_*` hint is `orig`.
    shared USE_CTRAN: bool = parse::switch, "ncclx.comm.useCtran", [], "0";
    /// `ctran` sends all-reduces to `native`. So do `ctdirect`, `ctring` and `ctarg`, as `two-level`, `ring` and
    /// `two-shot`.
    shared ALL_REDUCE_CTRAN: Option<Ctran> = ctran_all_reduce, "algo_allreduce", [], "auto";
    /// `ctran` sends all-gathers to `native`. So do `ctdirect`, `ctring`, `ctrd` and `ctbrucks`, as `one-shot`,
    /// `ring`, `halving-doubling` and `pat`.
    shared ALL_GATHER_CTRAN: Option<Ctran> = ctran_all_gather, "algo_allgather", [], "auto";
    /// `ctran` sends uneven all-to-alls to `native`.
    shared ALL_TO_ALL_V_CTRAN: Option<Ctran> = ctran_plain, "algo_alltoallv", [], "auto";
    /// `ctran` sends sends and receives to `native`.
    shared SEND_RECV_CTRAN: Option<Ctran> = ctran_plain, "algo_sendrecv", [], "auto";
}
