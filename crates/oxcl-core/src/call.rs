//! What a call is, in the terms that all ranks must agree on.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::named::named_enum;
use crate::{DataType, OpKind};

/// The largest world size. A root has 24 bits in a signature.
pub const MAX_RANKS: usize = (1 << 24) - 1;

/// The most channels that one call can use.
pub const MAX_CHANNELS: usize = 1024;

/// Folds `word` into a running hash, alike on every rank. Changing any one word changes the result.
#[inline]
pub const fn mix(hash: u64, word: u64) -> u64 {
    (hash.rotate_left(29) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

named_enum! {
    /// What a call does.
    CallKind {
        /// Every rank gets the reduction of all inputs.
        AllReduce = "all-reduce",
        /// Every rank gets the root's buffer.
        Broadcast = "broadcast",
        /// The root gets the reduction of all inputs.
        Reduce = "reduce",
        /// Every rank gets all inputs, in rank order.
        AllGather = "all-gather",
        /// Each rank gets its own part of the reduction.
        ReduceScatter = "reduce-scatter",
        /// Each rank sends a different part to each rank.
        AllToAll = "all-to-all",
        /// The root gets all inputs, in rank order.
        Gather = "gather",
        /// Each rank gets its own part of the root's buffer.
        Scatter = "scatter",
        /// No rank returns before all have called.
        Barrier = "barrier",
        /// One rank sends to another.
        Send = "send",
        /// One rank receives from another.
        Recv = "recv",
        /// A sum of buffers of which each rank holds some blocks.
        SparseAllReduce = "sparse-all-reduce",
        /// The ranks divide into new communicators.
        Split = "split",
        /// The ranks make a window.
        CreateWindow = "create-window",
        /// The ranks free a window.
        FreeWindow = "free-window",
        /// One rank writes into another's window.
        Put = "put",
        /// One rank reads from another's window.
        Get = "get",
        /// One rank signals another through a window.
        Signal = "signal",
        /// One rank waits for a signal.
        WaitSignal = "wait-signal",
    }
}

impl CallKind {
    /// Whether the call singles out one rank.
    #[inline]
    pub const fn has_root(self) -> bool {
        matches!(self, Self::Broadcast | Self::Reduce | Self::Gather | Self::Scatter)
    }

    /// Whether the call combines values with a reduce op.
    #[inline]
    pub const fn reduces(self) -> bool {
        matches!(self, Self::AllReduce | Self::Reduce | Self::ReduceScatter | Self::SparseAllReduce)
    }
}

named_enum! {
    /// Whose engine runs a call.
    Backend {
        /// oxcl's own: shared memory, TCP and CUDA kernels.
        Native = "native",
        /// NVIDIA's NCCL.
        Nccl = "nccl",
        /// Meta's Gloo.
        Gloo = "gloo",
    }
}

named_enum! {
    /// The pattern in which a call's data moves between ranks.
    Algorithm {
        /// Data goes straight to every rank that needs it, in one round.
        OneShot = "one-shot" | "direct",
        /// Each rank collects one block, then hands it to the others: two rounds.
        TwoShot = "two-shot",
        /// Blocks pass from neighbour to neighbour.
        Ring = "ring",
        /// A binomial tree.
        Tree = "tree",
        /// Recursive halving, then doubling.
        HalvingDoubling = "halving-doubling",
        /// Parallel aggregated trees.
        Pat = "pat",
        /// Direct exchange inside each host, with every local rank carrying its share between hosts.
        TwoLevel = "two-level",
    }
}

named_enum! {
    /// How a receiver learns that data has arrived.
    Protocol {
        /// Pipelined chunks, each announced once it is whole.
        Simple = "simple",
        /// Every cache line carries its own flag, for the lowest latency.
        LowLatency = "ll" | "ll128",
    }
}

named_enum! {
    /// What carries data between two ranks.
    Transport {
        /// Shared memory, inside one host.
        Shm = "shm",
        /// TCP sockets.
        Tcp = "tcp",
        /// An NCCL net plugin.
        Plugin = "plugin",
    }
}

/// Everything about a call that its ranks must agree on. It travels with every message.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Signature {
    /// The call's number: per communicator for a collective, per pair for a send.
    pub seq: u64,
    /// What the call does.
    pub kind: CallKind,
    /// The type of its elements.
    pub dtype: DataType,
    /// Elements: of the whole buffer, or of one rank's part where the call has parts.
    /// An uneven call has a hash of its counts here, or the count of one pair.
    pub count: u64,
    /// Whether the ranks' parts may differ in length.
    pub uneven: bool,
    /// The reduce op, if the call has one.
    pub op: Option<OpKind>,
    /// The root, or the peer of a send or receive; else 0.
    pub root: u32,
    /// Whether the buffers are in device memory.
    pub device: bool,
    /// The backend that runs it.
    pub backend: Backend,
    /// The algorithm, unless another library chooses it.
    pub algorithm: Option<Algorithm>,
    /// The protocol.
    pub protocol: Protocol,
    /// Sockets per peer, or CUDA blocks; 0 leaves the choice to the backend.
    pub channels: u16,
}

impl Signature {
    /// The `root` of a receive from any rank, until it has found its sender.
    pub const ANY_RANK: u32 = MAX_RANKS as u32;

    /// A call of `count` elements in host memory, with every other field at its plainest.
    #[doc(hidden)]
    #[inline]
    pub const fn new(kind: CallKind, dtype: DataType, count: u64) -> Self {
        Self {
            seq: 0,
            kind,
            dtype,
            count,
            uneven: false,
            op: None,
            root: 0,
            device: false,
            backend: Backend::Native,
            algorithm: None,
            protocol: Protocol::Simple,
            channels: 0,
        }
    }

    /// Whether each count is known only to the two ranks that it concerns.
    #[doc(hidden)]
    #[inline]
    pub const fn is_pairwise(&self) -> bool {
        self.uneven && matches!(self.kind, CallKind::AllToAll | CallKind::Gather | CallKind::Scatter)
    }

    /// The wire form: the number, the count, and the other fields packed into one word.
    #[doc(hidden)]
    #[inline]
    pub fn to_words(&self) -> [u64; 3] {
        let fields = u64::from(self.root)
            | (self.kind as u64) << 24
            | (self.dtype as u64) << 29
            | self.op.map_or(0, |op| op as u64 + 1) << 33
            | (self.backend as u64) << 37
            | self.algorithm.map_or(0, |algorithm| algorithm as u64 + 1) << 39
            | (self.protocol as u64) << 44
            | u64::from(self.uneven) << 46
            | u64::from(self.device) << 47
            | u64::from(self.channels) << 48;
        [self.seq, self.count, fields]
    }

    /// The inverse of [`Signature::to_words`]; `None` for words that no signature gives.
    #[doc(hidden)]
    pub fn from_words([seq, count, fields]: [u64; 3]) -> Option<Self> {
        fn optional<T: Copy>(all: &[T], code: usize) -> Option<Option<T>> {
            code.checked_sub(1).map_or(Some(None), |index| all.get(index).copied().map(Some))
        }
        let bits = |from: u32, width: u32| (fields >> from & ((1 << width) - 1)) as usize;
        Some(Self {
            seq,
            count,
            root: bits(0, 24) as u32,
            kind: *CallKind::ALL.get(bits(24, 5))?,
            dtype: *DataType::ALL.get(bits(29, 4))?,
            op: optional(OpKind::ALL, bits(33, 4))?,
            backend: *Backend::ALL.get(bits(37, 2))?,
            algorithm: optional(Algorithm::ALL, bits(39, 5))?,
            protocol: *Protocol::ALL.get(bits(44, 2))?,
            uneven: bits(46, 1) == 1,
            device: bits(47, 1) == 1,
            channels: bits(48, 16) as u16,
        })
    }
}

/// `all-reduce #7 (1000 x f32, sum)`. The alternate form, `{:#}`, adds how the call is run.
impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} #{}", self.kind, self.seq)?;
        let mut parts = Vec::new();
        match self.kind {
            CallKind::Barrier
            | CallKind::Split
            | CallKind::CreateWindow
            | CallKind::Signal
            | CallKind::WaitSignal => {}
            CallKind::FreeWindow => parts.push(format!("window #{}", self.count)),
            _ if self.is_pairwise() && self.count == 0 => parts.push(format!("uneven, {}", self.dtype)),
            _ if self.is_pairwise() => {
                parts.push(format!("uneven, {} x {} in this pair", self.count, self.dtype))
            }
            _ if self.uneven => {
                parts.push(format!("uneven, {}, counts hash to {:x}", self.dtype, self.count))
            }
            _ => parts.push(format!("{} x {}", self.count, self.dtype)),
        }
        parts.extend(self.op.map(|op| op.to_string()));
        parts.extend(self.kind.has_root().then(|| format!("root {}", self.root)));
        parts.extend(
            matches!(self.kind, CallKind::Send | CallKind::Put | CallKind::Signal)
                .then(|| format!("to rank {}", self.root)),
        );
        parts.extend(matches!(self.kind, CallKind::Recv | CallKind::Get | CallKind::WaitSignal).then(|| {
            match self.root {
                Self::ANY_RANK => "from any rank".to_owned(),
                peer => format!("from rank {peer}"),
            }
        }));
        parts.extend(self.device.then(|| "on the GPU".to_owned()));
        if f.alternate() {
            parts.push(format!("by {}", self.backend));
            parts.extend(self.algorithm.map(|algorithm| format!("{algorithm}, {}", self.protocol)));
            parts.extend((self.channels > 1).then(|| format!("{} channels", self.channels)));
        }
        if parts.is_empty() { Ok(()) } else { write!(f, " ({})", parts.join(", ")) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_field_survives_the_wire() {
        let mut call = Signature::new(CallKind::AllReduce, DataType::I8, u64::MAX);
        (call.seq, call.root, call.channels) = (1 << 40, MAX_RANKS as u32 - 1, MAX_CHANNELS as u16);
        for step in 0..16 {
            call.kind = CallKind::ALL[step % CallKind::ALL.len()];
            call.dtype = DataType::ALL[step % DataType::ALL.len()];
            call.op = OpKind::ALL.get(step).copied();
            call.backend = Backend::ALL[step % Backend::ALL.len()];
            call.algorithm = Algorithm::ALL.get(step).copied();
            call.protocol = Protocol::ALL[step % 2];
            (call.uneven, call.device) = (step % 3 == 0, step % 5 == 0);
            assert_eq!(Signature::from_words(call.to_words()), Some(call));
        }
        assert_eq!(Signature::from_words([0, 0, u64::MAX]), None);
    }

    #[test]
    fn names_match_however_they_are_spelt() {
        assert_eq!("AllReduce".parse(), Ok(CallKind::AllReduce));
        assert_eq!(" LL128 ".parse(), Ok(Protocol::LowLatency));
        assert_eq!("udp".parse::<Transport>().unwrap_err().to_string(), "expected one of shm, tcp, plugin");
    }
}
