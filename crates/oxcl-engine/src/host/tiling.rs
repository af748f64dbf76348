//! How a call is cut into tiles, and the order in which their rounds run.
//!
//! Everything that decides the length or order of messages comes from facts that all ranks share.

use oxcl_core::{Algorithm, CallKind, Protocol, ReduceOp};
use oxcl_schedule::Form;
use oxcl_transport::{LOW_LATENCY_PAYLOAD, Peers};

use super::MOST_CHANNELS;
use crate::Work;

/// Tiles in flight. While one waits for its peers, the next is already on its way.
const WINDOW: usize = 2;
/// In a staggered order, how many stages back a tile's last round is at least.
const STAGGER: usize = 3;
/// On shared memory, the tiles of a round should stay in the core's own cache.
const CACHED_TILE: usize = 128 << 10;
/// A broadcast of one or two such tiles is cut finer, so that its receivers copy while the root still does.
const BROADCAST_TILE: usize = 32 << 10;
/// Two ranks with a core each swap all but their first and last tiles in place, so they gain from more tiles.
const SWAPPED_TILE: usize = 64 << 10;
const SCRATCH_BUDGET: usize = 4 << 20;
/// For each direction's buffers, over all sockets.
const SOCKET_BUDGET: usize = 4 << 20;
const SHORTEST_TILE: usize = 16;

/// `bytes / parts`, rounded down to a power of two. Shifts, because a division would show in a small call.
#[inline]
fn share(bytes: usize, parts: usize) -> usize {
    bytes >> parts.next_power_of_two().trailing_zeros()
}

pub(super) struct Tiling {
    /// Elements per tile.
    pub tile: usize,
    pub tiles: usize,
    pub channels: usize,
    window: usize,
    /// Whether each tile in flight is in a different round, so that the network works while shared memory does.
    staggered: bool,
    rounds: usize,
    /// Scratch slots per tile in flight.
    slots: usize,
    slot_bytes: usize,
    /// Whether one more slot holds the input, scaled.
    scales: bool,
}

/// One round of one tile. Stages run round by round through a window of tiles, then through the next window.
/// In a staggered order they run in turns, each of which takes every tile in flight one round further.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Stage {
    /// How many stages come before it.
    pub index: usize,
    pub round: usize,
    first_tile: usize,
    /// Its tile's place in the window.
    lane: usize,
}

impl Stage {
    #[inline]
    pub fn tile(&self) -> usize {
        self.first_tile + self.lane
    }
}

impl Tiling {
    #[inline]
    pub fn new(work: &Work<'_>, peers: &Peers) -> Self {
        let bounds = work.plan.schedule.bounds;
        let channels = usize::from(work.signature.channels).clamp(1, MOST_CHANNELS);
        let rounds = work.plan.rounds.len();
        let staggered = work.signature.algorithm == Some(Algorithm::TwoLevel) && channels == 1 && rounds > 1;
        let window = if staggered { rounds } else { WINDOW.max(channels) };
        let call = &work.signature;
        let is_short_broadcast =
            call.kind == CallKind::Broadcast && call.count as usize * call.dtype.size() <= 2 * CACHED_TILE;
        let swaps = peers.size() == 2 && !call.kind.has_root() && !peers.is_crowded(0);
        let message = match (peers.uses_shared_memory(), work.signature.protocol) {
            (true, Protocol::LowLatency) => LOW_LATENCY_PAYLOAD,
            (true, _) if is_short_broadcast => BROADCAST_TILE,
            (true, _) if swaps => SWAPPED_TILE,
            (true, _) => CACHED_TILE,
            (false, _) => usize::MAX,
        };
        let message =
            message.min(peers.max_payload()).min(share(SOCKET_BUDGET, bounds.peers as usize * channels));
        let message = message.min(work.plan.schedule.longest_message);
        let (slots, wide) = (bounds.scratch as usize, work.width(Form::Partial));
        let tile = share(message, work.widest_sent()).min(share(SCRATCH_BUDGET, slots * window * wide));
        let tile = tile.max(SHORTEST_TILE);
        Self {
            tile,
            tiles: if work.plan.rounds.is_empty() { 0 } else { work.tiles(tile) },
            channels,
            window,
            staggered,
            rounds,
            slots,
            slot_bytes: tile * wide,
            scales: matches!(work.op, ReduceOp::PreMulSum(_)),
        }
    }

    #[inline]
    pub fn scratch_bytes(&self) -> usize {
        (usize::from(self.scales) + self.slots * self.window.min(self.tiles)) * self.slot_bytes
    }

    /// Where a stage's scratch slot starts. The slot for the scaled input, if there is one, is at 0.
    #[inline]
    pub fn slot_offset(&self, stage: &Stage, slot: u32) -> usize {
        (usize::from(self.scales) + stage.lane * self.slots + slot as usize) * self.slot_bytes
    }

    #[inline]
    pub fn channel(&self, stage: &Stage) -> usize {
        if stage.lane < self.channels { stage.lane } else { 0 }
    }

    /// The tiles in this stage's window: also how many stages back the same tile's last round is, at least.
    #[inline]
    pub fn width(&self, stage: &Stage) -> usize {
        if self.staggered { STAGGER } else { self.window.min(self.tiles - stage.first_tile) }
    }

    #[inline]
    pub fn is_past_end(&self, stage: &Stage) -> bool {
        stage.first_tile >= self.tiles
    }

    #[inline]
    pub fn advance(&self, stage: &mut Stage) {
        if self.staggered {
            return self.advance_staggered(stage);
        }
        stage.index += 1;
        stage.lane += 1;
        if stage.lane == self.width(stage) {
            (stage.lane, stage.round) = (0, stage.round + 1);
            if stage.round == self.rounds {
                (stage.round, stage.first_tile) = (0, stage.first_tile + self.window);
            }
        }
    }

    /// Stages before the first tile and past the last are skipped, but counted.
    #[inline(never)]
    fn advance_staggered(&self, stage: &mut Stage) {
        for index in stage.index + 1..(self.tiles + self.rounds - 1) * self.rounds {
            // Of four rounds, the middle two cross hosts. Kept apart, one is always on the wire.
            let round = if self.rounds == 4 { [0, 1, 3, 2][index % 4] } else { index % self.rounds };
            if let Some(tile) = (index / self.rounds).checked_sub(round).filter(|&tile| tile < self.tiles) {
                let lane = tile % self.window;
                *stage = Stage { index, round, first_tile: tile - lane, lane };
                return;
            }
        }
        (stage.index, stage.first_tile) = (usize::MAX / 2, self.tiles);
    }

    /// The elements that this stage's tile has of a block of `len`; `None` if the block ended before it.
    #[inline]
    pub fn count(&self, stage: &Stage, len: usize) -> Option<usize> {
        let start = stage.tile() * self.tile;
        (start < len || start == 0).then(|| self.tile.min(len - start))
    }
}
