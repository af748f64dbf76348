//! Where blocks lie, what they cover together, and how they map into a packed buffer. No data is touched here.
//!
//! Places are counted in *units*: elements for a dense output, rows for [`Rows`](super::Rows).

use std::cell::OnceCell;
use std::num::NonZeroU32;

/// The units from the first number up to, but not including, the second.
pub(super) type Run = [usize; 2];

/// The units in `runs`, which are apart.
pub(super) fn covered(runs: &[Run]) -> usize {
    runs.iter().map(|[start, end]| end - start).sum()
}

/// Joins the runs that overlap or touch, in a list that is sorted by start.
pub(super) fn join(runs: &mut Vec<Run>) {
    runs.dedup_by(|next, run| {
        let touches = next[0] <= run[1];
        if touches {
            run[1] = run[1].max(next[1]);
        }
        touches
    });
}

/// A stretch of the packed buffer that the same blocks cover throughout, in elements.
pub(super) struct Piece<'a> {
    pub target: usize,
    pub len: usize,
    /// Where it starts in the values, for each of those blocks in the order given.
    pub sources: &'a [usize],
}

/// A table of an output's whole blocks is worth making if a rank holds at least one in this many.
const SLOTS_PER_BLOCK: usize = 32;

/// One rank's blocks.
pub(super) struct Blocks {
    /// Each block's first unit, in the order given.
    pub starts: Vec<usize>,
    /// Units per block.
    pub length: usize,
    /// Elements per unit.
    unit: usize,
    /// The starts with their blocks' numbers, sorted when first needed.
    sorted: OnceCell<Vec<(usize, usize)>>,
    /// For each multiple of the length, one more than the number of the block there, if the blocks are many,
    /// start only at those multiples, and are apart.
    pub slots: Option<Vec<Option<NonZeroU32>>>,
}

fn slots(starts: &[usize], length: usize) -> Option<Vec<Option<NonZeroU32>>> {
    let last = starts.iter().max()? / length;
    let fits = last / SLOTS_PER_BLOCK < starts.len() && starts.len() < u32::MAX as usize;
    let mut held = fits.then(|| vec![None; last + 1])?;
    let is_new = |(&start, number): (&usize, u32)| {
        start % length == 0 && std::mem::replace(&mut held[start / length], NonZeroU32::new(number)).is_none()
    };
    starts.iter().zip(1..).all(is_new).then_some(held)
}

impl Blocks {
    pub fn new(mut starts: Vec<usize>, length: usize, unit: usize) -> Self {
        if length == 0 {
            starts.clear();
        }
        Self { slots: slots(&starts, length), starts, length, unit, sorted: OnceCell::new() }
    }

    fn sorted(&self) -> &[(usize, usize)] {
        self.sorted.get_or_init(|| {
            let mut sorted: Vec<_> = self.starts.iter().copied().zip(0..).collect();
            sorted.sort_unstable_by_key(|&(start, _)| start);
            sorted
        })
    }

    /// What they cover, as sorted runs that do not touch.
    pub fn runs(&self) -> Vec<Run> {
        let Some(slots) = &self.slots else {
            let mut runs = self.sorted().iter().map(|&(start, _)| [start, start + self.length]).collect();
            join(&mut runs);
            return runs;
        };
        let mut end = 0;
        let run = |alike: &[Option<NonZeroU32>]| {
            let start = end;
            end += alike.len() * self.length;
            alike[0].map(|_| [start, end])
        };
        slots.chunk_by(|one, next| one.is_some() == next.is_some()).filter_map(run).collect()
    }

    /// Visits their pieces in ascending order, for a buffer that holds the runs of `union` one after another.
    ///
    /// The union covers every block.
    pub fn pieces(&self, union: &[Run], mut visit: impl FnMut(Piece<'_>)) {
        let (starts, length, unit) = (self.sorted(), self.length, self.unit);
        // All blocks are equally long, so those that cover `at` are neighbours in `starts`.
        let (mut first, mut last, mut at) = (0, 0, 0);
        let (mut run, mut packed) = (0, 0);
        let mut sources = Vec::new();
        while first < starts.len() {
            at = starts[first].0.max(at);
            while last < starts.len() && starts[last].0 <= at {
                last += 1;
            }
            let end = (starts[first].0 + length).min(starts.get(last).map_or(usize::MAX, |next| next.0));
            while union[run][1] <= at {
                packed += union[run][1] - union[run][0];
                run += 1;
            }
            sources.clear();
            sources.extend(
                starts[first..last].iter().map(|(start, block)| (block * length + (at - start)) * unit),
            );
            sources.sort_unstable();
            let target = (packed + (at - union[run][0])) * unit;
            visit(Piece { target, len: (end - at) * unit, sources: &sources });
            at = end;
            while first < last && starts[first].0 + length <= at {
                first += 1;
            }
        }
    }
}
