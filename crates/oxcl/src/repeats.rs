//! Remembers the checked and planned form of recent host collectives.
//!
//! A training loop makes the same few calls for ever. All that a repeat has to check is its buffers' addresses.

use oxcl_engine::host::Program;

use crate::call::{Extent, Spec};
use crate::{CallKind, Memory, RawBuffer};

const SLOT_BITS: u32 = 6;

/// All that decides how a call is checked and run, apart from its buffers' addresses.
#[derive(Clone, Copy)]
pub(crate) struct Key([u64; 4]);

impl Key {
    /// `None` for the calls that are not remembered: sends, receives, and uneven, grouped and device calls.
    #[inline(always)]
    pub fn of(spec: &Spec, [input, output]: &[RawBuffer; 2]) -> Option<Self> {
        let options = &spec.options;
        let on_host = matches!((input.memory, output.memory), (Memory::Host, Memory::Host));
        let is_plain = on_host && spec.parts.is_none() && options.grouped <= 1;
        if !is_plain || matches!(spec.kind, CallKind::Send | CallKind::Recv) {
            return None;
        }
        let codes = [
            spec.kind as u8,
            input.dtype as u8 | (output.dtype as u8) << 4,
            match spec.op {
                crate::ReduceOp::PreMulSum(factor) => 0x80 | factor.dtype() as u8,
                op => op.kind() as u8,
            },
            options.backend.map_or(0, |backend| backend as u8 + 1),
            options.algorithm.map_or(0, |algorithm| algorithm as u8 + 1),
            options.protocol.map_or(0, |protocol| protocol as u8 + 1),
        ];
        let channels = options.channels.map_or(0, |channels| channels.min(0x7ffe) as u64 + 1);
        let channels = channels << 1 | u64::from(options.registered);
        let choices = codes.into_iter().fold(channels, |word, code| word << 8 | u64::from(code));
        Some(Self([choices, spec.rank.unwrap_or(0) as u64, input.count as u64, output.count as u64]))
    }

    #[inline(always)]
    fn matches(&self, other: &Self) -> bool {
        (0..4).fold(0, |difference, at| difference | (self.0[at] ^ other.0[at])) == 0
    }

    #[inline(always)]
    fn slot(&self) -> usize {
        let [choices, root, count, _] = self.0;
        (oxcl_core::mix(choices ^ root << 40, count) >> (64 - SLOT_BITS)) as usize
    }
}

pub(crate) struct Repeat {
    key: Key,
    pub extent: Extent,
    pub program: Program,
}

pub(crate) struct Repeats(Box<[Option<Repeat>; 1 << SLOT_BITS]>);

impl Repeats {
    pub fn new() -> Self {
        Self(Box::new(std::array::from_fn(|_| None)))
    }

    #[inline(always)]
    pub fn get(&self, key: &Key) -> Option<&Repeat> {
        self.0[key.slot()].as_ref().filter(|repeat| repeat.key.matches(key))
    }

    /// Remembers a call in place of another, whose program `make` may reuse.
    pub fn insert(
        &mut self,
        key: Key,
        extent: Extent,
        make: impl FnOnce(Option<Program>) -> Program,
    ) -> &Repeat {
        let slot = &mut self.0[key.slot()];
        let program = make(slot.take().map(|old| old.program));
        slot.insert(Repeat { key, extent, program })
    }
}
