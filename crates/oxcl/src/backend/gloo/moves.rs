//! The collectives that only move data.
//!
//! Which of Gloo's calls is used must rest on facts that all ranks share. Where a rank's parts lie, and
//! whether it works in place, are not among them.

use oxcl_gloo::Kind;
use oxcl_schedule::Layout;

use super::session::{Caller, Piece, Scratch, TILE};
use crate::{CallKind, Cause};

impl Caller<'_> {
    /// The elements of a buffer that is one vector, however the plan cuts it.
    pub fn whole(&self, layout: Layout<'_>) -> usize {
        (0..self.work.plan.schedule.blocks).map(|block| layout.span(block).len).sum()
    }

    fn piece(&self, base: *mut u8, layout: Layout<'_>, peer: usize) -> Piece {
        let (span, size) = (layout.span(peer as u32), self.work.signature.dtype.size());
        Piece { peer, data: base.wrapping_add(span.offset * size), bytes: span.len * size }
    }

    fn input(&self, block: usize) -> Piece {
        self.piece(self.work.input.cast_mut(), self.work.input_layout, block)
    }

    fn output(&self, block: usize) -> Piece {
        self.piece(self.work.output, self.work.output_layout, block)
    }
}

/// # Safety
/// `to` is writable, and `from` is the same memory or apart from it. Both have at least `bytes` bytes.
unsafe fn copy(from: *const u8, to: *mut u8, bytes: usize) {
    if bytes > 0 && from != to {
        // SAFETY: the caller's promise.
        unsafe { to.copy_from_nonoverlapping(from, bytes) };
    }
}

/// # Safety
/// The buffers of the call are host memory, valid for their layouts, and the ranks agree on the call.
pub(super) unsafe fn run(caller: &Caller<'_>, scratch: &mut Scratch) -> Result<(), Cause> {
    let (work, rank, is_root) = (caller.work, caller.rank, caller.rank == caller.root());
    let call = &work.signature;
    // SAFETY: the caller's promise. The parts of an even call lie one after another.
    unsafe {
        match call.kind {
            CallKind::Barrier => caller.call(Kind::Barrier, (work.input, work.output), 0, None),
            CallKind::Broadcast => {
                let [read, written] = [work.input_layout, work.output_layout]
                    .map(|layout| caller.whole(layout) * call.dtype.size());
                let (data, bytes) =
                    if is_root { (work.input.cast_mut(), read) } else { (work.output, written) };
                copy(data, work.output, written);
                caller.call(Kind::Broadcast, (data, data), bytes, None)
            }
            CallKind::AllToAll => all_to_all(caller, scratch),
            _ if call.uneven => uneven(caller),
            CallKind::Scatter => {
                let own = caller.output(rank);
                caller.call(Kind::Scatter, (work.input, own.data), own.bytes, None)
            }
            kind => {
                let (kind, own) = (
                    if kind == CallKind::Gather { Kind::Gather } else { Kind::AllGather },
                    caller.input(rank),
                );
                caller.call(kind, (own.data, work.output), own.bytes, None)
            }
        }
    }
}

/// Gloo's own uneven calls want their parts packed in rank order, so these are made of its sends and receives.
unsafe fn uneven(caller: &Caller<'_>) -> Result<(), Cause> {
    let (kind, rank, root) = (caller.work.signature.kind, caller.rank, caller.root());
    let flows = |from: usize, to: usize| match kind {
        CallKind::Gather => to == root,
        CallKind::Scatter => from == root,
        _ => true,
    };
    // A block has the number of the rank that is not the root.
    let block = |from, to| if kind == CallKind::Scatter { to } else { from };
    let peers = || 0..caller.ranks;
    let sends =
        peers().filter(|&to| flows(rank, to)).map(|to| Piece { peer: to, ..caller.input(block(rank, to)) });
    let receives = peers().filter(|&from| flows(from, rank));
    let receives = receives.map(|from| Piece { peer: from, ..caller.output(block(from, rank)) });
    // SAFETY: as in `run`.
    unsafe {
        if flows(rank, rank) {
            let own = caller.output(rank);
            copy(caller.input(rank).data, own.data, own.bytes);
        }
        caller.exchange(&sends.collect::<Vec<_>>(), &receives.collect::<Vec<_>>())
    }
}

/// A rank that works in place sends from a copy, so long parts go a slice at a time.
unsafe fn all_to_all(caller: &Caller<'_>, scratch: &mut Scratch) -> Result<(), Cause> {
    let (work, rank, ranks) = (caller.work, caller.rank, caller.ranks);
    let (in_place, slice, own) = (work.input == work.output, (TILE / ranks).max(1), caller.output(rank));
    if !work.signature.uneven && own.bytes <= slice {
        let from = if in_place { caller.reserve(scratch, own.bytes * ranks)? } else { work.input.cast_mut() };
        // SAFETY: as in `run`, and the copy is as long as the input.
        return unsafe {
            copy(work.input, from, own.bytes * ranks);
            caller.call(Kind::AllToAll, (from, work.output), own.bytes, None)
        };
    }
    // SAFETY: as in `run`.
    unsafe { copy(caller.input(rank).data, own.data, own.bytes) };
    let longest = work.input_layout.longest().max(work.output_layout.longest()) * work.signature.dtype.size();
    let room = slice.min(longest);
    let copies = in_place.then(|| caller.reserve(scratch, room * ranks)).transpose()?;
    for start in (0..longest).step_by(slice) {
        let cut = |Piece { peer, data, bytes }| Piece {
            peer,
            data: data.wrapping_add(start),
            bytes: bytes.saturating_sub(start).min(slice),
        };
        let others = || (1..ranks).map(|step| (rank + step) % ranks);
        let mut sends: Vec<_> = others().map(|to| cut(caller.input(to))).collect();
        let receives: Vec<_> = others().map(|from| cut(caller.output(from))).collect();
        // SAFETY: as in `run`. Both ends cut a part alike, and each slice fits in its peer's room.
        unsafe {
            if let Some(copies) = copies {
                for send in &mut sends {
                    let original = std::mem::replace(&mut send.data, copies.add(send.peer * room));
                    copy(original, send.data, send.bytes);
                }
            }
            caller.exchange(&sends, &receives)?;
        }
    }
    Ok(())
}
