//! How the ranks agree on what to sum. Every choice here rests on numbers that all of them have seen.

use oxcl_engine::Context;

use super::blocks::{self, Run};
use super::with_room;
use crate::call::{Options, Request};
use crate::turn::Turn;
use crate::{Call, CallKind, Cause, Side, Signature};

/// Up to this many bytes, summing the whole output is quicker than agreeing on less.
const ALWAYS_DENSE: usize = 8 << 10;
/// To send and merge one run takes about as long as to all-reduce this many bytes.
const RUN_PRICE: usize = 128;
/// The runs are exchanged on the mere chance of a gain if that costs at most this part of the dense call.
const GAMBLE: usize = 16;

/// Runs `call` as one step of the sparse call whose turn it is.
pub(super) fn step<B>(turn: &mut Turn<'_>, mut call: Call<B>, options: Options) -> Result<(), Cause> {
    let peers = &turn.dispatcher.context.peers;
    call.spec.options = options;
    let request = Request::new(&call.spec, (call.locate)(&mut call.buffers), peers.rank(), peers.size())
        .map_err(|error| Cause::broken(peers.rank(), error))?;
    // SAFETY: `call` holds the buffers until this returns, and device buffers until their stream is done.
    unsafe { turn.step(CallKind::SparseAllReduce, &request) }
}

/// The most bytes that are quicker to pack, sum and spread out than an output of `bytes` is to sum whole.
fn break_even(context: &Context, bytes: usize) -> usize {
    let peers = &context.peers;
    let one_host = peers.uses_shared_memory() && context.topology.hosts().len() == 1;
    // Spreading out costs a few times what a sum through shared memory does, but little beside a network.
    if one_host { bytes / 4 } else { bytes / 4 * 3 }
}

/// The runs of a dense output to sum: those that some rank holds, or all of it if that is cheaper.
pub(super) fn elements(
    turn: &mut Turn<'_>,
    call: Signature,
    own: impl FnOnce() -> Vec<Run>,
) -> Result<Vec<Run>, Cause> {
    let (count, size) = (call.count as usize, call.dtype.size());
    let (whole, bytes) = (vec![[0, count]], count * size);
    let context = &turn.dispatcher.context;
    if bytes <= ALWAYS_DENSE || context.peers.size() == 1 {
        return Ok(whole);
    }
    let (own, limit) = (own(), break_even(context, bytes));
    let census = Census::take(turn, call, &own, count)?;
    let price = census.total(|rank| rank.runs).saturating_mul(RUN_PRICE);
    let pays = |elements: usize| elements.saturating_mul(size).saturating_add(price) <= limit;
    let least = census.ranks.iter().map(|rank| rank.units).max().unwrap_or(0);
    let worth_asking = pays(census.total(|rank| rank.units)) || pays(least) && price <= bytes / GAMBLE;
    if !worth_asking {
        return Ok(whole);
    }
    let union = census.union(turn, &own)?;
    Ok(if blocks::covered(&union) * size <= limit { union } else { whole })
}

/// The rows that some rank holds.
pub(super) fn rows(turn: &mut Turn<'_>, call: Signature, own: &[Run]) -> Result<Vec<Run>, Cause> {
    Census::take(turn, call, own, ALL_ROWS)?.union(turn, own)
}

/// One more than the largest row index. No dense output is this long, so it also tells the two forms apart.
const ALL_ROWS: usize = isize::MAX as usize + 1;

/// How much one rank holds.
#[derive(Clone, Copy)]
struct Holding {
    runs: usize,
    units: usize,
}

/// How much every rank holds, of `extent` units.
struct Census {
    ranks: Vec<Holding>,
    extent: usize,
}

fn malformed(rank: usize) -> Cause {
    Cause::broken(rank, "it sent a list of blocks that does not fit the call")
}

/// Who is in which call, according to the ranks' entries.
#[cold]
fn mismatch(entries: &[[u64; 6]]) -> Cause {
    let mut sides: Vec<Side> = Vec::new();
    for (rank, &[seq, count, fields, ..]) in entries.iter().enumerate() {
        let Some(call) = Signature::from_words([seq, count, fields]) else { return malformed(rank) };
        match sides.iter_mut().find(|side| side.call == call) {
            Some(side) => side.ranks.push(rank),
            None => sides.push(Side::new(vec![rank], call)),
        }
    }
    sides.sort_by_key(|side| std::cmp::Reverse(side.ranks.len()));
    Cause::Mismatch { sides }
}

impl Census {
    /// The steps have signatures of their own, so this is also where the ranks compare the call's.
    fn take(turn: &mut Turn<'_>, mut call: Signature, own: &[Run], extent: usize) -> Result<Self, Cause> {
        call.seq = turn.seq();
        let [seq, count, fields] = call.to_words();
        let entry = [seq, count, fields, extent as u64, own.len() as u64, blocks::covered(own) as u64];
        let mut entries = vec![[0; 6]; turn.dispatcher.context.peers.size()];
        step(turn, Call::all_gather(&entry, entries.as_flattened_mut()), Options::default())?;
        Self::read(call, extent, &entries)
    }

    fn read(call: Signature, extent: usize, entries: &[[u64; 6]]) -> Result<Self, Cause> {
        if entries.iter().any(|entry| entry[..3] != call.to_words()) {
            return Err(mismatch(entries));
        }
        let holding = |(rank, &[.., their_extent, runs, units]): (usize, &[u64; 6])| {
            if their_extent != extent as u64 {
                return Err(Cause::broken(rank, "one rank asked for rows, and another for a dense output"));
            }
            let fits = runs <= units && units <= extent as u64 && (runs == 0) == (units == 0);
            fits.then_some(Holding { runs: runs as usize, units: units as usize })
                .ok_or_else(|| malformed(rank))
        };
        Ok(Self { ranks: entries.iter().enumerate().map(holding).collect::<Result<_, _>>()?, extent })
    }

    fn total(&self, of: impl Fn(&Holding) -> usize) -> usize {
        self.ranks.iter().map(of).fold(0, usize::saturating_add)
    }

    /// Exchanges the ranks' runs, and joins them.
    fn union(&self, turn: &mut Turn<'_>, own: &[Run]) -> Result<Vec<Run>, Cause> {
        let (total, rank) = (self.total(|rank| rank.runs), turn.dispatcher.context.rank());
        let mut all: Vec<[u64; 2]> = with_room(total).map_err(|error| Cause::broken(rank, error))?;
        all.resize(total, [0; 2]);
        if total > 0 {
            let own: Vec<_> = own.as_flattened().iter().map(|&bound| bound as u64).collect();
            let parts: Vec<_> = self.ranks.iter().map(|rank| rank.runs * 2).collect();
            step(turn, Call::all_gather_v(&own, all.as_flattened_mut(), parts), Options::default())?;
        }
        self.join(all)
    }

    fn join(&self, all: Vec<[u64; 2]>) -> Result<Vec<Run>, Cause> {
        let mut rest = &all[..];
        for (rank, holding) in self.ranks.iter().enumerate() {
            let runs = rest.split_off(..holding.runs).ok_or_else(|| malformed(rank))?;
            let fits = runs.as_flattened().is_sorted_by(|one, next| one < next)
                && runs.last().is_none_or(|&[_, end]| end <= self.extent as u64)
                && runs.iter().map(|[start, end]| end - start).sum::<u64>() == holding.units as u64;
            if !fits {
                return Err(malformed(rank));
            }
        }
        let mut union: Vec<Run> = all.into_iter().map(|run| run.map(|bound| bound as usize)).collect();
        // The stable sort finds the ranks' sorted lists, and only merges them.
        union.sort_by_key(|&[start, _]| start);
        blocks::join(&mut union);
        Ok(union)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::DataType;

    const CALL: Signature = Signature::new(CallKind::SparseAllReduce, DataType::F32, 100);

    fn entry(runs: u64, units: u64) -> [u64; 6] {
        let [seq, count, fields] = CALL.to_words();
        [seq, count, fields, 100, runs, units]
    }

    #[test]
    fn counts_that_cannot_be_are_blamed_on_their_sender() {
        for bad in [entry(3, 2), entry(1, 101), entry(0, 1), entry(u64::MAX, u64::MAX), [u64::MAX; 6]] {
            assert_eq!(Census::read(CALL, 100, &[entry(1, 5), bad]).err(), Some(malformed(1)));
        }
    }

    #[test]
    fn runs_that_cannot_be_are_blamed_on_their_sender() {
        let census = Census::read(CALL, 100, &[entry(1, 5), entry(2, 10)]).unwrap();
        let join = |[one, two]: [[u64; 2]; 2]| census.join(vec![[3, 8], one, two]);
        assert_eq!(join([[0, 5], [95, 100]]), Ok(vec![[0, 8], [95, 100]]));
        for bad in
            [[[0, 5], [96, 101]], [[20, 25], [0, 5]], [[0, 5], [4, 9]], [[5, 0], [9, 24]], [[0, 5], [9, 15]]]
        {
            assert_eq!(join(bad), Err(malformed(1)));
        }
    }
}
