//! One call in a dump.

use std::sync::Arc;

use oxcl_core::{Backend, Signature};

use super::{stored, stored_names};

stored_names! {
    /// How far a call has come.
    pub enum CallState {
        /// It waits for earlier calls: on the host, or on its GPU.
        Queued,
        /// It has begun. On a GPU, it is the oldest call that the device has not finished.
        Running,
        /// It succeeded.
        Done,
        /// It had not succeeded when the communicator failed.
        Failed,
    }
}

stored! {
    /// What was called and how it was run: all that the repeats of a call have in common.
    #[derive(Eq, Hash)]
    pub struct Shape {
        /// Such as `all-reduce`.
        pub kind: String,
        /// Such as `f32`.
        pub dtype: String,
        /// Elements: of the whole buffer, or of one rank's part where the call has parts. An uneven call has a hash
        /// of its counts here, or 0.
        pub count: u64,
        /// Whether the ranks' parts may differ in length.
        pub uneven: bool,
        /// The size of its larger buffer, as nccl-tests counts it. An uneven call has this rank's, once
        /// it has begun.
        pub bytes: u64,
        /// The reduce op.
        pub op: Option<String>,
        /// The root, or the peer of a call between two ranks. A receive from any rank has none until it ends.
        pub root: Option<usize>,
        /// Whether the buffers are in device memory.
        pub device: bool,
        /// `native`, `nccl` or `gloo`.
        pub backend: String,
        /// `baseline` for a call that NCCL or Gloo ran; `ctran` for `native` on the GPU, `ctran_cpu` on the host.
        pub codepath: String,
        /// The algorithm, unless another library chose it.
        pub algorithm: Option<String>,
        /// The protocol, unless another library chose it.
        pub protocol: Option<String>,
        /// Sockets per peer, or CUDA blocks; 0 if that was left to the backend.
        pub channels: u32,
        /// Threads per CUDA block, or 1 on the host; 0 if that was left to another library.
        pub threads: u32,
    }
}

/// One call.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Call {
    /// What was called. Equal shapes in one list share their memory.
    pub shape: Arc<Shape>,
    /// Its number: per communicator for a collective, per pair for a send.
    pub seq: u64,
    /// How far it has come.
    pub state: CallState,
    /// When the program made it.
    pub enqueued: u64,
    /// When its turn came.
    pub started: Option<u64>,
    /// When it succeeded. For a device call, when the host saw that, which may be 2 ms late.
    pub ended: Option<u64>,
    /// How long it took by the GPU's clock, if it was one of those timed.
    pub gpu_ns: Option<u64>,
    /// The training step when the program made it.
    pub step: Option<u64>,
    /// The rank that it waited for longest, if it waited more than a few microseconds.
    pub awaited: Option<usize>,
    /// How long it waited for that rank.
    pub awaited_ns: u64,
}

impl Shape {
    /// The shape of `call` among `ranks` ranks.
    #[doc(hidden)]
    pub fn of(call: &Signature, ranks: usize) -> Self {
        let native = call.backend == Backend::Native;
        let has_peer = !crate::is_collective(call.kind);
        let codepath = match (native, call.device) {
            (false, _) => "baseline",
            (true, true) => "ctran",
            (true, false) => "ctran_cpu",
        };
        Self {
            kind: call.kind.name().to_owned(),
            dtype: call.dtype.name().to_owned(),
            count: call.count,
            uneven: call.uneven,
            bytes: crate::size_of_call(call, ranks),
            op: call.op.map(|op| op.name().to_owned()),
            root: (call.kind.has_root() || has_peer && call.root != Signature::ANY_RANK)
                .then_some(call.root as usize),
            device: call.device,
            backend: call.backend.name().to_owned(),
            codepath: codepath.to_owned(),
            algorithm: call.algorithm.filter(|_| native).map(|algorithm| algorithm.name().to_owned()),
            protocol: native.then(|| call.protocol.name().to_owned()),
            channels: u32::from(call.channels).max(u32::from(native && !call.device)),
            threads: u32::from(native && !call.device),
        }
    }
}
