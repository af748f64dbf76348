//! Ranks that come late to the calls, time and again, for reasons of their own.
//!
//! A rank is blamed for a delay only as far as it spent more time outside calls than the median rank did. One
//! that was itself kept waiting, on this communicator or another, is not.

use oxcl_trace::CallRing;

use super::{Kind, Verdict};
use crate::job::{Group, Job, Rank, Side, sorted};
use crate::meetings::{Table, is_meeting, median};
use crate::words::{self, duration};

/// Each rank's longest delays are excused: it may write checkpoints, or have lost its core for a moment.
const EXCUSED: usize = 3;
/// What the other delays must add up to, in seconds and as a share of the time on record.
const LEAST_COST: f64 = 0.1;
const LEAST_SHARE: f64 = 0.1;

/// When one rank was inside calls.
struct Occupation {
    /// The start and end of each stretch, and the time inside calls before it.
    stretches: Vec<(f64, f64, f64)>,
    /// Calls before this may be forgotten.
    horizon: f64,
}

impl Occupation {
    fn of(rank: &Rank) -> Self {
        let mut spans: Vec<_> = rank.calls().filter_map(|(_, call)| rank.span(call)).collect();
        spans.sort_by(|a, b| a.0.total_cmp(&b.0));
        let mut stretches: Vec<(f64, f64, f64)> = Vec::with_capacity(spans.len());
        for (start, end) in spans {
            match stretches.last_mut() {
                Some(last) if start <= last.1 => last.1 = last.1.max(end),
                last => {
                    let before = last.map_or(0.0, |last| last.2 + last.1 - last.0);
                    stretches.push((start, end, before));
                }
            }
        }
        let rings = rank.sides.iter().flat_map(|side| [&side.comm.collectives, &side.comm.point_to_point]);
        // A dump of a busy rank lacks the few calls that were overwritten as it was taken.
        let full = rings.filter(|calls| calls.len() >= CallRing::CAPACITY * 3 / 4);
        Self { stretches, horizon: full.map(|calls| rank.at(calls[0].enqueued)).fold(f64::MIN, f64::max) }
    }

    /// A clock that stands still during calls. `begun` is how many stretches had begun at its last reading.
    fn outside_until(&self, time: f64, begun: &mut usize) -> f64 {
        // Readings go forward in small steps. With thousands of ranks, a search would miss the cache at each of its own.
        while self.stretches.get(*begun).is_some_and(|next| next.0 <= time) {
            *begun += 1;
        }
        if self.stretches[..*begun].last().is_some_and(|last| last.0 > time) {
            *begun = self.stretches.partition_point(|stretch| stretch.0 <= time);
        }
        let last = self.stretches[..*begun].last();
        time - last.map_or(0.0, |&(start, end, before)| before + end.min(time) - start)
    }
}

/// One rank's record on one communicator.
#[derive(Clone, Default)]
struct Account {
    delays: f64,
    /// The longest of them, longest first.
    longest: [f64; EXCUSED],
    outside: f64,
    /// How often it came last.
    last: usize,
}

struct Charge {
    rank: usize,
    group: usize,
    cost: f64,
    /// The share of the time that it cost, without its excused delays.
    share: f64,
    unexcused: f64,
    span: f64,
    calls: usize,
    last: usize,
    outside: f64,
    usual: f64,
}

fn charges(job: &Job, at: usize, group: &Group, occupations: &[Occupation]) -> Vec<Charge> {
    let mut table = Table::new(group);
    table.sides.retain(|side| job.ranks[side.rank].whole);
    let occupations: Vec<_> = table.sides.iter().map(|side| &occupations[side.rank]).collect();
    let horizon = occupations.iter().map(|each| each.horizon).fold(f64::MIN, f64::max);
    let mut rows = table.rows(job, is_meeting).map(|row| row.1).filter(|spans| spans[0].1 >= horizon);
    let Some(mut previous) = rows.next().filter(|spans| spans.len() > 1) else { return Vec::new() };
    let (mut accounts, mut calls, began) = (vec![Account::default(); table.sides.len()], 0, previous[0].1);
    let first =
        |(each, span): (&&Occupation, &(f64, f64))| each.stretches.partition_point(|at| at.0 <= span.1);
    let mut begun: Vec<_> = occupations.iter().zip(&previous).map(first).collect();
    for spans in rows {
        let between = |at: usize| {
            let left = occupations[at].outside_until(previous[at].1, &mut begun[at]);
            occupations[at].outside_until(spans[at].0, &mut begun[at]) - left
        };
        let outside: Vec<_> = (0..spans.len()).map(between).collect();
        let (usual, arrival) = (median(outside.iter().copied()), median(spans.iter().map(|span| span.0)));
        let latest = spans.iter().map(|span| span.0).fold(f64::MIN, f64::max);
        for ((account, span), outside) in accounts.iter_mut().zip(&spans).zip(outside) {
            let mut delay = (span.0 - arrival).min(outside - usual).max(0.0);
            account.delays += delay;
            account.outside += outside;
            account.last += usize::from(span.0 == latest);
            account.longest.iter_mut().for_each(|kept| (*kept, delay) = (kept.max(delay), kept.min(delay)));
        }
        (previous, calls) = (spans, calls + 1);
    }
    let (usual, span) = (median(accounts.iter().map(|account| account.outside)), previous[0].1 - began);
    let charge = |(side, account): (&Side, Account)| {
        // Where all ranks take turns at being late, none has spent more time outside than the others.
        let (cost, excused) =
            (account.delays.min(account.outside - usual), account.longest.iter().sum::<f64>());
        let (unexcused, Account { last, outside, .. }) = (cost - excused, account);
        let share = unexcused / (span - excused);
        (unexcused > 0.0).then_some(Charge {
            rank: side.rank,
            group: at,
            cost,
            share,
            unexcused,
            span,
            calls,
            last,
            outside,
            usual,
        })
    };
    table.sides.iter().zip(accounts).filter_map(charge).collect()
}

pub fn judge(job: &Job) -> Option<Verdict> {
    let occupations: Vec<_> = job.ranks.iter().map(Occupation::of).collect();
    let groups = job.groups.iter().enumerate();
    let mut charges: Vec<_> = groups.flat_map(|(at, group)| charges(job, at, group, &occupations)).collect();
    charges.retain(|charge| charge.unexcused >= LEAST_COST && charge.share >= LEAST_SHARE);
    // One delay can show on several of a rank's communicators, so only the one that it cost most counts.
    charges.sort_by(|a, b| a.rank.cmp(&b.rank).then(b.cost.total_cmp(&a.cost)));
    charges.dedup_by_key(|charge| charge.rank);
    charges.sort_by(|a, b| b.cost.total_cmp(&a.cost));
    let Charge { cost, span, group, .. } = *charges.first()?;
    // Ranks that are late by much less than the worst keep nobody waiting while it does.
    charges.retain(|charge| charge.cost >= cost / 2.0);
    let mut verdict =
        Verdict::against(job, Kind::Straggler, sorted(charges.iter().map(|charge| charge.rank)));
    verdict.summary += &format!(
        ", and cost the others {} of the last {} ({:.0}%)",
        duration(cost),
        duration(span),
        100.0 * cost / span
    );
    for Charge { rank, group, calls, last, outside, usual, .. } in charges.iter().take(4) {
        let (label, calls_in_words) = (&job.groups[*group].label, words::count(*calls, "call"));
        let [outside, usual] = [outside, usual].map(|total| duration(total / *calls as f64));
        verdict.evidence.push(format!("rank {rank} came last to {last} of {calls_in_words} on {label}"));
        verdict.evidence.push(format!("between two of them, it spent {outside} outside communication on average; the median rank spent {usual}"));
    }
    (verdict.cost_seconds, verdict.groups) = (Some(cost), vec![group]);
    Some(verdict)
}
