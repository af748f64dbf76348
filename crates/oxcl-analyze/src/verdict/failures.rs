//! The failures that ranks recorded, and which of them came first.

use oxcl_trace::dump::{Failure, Reason, Status};

use super::{Kind, Verdict, Wait, mismatch};
use crate::job::{Job, Side, sorted};
use crate::scene::Scene;
use crate::words::{self, verb};

/// The failure of one communicator.
pub struct Failed<'a> {
    /// The first rank to know its cause.
    pub side: Side<'a>,
    pub failure: &'a Failure,
    /// When the first rank knew of trouble.
    pub time: f64,
    /// The ranks that it blames.
    pub ranks: Vec<usize>,
    /// Whether ranks went on with a new communicator.
    pub survived: bool,
}

pub fn all<'a>(job: &Job<'a>) -> Vec<Failed<'a>> {
    let failed = job.groups.iter().filter_map(|group| {
        let reports = || group.sides.iter().filter_map(|&side| Some((side, side.comm.failure.as_ref()?)));
        let time = |&(side, failure): &(Side, &Failure)| job.ranks[side.rank].at(failure.time);
        // Ranks on the two sides of a cut blame each other, and the larger side blames fewer.
        let order = |failure: &Failure| (!failure.settled, failure.ranks.len());
        let (side, failure) =
            reports().min_by(|a, b| order(a.1).cmp(&order(b.1)).then(time(a).total_cmp(&time(b))))?;
        let survived = reports().any(|(side, failure)| {
            let mut later =
                job.ranks[side.rank].sides.iter().filter(|later| later.comm.created > failure.time);
            later.any(|later| later.calls().any(|call| call.ended.is_some()))
        });
        let time = reports().map(|report| time(&report)).fold(f64::MAX, f64::min);
        Some(Failed { side, failure, time, ranks: group.translate(&failure.ranks), survived })
    });
    failed.collect()
}

/// The failure that the others follow from.
pub fn first<'a, 'b>(job: &Job, failures: &'b [Failed<'a>]) -> Option<&'b Failed<'a>> {
    let mut by_group = vec![None; job.groups.len()];
    failures.iter().for_each(|failed| by_group[failed.side.group] = Some(failed));
    // A rank that gets an error leaves its other communicators so soon that clocks cannot tell the order.
    let had_an_error = |&rank: &usize| {
        let seen = job.ranks[rank].sides.iter().filter(|side| side.comm.failure.is_some());
        seen.filter_map(|side| by_group[side.group])
            .any(|seen| seen.failure.cause == "mismatch" || seen.ranks.binary_search(&rank).is_err())
    };
    let order = |failed: &&Failed| {
        let leaving = matches!(&*failed.failure.cause, "dead" | "closed" | "aborted" | "broken");
        (
            leaving && !failed.ranks.is_empty() && failed.ranks.iter().all(had_an_error),
            failed.ranks.is_empty(),
            failed.time,
        )
    };
    failures.iter().min_by(|a, b| order(a).partial_cmp(&order(b)).unwrap_or(std::cmp::Ordering::Equal))
}

impl Failed<'_> {
    /// `"world" failed: rank 2 is dead`, in the words of the ranks' error.
    pub fn sentence(&self, job: &Job) -> String {
        let group = &job.groups[self.side.group];
        let renumbered = self.failure.ranks.iter().any(|&rank| group.member(rank) != Some(rank));
        let numbering = if renumbered { ", in its own numbering" } else { "" };
        format!("{} failed{numbering}: {}", group.label, self.failure.message)
    }

    /// Takes the failure at its word.
    pub fn verdict(&self, job: &Job, scene: &Scene) -> Verdict {
        let kind = match &*self.failure.cause {
            "mismatch" if self.failure.sides.len() > 1 => return mismatch::reported(job, self),
            "dead" => Kind::Dead,
            "silent" => Kind::Frozen,
            "late" => Kind::Stuck,
            "closed" => Kind::Left,
            _ => Kind::Failed,
        };
        let mut verdict = Verdict::against(job, kind, self.ranks.clone());
        let sides = job.groups[self.side.group].sides.iter();
        let agree =
            |other: &Failure| (&other.cause, &other.ranks) == (&self.failure.cause, &self.failure.ranks);
        let witnesses =
            sorted(sides.filter(|side| side.comm.failure.as_ref().is_some_and(agree)).map(|side| side.rank));
        let report = if self.failure.settled { ["reports", "report"] } else { ["suspects", "suspect"] };
        let report = verb(&witnesses, report[0], report[1]);
        verdict.evidence.push(format!("{} {report} that {}", words::ranks(&witnesses), self.sentence(job)));
        let knots = scene.knots.iter().filter(|knot| knot.group == self.side.group);
        if let Some(knot) = knots.max_by_key(|knot| knot.waiters.len()) {
            let (wait, step) = (Wait::of(job, knot), knot.call.step.map(|step| format!(", at step {step}")));
            let were = verb(&wait.ranks, "was", "were");
            verdict.evidence.push(format!(
                "{} {were} in {}{}",
                words::ranks(&wait.ranks),
                wait.call,
                step.unwrap_or_default()
            ));
        }
        verdict.groups.push(self.side.group);
        verdict
    }
}

/// The ranks that others have seen die, on communicators for which `counts` holds.
pub fn dead(job: &Job, counts: impl Fn(Side) -> bool) -> Vec<usize> {
    sorted(
        job.sides()
            .filter(|&side| counts(side))
            .flat_map(|side| job.groups[side.group].translate(&side.comm.dead)),
    )
}

/// A death in a running job that no call has run into yet. In one that has ended, it harmed nobody.
pub fn unnoticed_death(job: &Job, over: &[bool]) -> Option<Verdict> {
    let is_running = |side: Side| {
        let asked = job.ranks[side.rank].dump.is_some_and(|dump| dump.reason == Reason::Request);
        asked && !over[side.group] && side.comm.status == Status::Alive
    };
    let mut verdict = Some(dead(job, is_running))
        .filter(|dead| !dead.is_empty())
        .map(|dead| Verdict::against(job, Kind::Dead, dead))?;
    verdict
        .evidence
        .push("the process ended without closing its communicators. No call has needed it since".to_owned());
    Some(verdict)
}
