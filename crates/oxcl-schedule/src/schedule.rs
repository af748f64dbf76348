//! One rank's part in one algorithm, independent of message size.
//!
//! A call's buffers are cut into *blocks* (see [`Layout`](crate::Layout)), and a schedule says what happens
//! to each block, round by round. An executor cuts long blocks into *tiles* of one length and runs the
//! whole schedule once per tile, which is what bounds its memory.
//!
//! Every schedule keeps these rules, and executors rely on them:
//! 1. All ranks have the same number of rounds. What is sent in a round is received in that round, in the
//!    order sent, by a step of the same length.
//! 2. A round's sends read their places as they were when the round began. Its steps run in order.
//! 3. A link may hold just one message. Sends to different peers do not wait for each other, nor do steps
//!    wait for sends, except where [`Round::overwrites_sent`] says so.
//! 4. A step names each peer at most once, and never its own rank.
//! 5. The result is right also in place, where block `b` of the input is block `b` of the output.
//!    Nothing writes to the input.

/// Where a block lies on this rank.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Place {
    /// In the caller's input buffer.
    Input,
    /// In the caller's output buffer.
    Output,
    /// In a slot of working memory, which holds one tile of any form.
    Scratch(u32),
}

/// How far a value has come, which decides its width in memory and on the wire.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Form {
    /// One rank's input, of the call's type. Calls that only move data know no other form.
    ///
    /// In a pre-multiplied sum, an executor scales the input as it reads it, so there this form has the
    /// accumulator's type everywhere but in [`Place::Input`].
    Raw,
    /// A reduction of some ranks, of the accumulator's type.
    Partial,
    /// The finished reduction, of the call's type.
    Final,
}

/// Where a step finds one of its inputs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Source {
    /// On this rank.
    Local(Place),
    /// In the next message from this rank.
    Peer(u32),
}

/// One input of a step.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Operand {
    /// Where it is.
    pub source: Source,
    /// What it is.
    pub form: Form,
}

/// What a step does with its inputs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Action {
    /// Stores its one input unchanged.
    Copy,
    /// Reduces them, in the fixed order over the list as given, to a [`Form::Partial`] in scratch.
    Accumulate,
    /// Reduces them likewise, then divides if averaging and rounds, to a [`Form::Final`].
    Finish,
}

/// Sends one block to one peer. Its length is that of `block` in the output if it is read from there, else
/// in the input.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Send {
    /// The peer.
    pub to: u32,
    /// Which block.
    pub block: u32,
    /// Where it is read.
    pub from: Place,
    /// What it is.
    pub form: Form,
}

/// Makes one block from local and received values. Its length is that of `block` in the output if it is
/// written there, else in the input.
///
/// It may write the place that it reads, provided that both hold the same form.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Step {
    /// Which block.
    pub block: u32,
    /// What it does.
    pub action: Action,
    /// What it reads.
    pub inputs: Vec<Operand>,
    /// Where it writes.
    pub into: Place,
}

/// Sends and steps that progress together.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Round {
    /// What this rank sends.
    pub sends: Vec<Send>,
    /// What this rank receives and computes.
    pub steps: Vec<Step>,
}

impl Round {
    /// For each step, whether it writes a place that one of this round's sends reads, in place or not.
    /// Such a step waits until all of the round's sends are on their way.
    pub fn overwrites_sent(&self) -> impl Iterator<Item = bool> {
        let cell = |place, block| match place {
            Place::Scratch(slot) => (true, slot),
            Place::Input | Place::Output => (false, block),
        };
        let sent: std::collections::HashSet<_> =
            self.sends.iter().map(|send| cell(send.from, send.block)).collect();
        self.steps.iter().map(move |step| sent.contains(&cell(step.into, step.block)))
    }
}

/// Upper bounds over *all* ranks' schedules, so that every rank derives the same tile length from them.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Bounds {
    /// Scratch slots.
    pub scratch: u32,
    /// Different peers that a rank sends to or receives from.
    pub peers: u32,
    /// Messages that a rank sends in one round, and likewise receives.
    pub messages: u32,
    /// Different (block, place) pairs that a rank sends in one round. A value sent to many peers counts once.
    pub values: u32,
    /// Whether any [`Form::Partial`] is sent.
    pub sends_partials: bool,
}

/// One rank's part in one algorithm.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Schedule {
    /// The rank that runs it.
    pub rank: u32,
    /// How many blocks there are, on every rank. All-reduce, reduce and broadcast cut their buffer into any
    /// number; in the other calls, block `b` is the part that belongs to rank `b`.
    pub blocks: u32,
    /// What holds for all ranks.
    pub bounds: Bounds,
    /// The rounds, in order.
    pub rounds: Vec<Round>,
    /// The most bytes that an executor may put in one message: a power of two, the same on every rank.
    pub longest_message: usize,
}
