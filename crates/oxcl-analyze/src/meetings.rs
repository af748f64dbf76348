//! The collectives in which every rank needs every other: none of them ends before the last has begun.
//!
//! They line up clocks, and they show who kept whom waiting, whichever backend ran them.

use oxcl_trace::dump::{Call, Shape};

use crate::job::{Group, Job, Side};

pub fn is_meeting(shape: &Shape) -> bool {
    match &*shape.kind {
        "barrier" | "split" => true,
        "all-reduce" | "all-gather" | "reduce-scatter" | "all-to-all" => shape.bytes > 0 && !shape.uneven,
        _ => false,
    }
}

/// The lower of the two middle values. There must be at least one.
pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.into_iter().collect();
    let middle = (values.len() - 1) / 2;
    *values.select_nth_unstable_by(middle, f64::total_cmp).1
}

/// The calls of one communicator that its ranks still have on record, side by side.
pub struct Table<'a> {
    /// The ranks whose records are of about the same time.
    pub sides: Vec<Side<'a>>,
    typical: &'a [Call],
}

impl<'a> Table<'a> {
    pub fn new(group: &Group<'a>) -> Self {
        let mut sides: Vec<_> =
            group.sides.iter().copied().filter(|side| !side.comm.collectives.is_empty()).collect();
        sides.sort_by_key(|side| side.comm.begun);
        let typical = sides.get(sides.len() / 2).map_or(&[][..], |side| &side.comm.collectives);
        sides.retain(|side| side.collective(typical[typical.len() / 2].seq).is_some());
        sides.sort_by_key(|side| side.rank);
        Self { sides, typical }
    }

    /// Each `wanted` call that all sides have finished, with its start and end on each.
    pub fn rows(
        &self,
        job: &Job,
        wanted: fn(&Shape) -> bool,
    ) -> impl Iterator<Item = (&'a Call, Vec<(f64, f64)>)> {
        self.typical.iter().filter(move |call| wanted(&call.shape) && !self.sides.is_empty()).filter_map(
            |call| {
                let span = |side: &Side| job.ranks[side.rank].span(side.collective(call.seq)?);
                Some((call, self.sides.iter().map(span).collect::<Option<_>>()?))
            },
        )
    }
}
