//! Ranks that made different calls.

use oxcl_trace::dump::Shape;

use super::failures::Failed;
use super::{Kind, Verdict};
use crate::job::{Job, sorted};
use crate::words::{self, located, verb};

/// The ranks that made one and the same call.
struct Camp<'a> {
    ranks: Vec<usize>,
    seq: u64,
    shape: &'a Shape,
}

fn is_collective(shape: &Shape) -> bool {
    shape.kind.parse().is_ok_and(oxcl_trace::is_collective)
}

/// The first thing that the program passed differently, if any.
fn difference(a: &Shape, b: &Shape) -> Option<&'static str> {
    let differences = [
        (a.kind != b.kind || a.uneven != b.uneven, "kind"),
        (a.dtype != b.dtype, "type"),
        (a.count != b.count, "count"),
        (a.op != b.op, "reduce op"),
        (a.root != b.root, "root"),
        (a.device != b.device, "memory"),
    ];
    differences.into_iter().find_map(|(differs, what)| differs.then_some(what))
}

/// Puts each rank that has collective `seq` on record, and is in no camp yet, into one.
fn enlist<'a>(job: &Job<'a>, group: usize, seq: u64, camps: &mut Vec<Camp<'a>>) {
    /// Calls that differ in more ways than this tell nothing new.
    const MOST: usize = 64;
    let placed = sorted(camps.iter().flat_map(|camp| camp.ranks.iter().copied()));
    for side in job.groups[group].sides.iter().filter(|side| placed.binary_search(&side.rank).is_err()) {
        let Some(call) = side.collective(seq) else { continue };
        let alike = |camp: &Camp| camp.seq == seq && difference(camp.shape, &call.shape).is_none();
        match camps
            .iter()
            .position(|camp| alike(camp) && *camp.shape == *call.shape)
            .or(camps.iter().position(alike))
        {
            Some(at) => camps[at].ranks.push(side.rank),
            None if camps.len() < MOST => {
                camps.push(Camp { ranks: vec![side.rank], seq, shape: &call.shape })
            }
            None => {}
        }
    }
}

/// The mismatch that ranks found, with those that came to the call after they had.
pub fn reported<'a>(job: &Job<'a>, failed: &Failed<'a>) -> Verdict {
    let (group, sides) = (failed.side.group, &failed.failure.sides);
    let camps = sides.iter().map(|side| Camp {
        ranks: job.groups[group].translate(&side.ranks),
        seq: side.seq,
        shape: &side.call,
    });
    let mut camps: Vec<_> = camps.collect();
    let pairwise = |shape: &Shape| shape.uneven || !is_collective(shape);
    if !camps.iter().any(|camp| pairwise(camp.shape)) {
        enlist(job, group, sides[0].seq, &mut camps);
    }
    judge(job, group, camps)
}

/// The first collective that differs between the ranks' records, though none has reported it.
pub fn on_record(job: &Job, over: &[bool]) -> Option<Verdict> {
    job.groups.iter().enumerate().filter(|(at, _)| !over[*at]).find_map(|(at, group)| {
        let foremost =
            group.sides.iter().max_by_key(|side| side.comm.collectives.last().map(|call| call.seq))?;
        let odd = group.sides.iter().filter_map(|side| {
            let differs = |call: &&oxcl_trace::dump::Call| {
                foremost
                    .collective(call.seq)
                    .is_some_and(|other| difference(&call.shape, &other.shape).is_some())
            };
            // A queued call has yet to be signed.
            side.comm
                .collectives
                .iter()
                .filter(|call| call.started.is_some())
                .find(differs)
                .map(|call| call.seq)
        });
        let mut camps = Vec::new();
        enlist(
            job,
            at,
            odd.filter(|&seq| foremost.collective(seq).is_some_and(|call| call.started.is_some())).min()?,
            &mut camps,
        );
        Some(judge(job, at, camps))
    })
}

fn judge(job: &Job, at: usize, mut camps: Vec<Camp>) -> Verdict {
    let group = &job.groups[at];
    camps.iter_mut().for_each(|camp| camp.ranks.sort_unstable());
    camps.sort_by_key(|camp| std::cmp::Reverse(camp.ranks.len()));
    let majority = 2 * camps[0].ranks.len() > camps.iter().map(|camp| camp.ranks.len()).sum();
    let ranks = sorted(camps[usize::from(majority)..].iter().flat_map(|camp| camp.ranks.iter().copied()));
    let summary = match majority {
        true => format!("{} made a different call than the others", located(job, &ranks)),
        false => format!("{} made different calls, and no call has a majority", located(job, &ranks)),
    };
    let what = camps[1..].iter().find_map(|camp| difference(camps[0].shape, camp.shape));
    let advice = match what {
        Some("kind") => format!(
            "Look for a branch that only {} {} before this call.",
            words::ranks(&ranks),
            verb(&ranks, "takes", "take")
        ),
        Some(what) => format!(
            "The calls differ in their {what}. Find where that comes from, or a call that was skipped before."
        ),
        None => "The calls differ in how they are run. Compare the ranks' settings, hints and tuner files."
            .to_owned(),
    };
    let mut verdict = Verdict {
        advice: Some(advice),
        groups: vec![at],
        seq: Some(camps[0].seq).filter(|_| is_collective(camps[0].shape)),
        ..Verdict::new(job, Kind::Mismatch, ranks, summary)
    };
    for camp in camps.iter().take(8) {
        let side = group.sides.iter().find(|side| camp.ranks.first() == Some(&side.rank));
        let step =
            side.and_then(|side| side.collective(camp.seq)?.step).map(|step| format!(", at step {step}"));
        let (who, call) =
            (words::ranks(&camp.ranks), words::call(group, camp.seq, camp.shape, what.is_none()));
        verdict.evidence.push(format!("{who} called {call} on {}{}", group.label, step.unwrap_or_default()));
    }
    verdict
}
