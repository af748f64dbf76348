//! What a pass shows of itself: its waits, its transfers once it is held up, and its chunks to a profiler.

use std::collections::BTreeMap;
use std::time::Duration;

use oxcl_trace::profile::{Kinds, State, TransferSpan};
use oxcl_trace::{Delay, Listing, dump};
use smallvec::SmallVec;

use super::Channels;
use super::program::Program;
use super::tiling::Stage;
use crate::Context;

/// A peer, and whether the data goes to it.
pub(super) type Flow = (usize, bool);

/// Is told of each chunk, as a [`TransferSpan`] is. With `()`, that compiles to nothing.
pub(super) trait Observer {
    #[inline(always)]
    fn tell(&mut self, _: Flow, _: impl FnOnce(&mut TransferSpan)) {}
}

impl Observer for () {}

/// A profiler's events for the transfers of one pass.
pub(super) struct Profiled(BTreeMap<Flow, TransferSpan>);

impl Observer for Profiled {
    fn tell(&mut self, flow: Flow, news: impl FnOnce(&mut TransferSpan)) {
        self.0.get_mut(&flow).map(news);
    }
}

impl Profiled {
    /// Starts them, if a profiler wants them.
    #[cold]
    pub fn start(context: &Context, program: &Program, seq: u64) -> Option<Self> {
        let call = context.trace.profiler.get()?.call(seq).inspect(|call| call.use_links());
        let call = call.filter(|call| call.wants(Kinds::PROXY_OP))?;
        let control = context.trace.control(State::Append);
        let start = |((peer, send), all): (Flow, Extent)| {
            ((peer, send), call.transfer(peer, send, all.chunks[0], all.largest))
        };
        let spans: BTreeMap<_, _> = extents(program, |_, _| false).into_iter().map(start).collect();
        control.inspect(|control| control.state(State::AppendEnd(spans.len())));
        Some(Self(spans))
    }
}

/// Where a chunk is in its stage.
pub(super) enum Spot {
    /// By the place of its peer among the round's, and its own among that peer's values.
    Send(usize, usize),
    Step(usize),
}

/// One transfer: in all, and what has passed.
#[derive(Default)]
pub(super) struct Extent {
    pub chunks: [u64; 2],
    pub bytes: [u64; 2],
    pub largest: usize,
}

/// The transfers of `program`. It walks through every chunk, which spares a running pass from counting them.
pub(super) fn extents(
    program: &Program,
    has_passed: impl Fn(&Stage, Spot) -> bool,
) -> BTreeMap<Flow, Extent> {
    let (Program { code, tiling, .. }, mut stage) = (program, Stage::default());
    let mut all = BTreeMap::<Flow, Extent>::new();
    while !tiling.is_past_end(&stage) {
        let mut add = |flow, len, width: usize, spot| {
            let Some(bytes) = tiling.count(&stage, len).map(|count| count * width) else { return };
            let extent = all.entry(flow).or_default();
            extent.largest = extent.largest.max(bytes);
            for sum in 0..=usize::from(has_passed(&stage, spot)) {
                extent.chunks[sum] += 1;
                extent.bytes[sum] += bytes as u64;
            }
        };
        let round = &code.rounds[stage.round];
        for (at, (peer, values)) in code.outgoing[round.outgoing.clone()].iter().enumerate() {
            for (nth, value) in code.values[values.clone()].iter().enumerate() {
                add((*peer, true), value.len, value.width, Spot::Send(at, nth));
            }
        }
        for (nth, step) in code.steps[round.steps.clone()].iter().enumerate() {
            for input in &code.values[step.inputs.clone()] {
                input
                    .peer
                    .into_iter()
                    .for_each(|peer| add((peer, false), step.len, input.width, Spot::Step(nth)));
            }
        }
        tiling.advance(&mut stage);
    }
    all
}

/// The waits of one pass.
pub(super) struct Waits {
    /// The number of its call, unless that is on a device, where the ring has long gone past it.
    seq: Option<u64>,
    /// What it has been waiting for, if long enough to have read the clock.
    pub delay: Option<(usize, Delay)>,
    /// Its transfers, if it has been waiting long enough to list them.
    pub listing: Option<Listing<Vec<dump::Transfer>>>,
    /// The peers that it has waited for longest. It never outgrows its own room.
    by_peer: SmallVec<[(usize, Duration); 8]>,
}

impl Waits {
    #[inline]
    pub fn new(program: &Program, seq: u64) -> Self {
        let seq = (!program.signature.device).then_some(seq);
        Self { seq, delay: None, listing: None, by_peer: SmallVec::new() }
    }

    /// Ends the wait that `delay` describes.
    #[inline(never)]
    pub fn end(&mut self, context: &Context, channels: &Channels, waited: Duration) {
        self.listing = None;
        let Some((peer, why)) = self.delay.take() else { return };
        channels.traffic.waited(peer, why, waited);
        let at = self.by_peer.iter().position(|known| known.0 == peer).unwrap_or_else(|| {
            if self.by_peer.len() == self.by_peer.inline_size() {
                self.by_peer.sort_unstable_by_key(|&(_, waited)| std::cmp::Reverse(waited));
                self.by_peer.pop();
            }
            self.by_peer.push((peer, Duration::ZERO));
            self.by_peer.len() - 1
        });
        self.by_peer[at].1 += waited;
        self.seq.inspect(|&seq| context.collectives.note_wait(seq, peer, self.by_peer[at].1));
    }
}
