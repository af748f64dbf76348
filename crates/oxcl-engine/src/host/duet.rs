//! Rounds between two ranks that share memory, with at most one message each way.
//!
//! Knowing that a round is such a duet lets a [`Pass`](super::pass::Pass) answer each message in place, and gives a
//! call of one round and one tile a short way. Whatever that cannot finish at once, from a late peer to a wrong
//! signature, it leaves to a pass.

use oxcl_core::{Swap, copy_bytes};
use oxcl_schedule::Action;
use oxcl_transport::Link;

use super::program::{Code, Location, Program};
use super::{Arguments, Channels};

/// About two microseconds.
const POLLS: usize = 96;

/// A block that this rank sends or receives.
#[derive(Clone, Copy)]
pub(super) struct Block {
    /// Where it is read, or where its result goes.
    pub at: Location,
    pub len: usize,
}

/// All that a round does. Every value in it has the call's type, and lies in the caller's buffers.
#[derive(Clone, Copy)]
pub(super) struct Duet {
    pub peer: usize,
    pub sent: Option<Block>,
    /// The first step, if anything is received.
    pub received: Option<Block>,
    /// What the received block is reduced with.
    pub operand: Option<Location>,
    /// The last step, if it copies this rank's own block from there.
    pub kept: Option<(Location, Block)>,
}

/// Whether a call's message has already gone, by the short way.
#[derive(Clone, Copy, Default)]
pub struct Begun(pub(super) bool);

impl Arguments<'_> {
    #[inline(always)]
    fn find(&self, at: Location) -> *mut u8 {
        if at.base == 0 { self.input.cast_mut() } else { self.output }.wrapping_add(at.offset)
    }
}

impl Duet {
    /// The duet that a round of `code` is, for elements of `size` bytes. Its steps are then put in the order above.
    pub fn of(code: &mut Code, round: usize, size: usize, peer: usize) -> Option<Self> {
        let Code { rounds, outgoing, steps, values } = code;
        let is_plain = values.iter().all(|value| value.width == size && !value.unscaled && value.at.base < 2);
        if !is_plain || steps.iter().any(|step| step.into.base == 2) {
            return None;
        }
        let steps = &mut steps[rounds[round].steps.clone()];
        let sent = match &outgoing[rounds[round].outgoing.clone()] {
            [] => None,
            [(_, sent)] if sent.len() == 1 => Some(values[sent.start]),
            _ => return None,
        };
        let sent = sent.map(|value| Block { at: value.at, len: value.len });
        let mut duet = Self { peer, sent, received: None, operand: None, kept: None };
        for step in &*steps {
            let block = Block { at: step.into, len: step.len };
            match (step.action, &values[step.inputs.clone()]) {
                (Action::Copy, [own]) if own.peer.is_none() && duet.kept.is_none() && rounds.len() == 1 => {
                    duet.kept = Some((own.at, block));
                }
                _ if duet.received.is_some() => return None,
                (Action::Copy, [theirs]) if theirs.peer.is_some() => duet.received = Some(block),
                (Action::Finish, [a, b]) if a.peer.is_some() != b.peer.is_some() => {
                    (duet.received, duet.operand) =
                        (Some(block), Some(if a.peer.is_none() { a.at } else { b.at }));
                }
                _ => return None,
            }
        }
        steps.sort_unstable_by_key(|step| {
            values[step.inputs.clone()].iter().all(|input| input.peer.is_none())
        });
        Some(duet)
    }

    /// Sends the message of a call of one round and one tile, if it has one and there is room.
    ///
    /// # Safety
    /// As for [`HostExecutor::run_program`](super::HostExecutor::run_program), and this is `program`'s duet.
    #[inline(always)]
    pub unsafe fn send(
        &self,
        program: &Program,
        arguments: &Arguments<'_>,
        channels: &mut Channels,
    ) -> Begun {
        let (Some(Block { at, len }), Some((link, traffic))) = (self.sent, channels.shared(self.peer)) else {
            return Begun(false);
        };
        let payload = match len * program.size {
            0 => &[],
            // SAFETY: the block lies within the caller's buffer, and nothing writes it meanwhile.
            bytes => unsafe { std::slice::from_raw_parts(arguments.find(at), bytes) },
        };
        let header = program.header(arguments.seq, len);
        let has_gone = matches!(link.try_send(header, payload, program.signature.protocol), Ok(true));
        if has_gone {
            traffic.sent(self.peer, 1, payload.len() as u64);
        }
        Begun(has_gone)
    }

    /// The bytes of that message.
    #[inline(always)]
    pub fn bytes_sent(&self, program: &Program) -> u64 {
        self.sent.map_or(0, |sent| (sent.len * program.size) as u64)
    }

    /// Does the rest of the call. `None` leaves that to a pass.
    ///
    /// # Safety
    /// As for [`Duet::send`].
    #[inline(always)]
    pub unsafe fn finish(
        &self,
        program: &Program,
        arguments: &Arguments<'_>,
        channels: &mut Channels,
    ) -> Option<()> {
        let (link, traffic) = channels.shared(self.peer)?;
        let find = |at| arguments.find(at);
        if let Some((from, Block { at, len })) = self.kept.filter(|(from, to)| find(*from) != find(to.at)) {
            // SAFETY: both blocks lie within the caller's buffers, which are the same or apart.
            unsafe { copy_bytes(find(from), find(at), len * program.size) };
        }
        if let Some(Block { at, len }) = self.received {
            for _ in 0..POLLS {
                if link.has_news() {
                    break;
                }
                std::hint::spin_loop();
            }
            let (ours, bytes) = (program.header(arguments.seq, len), len * program.size);
            let fits = |theirs: &[u64; 3]| (0..3).all(|word| ours[word] == theirs[word]);
            let data = match link.peek() {
                Ok(Some(message)) if fits(&message.header) && message.bytes() == bytes => message.as_ptr(),
                _ => {
                    _ = link.flush();
                    return None;
                }
            };
            // SAFETY: the message has the block's bytes and is not yet released, and the places lie within the
            // caller's buffers. A slot is this side's to write.
            unsafe {
                match (link.slot().map(|slot| Swap { slot, len: bytes, next: None }), self.operand.map(find))
                {
                    (Some(swap), Some(own)) => program.reducer.swap(swap, own, find(at)),
                    (Some(swap), None) => swap.copy(find(at), None, false),
                    _ if len == 0 => {}
                    (None, Some(own)) => {
                        let inputs = [data, own].map(|data| oxcl_core::reduce::Input { data, wide: false });
                        program.reducer.run(&inputs, find(at), len, true);
                    }
                    (None, None) => data.copy_to_nonoverlapping(find(at), bytes),
                }
            }
            link.release();
            traffic.received(self.peer, 1, bytes as u64);
        }
        // Only now, since its fence would have kept the two messages from crossing at the same time.
        _ = link.flush();
        Some(())
    }
}
