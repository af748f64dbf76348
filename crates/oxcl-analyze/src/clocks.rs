//! Lines up the ranks' clocks, from the calls that they finished together.
//!
//! In such a call, neither of two ranks ends before the other has begun. That bounds the difference between their
//! clocks. Clocks within the bounds are left alone; others are set so that the calls end together.

use crate::job::{Job, Side};
use crate::meetings::{is_meeting, median};
use crate::words::duration;

/// Ranks leave start-up within this many seconds of each other.
const START_UP: f64 = 1.0;

/// How far the clock of `side` is ahead of that of `reference`, in seconds, if they finished any call together.
fn lead(job: &Job, side: Side, reference: Side) -> Option<f64> {
    let (own, other) = (&job.ranks[side.rank], &job.ranks[reference.rank]);
    let (mut least, mut most, mut ends) = (f64::MIN, f64::MAX, Vec::new());
    for call in side.comm.collectives.iter().filter(|call| is_meeting(&call.shape)) {
        let theirs = reference.collective(call.seq).and_then(|call| other.span(call));
        if let (Some((start, end)), Some((their_start, their_end))) = (own.span(call), theirs) {
            (least, most) = (least.max(start - their_end), most.min(end - their_start));
            ends.push(end - their_end);
        }
    }
    match ends.is_empty() {
        true => None,
        false if least <= 0.0 && 0.0 <= most => Some(0.0),
        false if least <= most => Some(median(ends).clamp(least, most)),
        // One of the clocks drifted or was set meanwhile.
        false => Some(median(ends)),
    }
}

/// The same, from when the two left start-up.
fn lead_at_start(job: &Job, side: Side, reference: Side) -> Option<f64> {
    let created = |side: Side| job.ranks[side.rank].at(side.comm.created);
    let lead = created(side) - created(reference);
    let known = side.comm.id == side.comm.job && side.comm.created > 0 && reference.comm.created > 0;
    known.then_some(if lead.abs() > START_UP { lead } else { 0.0 })
}

pub fn align(job: &mut Job) {
    let (mut aligned, mut widest) = (vec![false; job.ranks.len()], 0f64);
    let mut seeding = true;
    for measure in [lead, lead_at_start] {
        // A communicator that has no aligned rank yet may have one in the next round.
        let mut progress = true;
        while std::mem::take(&mut progress) {
            for group in 0..job.groups.len() {
                let sides = &job.groups[group].sides;
                let mut candidates: Vec<_> =
                    sides.iter().filter(|side| seeding || aligned[side.rank]).collect();
                candidates.sort_by_key(|side| (side.comm.collectives.is_empty(), !side.comm.begun));
                let with_calls = candidates.iter().filter(|side| !side.comm.collectives.is_empty()).count();
                let Some(&&reference) = candidates.get(with_calls.saturating_sub(1) / 2) else { continue };
                let others = sides.iter().filter(|side| !aligned[side.rank] && side.rank != reference.rank);
                let leads: Vec<_> =
                    others.filter_map(|&side| Some((side.rank, measure(job, side, reference)?))).collect();
                for (rank, lead) in leads {
                    job.ranks[rank].zero = job.ranks[rank].zero.wrapping_add_signed((lead * 1e9) as i64);
                    (aligned[rank], aligned[reference.rank], progress) = (true, true, true);
                    (widest, seeding) = (widest.max(lead.abs()), false);
                }
            }
        }
    }
    if widest >= 0.01 {
        job.notes
            .push(format!("The ranks' clocks differ by up to {}, which is corrected for", duration(widest)));
    }
}
