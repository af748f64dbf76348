//! The question that tuning answers, and the trait of those who answer it.

use oxcl_core::{Algorithm, CallKind, DataType, OpKind, Protocol};

/// All that is known of a call when it is decided how to run it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Query {
    /// What the call does.
    pub kind: CallKind,
    /// The size of its larger buffer.
    pub bytes: usize,
    /// The type of its elements.
    pub dtype: DataType,
    /// Its reduce op, if it has one.
    pub op: Option<OpKind>,
    /// Whether its buffers are on a GPU.
    pub device: bool,
    /// Whether it is an uneven all-to-all, gather or scatter, whose size no rank knows.
    pub pairwise: bool,
    /// The communicator's ranks.
    pub ranks: usize,
    /// The hosts that they are on.
    pub hosts: usize,
    /// How many collectives are in its group; 1 outside a group. NCCL calls this `numPipeOps`.
    pub grouped: usize,
    /// Whether it is persistent, or its buffers are registered. NCCL calls this `regBuff`.
    pub registered: bool,
}

impl Query {
    /// A plain call of one rank on `f32` in host memory, summing if it reduces.
    pub fn new(kind: CallKind, bytes: usize) -> Self {
        Self {
            kind,
            bytes,
            dtype: DataType::F32,
            op: kind.reduces().then_some(OpKind::Sum),
            device: false,
            pairwise: false,
            ranks: 1,
            hosts: 1,
            grouped: 1,
            registered: false,
        }
    }

    /// The same call on `ranks` ranks, spread evenly over `hosts` hosts.
    pub fn ranks(self, ranks: usize, hosts: usize) -> Self {
        Self { ranks, hosts, ..self }
    }

    /// The same call on another type.
    pub fn dtype(self, dtype: DataType) -> Self {
        Self { dtype, ..self }
    }

    /// The same call with another reduce op, if it reduces.
    pub fn op(self, op: OpKind) -> Self {
        Self { op: self.kind.reduces().then_some(op), ..self }
    }

    /// The same call on a GPU, or on the host.
    pub fn device(self, device: bool) -> Self {
        Self { device, ..self }
    }
}

/// One way to run a call.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct Candidate {
    /// Its algorithm.
    pub algorithm: Algorithm,
    /// Its protocol.
    pub protocol: Protocol,
    /// What the cost model expects of the algorithm, in microseconds.
    pub predicted_us: f64,
    /// False if it would add this call's floats in another order than the fixed one.
    pub keeps_order: bool,
}

/// How to run a call. What is `None` is left to whoever comes next in the order of precedence.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Choice {
    /// The algorithm.
    pub algorithm: Option<Algorithm>,
    /// The protocol.
    pub protocol: Option<Protocol>,
    /// Sockets per peer, or CUDA blocks: from 1 to 1024.
    pub channels: Option<usize>,
}

impl Choice {
    /// A choice of these parts.
    pub fn new(algorithm: Option<Algorithm>, protocol: Option<Protocol>, channels: Option<usize>) -> Self {
        Self { algorithm, protocol, channels }
    }
}

/// Chooses how the `native` backend runs calls.
///
/// Its answers are remembered, so they must depend on its arguments alone, and be the same on every rank.
pub trait Tuner: Send + Sync {
    /// What explanations call it.
    fn name(&self) -> String;

    /// Picks from `candidates`, of which the first is the cost model's choice. Anything else is passed over.
    ///
    /// This may run inside a collective, so it must not use the communicator.
    fn choose(&self, query: &Query, candidates: &[Candidate]) -> Choice;
}
