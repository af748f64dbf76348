//! The calls that can be timed: how long their buffers are, and where each part of an output comes from.

use std::fmt;
use std::ops::Range;

use oxcl::CallKind;

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Op {
    AllReduce,
    Broadcast,
    Reduce,
    AllGather,
    ReduceScatter,
    AllToAll,
    Gather,
    Scatter,
    Barrier,
    SendRecv,
    SparseAllReduce,
    Put,
    Get,
}

impl Op {
    pub fn kind(self) -> CallKind {
        match self {
            Self::AllReduce => CallKind::AllReduce,
            Self::Broadcast => CallKind::Broadcast,
            Self::Reduce => CallKind::Reduce,
            Self::AllGather => CallKind::AllGather,
            Self::ReduceScatter => CallKind::ReduceScatter,
            Self::AllToAll => CallKind::AllToAll,
            Self::Gather => CallKind::Gather,
            Self::Scatter => CallKind::Scatter,
            Self::Barrier => CallKind::Barrier,
            Self::SendRecv => CallKind::Send,
            Self::SparseAllReduce => CallKind::SparseAllReduce,
            Self::Put => CallKind::Put,
            Self::Get => CallKind::Get,
        }
    }

    pub fn is_one_sided(self) -> bool {
        matches!(self, Self::Put | Self::Get)
    }

    /// Whether the larger buffer has a part for each rank.
    pub fn has_parts(self) -> bool {
        matches!(self, Self::AllGather | Self::ReduceScatter | Self::AllToAll | Self::Gather | Self::Scatter)
    }

    /// The bytes that a link must carry for each byte of the larger buffer, as nccl-tests counts them.
    pub fn bus_factor(self, ranks: usize) -> f64 {
        let others = (ranks - 1) as f64 / ranks as f64;
        match self {
            Self::AllReduce | Self::SparseAllReduce => 2.0 * others,
            _ if self.has_parts() => others,
            _ => 1.0,
        }
    }
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(if *self == Self::SendRecv { "send-recv" } else { self.kind().name() })
    }
}

/// A run of an output that comes from one run of the inputs.
pub struct Piece {
    pub output: Range<usize>,
    /// The rank whose input it copies, or `None` for the reduction of all.
    pub from: Option<usize>,
    /// Where it starts in that input.
    pub start: usize,
}

/// One call at one size, as one rank sees it. All lengths are in elements.
pub struct Shape {
    pub op: Op,
    pub rank: usize,
    pub ranks: usize,
    /// The length of the larger buffer.
    pub count: usize,
    /// How it divides among the ranks, if it does.
    pub parts: Vec<usize>,
}

impl Shape {
    /// Rounds `count` down to a whole number for each part, but not below one. Uneven parts grow with the rank.
    pub fn new(op: Op, rank: usize, ranks: usize, count: usize, uneven: bool) -> Self {
        if !op.has_parts() {
            return Self { op, rank, ranks, count, parts: Vec::new() };
        }
        let count = (count / ranks).max(count.min(1)) * ranks;
        let weight_below =
            |rank: usize| if uneven { rank as u128 * (rank as u128 + 1) } else { rank as u128 };
        let start = |rank| (count as u128 * weight_below(rank) / weight_below(ranks)) as usize;
        Self { op, rank, ranks, count, parts: (0..ranks).map(|rank| start(rank + 1) - start(rank)).collect() }
    }

    /// The lengths of the input and the output. Every rank has both, since the root takes turns.
    pub fn lengths(&self) -> [usize; 2] {
        match self.op {
            Op::AllGather | Op::Gather => [self.parts[self.rank], self.count],
            Op::ReduceScatter | Op::Scatter => [self.count, self.parts[self.rank]],
            _ => [self.count; 2],
        }
    }

    /// What `rank` sends to each rank in an all-to-all, which is also what it receives from each.
    pub fn exchanged_by(&self, rank: usize) -> impl Iterator<Item = usize> {
        self.parts.iter().copied().cycle().skip(rank).take(self.ranks)
    }

    pub fn next_rank(&self) -> usize {
        (self.rank + 1) % self.ranks
    }

    pub fn previous_rank(&self) -> usize {
        (self.rank + self.ranks - 1) % self.ranks
    }

    /// What this rank's output must hold after a call with this root.
    pub fn pieces(&self, root: usize) -> Vec<Piece> {
        let whole = |from, start| vec![Piece { output: 0..self.lengths()[1], from, start }];
        let own_start = || self.parts[..self.rank].iter().sum();
        match self.op {
            Op::Reduce | Op::Gather if self.rank != root => Vec::new(),
            // Its blocks say what that is.
            Op::SparseAllReduce => Vec::new(),
            Op::AllReduce | Op::Reduce | Op::Barrier => whole(None, 0),
            Op::Broadcast => whole(Some(root), 0),
            Op::SendRecv | Op::Put => whole(Some(self.previous_rank()), 0),
            Op::Get => whole(Some(self.next_rank()), 0),
            Op::ReduceScatter => whole(None, own_start()),
            Op::Scatter => whole(Some(root), own_start()),
            Op::AllGather | Op::Gather => one_from_each(self.parts.iter().copied(), |_| 0),
            Op::AllToAll => one_from_each(self.exchanged_by(self.rank), |from| {
                self.exchanged_by(from).take(self.rank).sum()
            }),
        }
    }
}

fn one_from_each(lengths: impl Iterator<Item = usize>, start: impl Fn(usize) -> usize) -> Vec<Piece> {
    let mut end = 0;
    let piece = |(from, len)| {
        end += len;
        Piece { output: end - len..end, from: Some(from), start: start(from) }
    };
    lengths.enumerate().map(piece).collect()
}
