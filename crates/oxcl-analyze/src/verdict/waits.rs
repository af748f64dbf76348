//! Follows who waits for whom, across communicators, to a rank that waits for nobody or round a circle.
//!
//! The graph leads from ranks to the calls that they are in, and from calls to the ranks that have not entered
//! them. So a collective costs as many edges as it has ranks, and not the square of that.

use oxcl_serve::Unanswered;
use oxcl_trace::dump::Waiting;

use super::failures::{self, Failed};
use super::{Kind, Verdict, Wait};
use crate::job::{Job, sorted};
use crate::scene::{Doing, Knot, Scene};
use crate::words::{self, count, duration, few, located, verb};

/// The most links of a chain that the evidence spells out.
const LONGEST_CHAIN: usize = 8;

struct Graph<'a> {
    job: &'a Job<'a>,
    scene: &'a Scene<'a>,
    patience: f64,
    /// The timeout that is being explained.
    timeout: Option<&'a Failed<'a>>,
    /// The calls that have waited too long, longest first.
    roots: Vec<usize>,
}

pub fn judge(job: &Job, scene: &Scene, patience: f64, timeout: Option<&Failed>) -> Option<Verdict> {
    let mut graph = Graph { job, scene, patience, timeout, roots: Vec::new() };
    let is_root = |knot: &Knot| match timeout {
        Some(failed) => knot.group == failed.side.group,
        None => knot.waiters.iter().any(|&rank| graph.is_blocked(rank)),
    };
    let mut roots: Vec<_> = (0..scene.knots.len()).filter(|&knot| is_root(&scene.knots[knot])).collect();
    roots.sort_by(|&a, &b| scene.knots[a].began.total_cmp(&scene.knots[b].began));
    graph.roots = roots;
    let ends = graph.ends();
    let blame = |kinds: &[Kind]| kinds.iter().find_map(|&kind| graph.blame(kind, &ends));
    // A receive may be posted long before it is needed, so a circle through one counts only if nothing else does.
    blame(&[Kind::Dead, Kind::Frozen])
        .or_else(|| graph.deadlock(|knot| knot.collective))
        .or_else(|| blame(&[Kind::Left, Kind::NeverJoined, Kind::Stuck]))
        .or_else(|| graph.deadlock(|_| true))
        .or_else(|| blame(&[Kind::Unknown]))
        .or_else(|| graph.stall())
}

/// A rank that is awaited and waits for nobody.
struct End {
    rank: usize,
    kind: Kind,
    /// A call that waits for it.
    knot: usize,
}

impl Graph<'_> {
    fn is_blocked(&self, rank: usize) -> bool {
        let place = &self.scene.places[rank];
        place.doing == Doing::Calling && (self.timeout.is_some() || place.quiet >= self.patience)
    }

    /// The ranks that `knot` waits for. A timeout says which of those that left no dump had entered it.
    fn awaited(&self, knot: usize) -> impl Iterator<Item = usize> {
        let knot = &self.scene.knots[knot];
        let timeout = self.timeout.filter(|failed| failed.side.group == knot.group);
        knot.absent.iter().copied().filter(move |rank| {
            self.scene.places[*rank].doing != Doing::Unknown
                || timeout.is_none_or(|failed| failed.ranks.binary_search(rank).is_ok())
        })
    }

    fn ends(&self) -> Vec<End> {
        let (mut next, mut ends) = (self.roots.clone(), Vec::new());
        let (mut followed, mut met) =
            (vec![false; self.scene.knots.len()], vec![false; self.job.ranks.len()]);
        let dead = failures::dead(self.job, |_| true);
        next.reverse();
        while let Some(knot) = next.pop() {
            if std::mem::replace(&mut followed[knot], true) {
                continue;
            }
            for rank in self.awaited(knot).filter(|&rank| !std::mem::replace(&mut met[rank], true)) {
                match self.is_blocked(rank) {
                    true => next.extend(&self.scene.places[rank].knots),
                    false => {
                        ends.extend(self.ailment(rank, knot, &dead).map(|kind| End { rank, kind, knot }))
                    }
                }
            }
        }
        ends
    }

    /// Why `number` has not entered `knot`; nothing if it is on its way.
    fn ailment(&self, number: usize, knot: usize, dead: &[usize]) -> Option<Kind> {
        let (rank, place, knot) =
            (&self.job.ranks[number], &self.scene.places[number], &self.scene.knots[knot]);
        let side = rank.sides.iter().find(|side| side.group == knot.group);
        let closed = side.and_then(|side| side.comm.closed.filter(|_| side.comm.failure.is_none()));
        let recent = place.doing != Doing::Unknown
            && place.until >= knot.began + knot.seconds.min(self.patience) / 2.0;
        // Ranks are not asked at the very same moment.
        let lag = knot.began + knot.seconds - place.until;
        let just_seen = recent || place.doing != Doing::Unknown && lag < self.patience;
        let was_late = self.timeout.is_some_and(|failed| failed.ranks.binary_search(&number).is_ok());
        match rank.unanswered.map(|(_, why)| why) {
            _ if closed.is_some_and(|at| rank.at(at) <= place.until) => Some(Kind::Left),
            _ if just_seen && self.timeout.is_none() && place.quiet < self.patience => None,
            _ if recent && side.is_none() => Some(Kind::NeverJoined),
            _ if recent || was_late => Some(Kind::Stuck),
            _ if dead.binary_search(&number).is_ok() => Some(Kind::Dead),
            Some(Unanswered::Silent) => Some(Kind::Frozen),
            _ => Some(Kind::Unknown),
        }
    }

    fn blame(&self, kind: Kind, ends: &[End]) -> Option<Verdict> {
        let ends: Vec<_> = ends.iter().filter(|end| end.kind == kind).collect();
        let (job, first) = (self.job, ends.first()?);
        let mut verdict = Verdict::against(job, kind, sorted(ends.iter().map(|end| end.rank)));
        let (place, group) = (&self.scene.places[first.rank], self.scene.knots[first.knot].group);
        let whereabouts = self.scene.describe(job, first.rank);
        let step = job.ranks[first.rank]
            .dump
            .and_then(|dump| dump.training.step)
            .map(|step| format!(", at step {step}"));
        verdict.evidence.push(match place.doing {
            _ if kind == Kind::NeverJoined => {
                format!("rank {} has not made {}; it is {whereabouts}", first.rank, job.groups[group].label)
            }
            Doing::Outside => format!(
                "rank {} made no call for {}{}",
                first.rank,
                duration(place.quiet),
                step.unwrap_or_default()
            ),
            _ => format!("rank {}: {whereabouts}", first.rank),
        });
        // The calls that wait for them, then the calls that wait for the ranks in those, and so on.
        let mut behind = vec![false; job.ranks.len()];
        verdict.ranks.iter().for_each(|&rank| behind[rank] = true);
        let mut told = Vec::new();
        while told.len() < LONGEST_CHAIN {
            let follows =
                |&knot: &usize| !told.contains(&knot) && self.awaited(knot).any(|rank| behind[rank]);
            let Some(knot) = (0..self.scene.knots.len()).find(follows) else { break };
            let wait =
                Wait { awaited: self.awaited(knot).collect(), ..Wait::of(job, &self.scene.knots[knot]) };
            wait.ranks.iter().for_each(|&rank| behind[rank] = true);
            verdict.evidence.push(wait.sentence());
            verdict.groups.push(self.scene.knots[knot].group);
            told.push(knot);
        }
        Some(verdict)
    }

    /// Calls of which each waits for a rank in the next, and the last for one in the first.
    fn circle(&self, counts: fn(&Knot) -> bool) -> Option<Vec<usize>> {
        #[derive(Clone, Copy, PartialEq)]
        enum Mark {
            New,
            OnPath,
            Done,
        }
        let knots = &self.scene.knots;
        let onward = |knot| {
            let blocked = self.awaited(knot).filter(|&rank| self.is_blocked(rank));
            blocked
                .flat_map(|rank| self.scene.places[rank].knots.iter().copied())
                .filter(move |&next| counts(&knots[next]))
        };
        let mut marks = vec![Mark::New; knots.len()];
        for &root in &self.roots {
            let mut path = Vec::from_iter((marks[root] == Mark::New).then(|| (root, onward(root))));
            while let Some((knot, rest)) = path.last_mut() {
                marks[*knot] = Mark::OnPath;
                match rest.next().map(|next| (next, marks[next])) {
                    Some((next, Mark::New)) => path.push((next, onward(next))),
                    Some((next, Mark::OnPath)) => {
                        let circle: Vec<_> =
                            path.iter().map(|step| step.0).skip_while(|&knot| knot != next).collect();
                        if counts(&knots[next]) {
                            return Some(circle);
                        }
                    }
                    Some((_, Mark::Done)) => {}
                    None => marks[path.pop()?.0] = Mark::Done,
                }
            }
        }
        None
    }

    fn deadlock(&self, counts: fn(&Knot) -> bool) -> Option<Verdict> {
        let (job, knots, circle) = (self.job, &self.scene.knots, self.circle(counts)?);
        // The ranks in each call that the one before it waits for.
        let holders = |at: usize| {
            let before = &knots[circle[(at + circle.len() - 1) % circle.len()]];
            sorted(
                knots[circle[at]]
                    .waiters
                    .iter()
                    .copied()
                    .filter(|rank| before.absent.binary_search(rank).is_ok()),
            )
        };
        let step = |at| Wait {
            ranks: holders(at),
            awaited: holders((at + 1) % circle.len()),
            ..Wait::of(job, &knots[circle[at]])
        };
        let mut cycle: Vec<_> = (0..circle.len()).map(step).collect();
        let lead =
            (0..cycle.len()).min_by_key(|&at| (cycle[at].ranks.len(), cycle[at].ranks.first().copied()))?;
        cycle.rotate_left(lead);
        let fewest = cycle.iter().filter(|wait| wait.ranks.len() == cycle[0].ranks.len());
        let ranks = sorted(fewest.clone().flat_map(|wait| wait.ranks.iter().copied()));
        let groups = sorted(circle.iter().map(|&knot| knots[knot].group));
        let across = if groups.len() > 1 {
            format!(" across {}", count(groups.len(), "communicator"))
        } else {
            String::new()
        };
        let who = located(job, &ranks);
        let summary = match fewest.count() < cycle.len() {
            true => format!(
                "deadlock{across}: {who} {} in another order than the others",
                verb(&ranks, "calls", "call")
            ),
            false => {
                format!("deadlock{across}: {who} {}", verb(&ranks, "waits for itself", "wait for each other"))
            }
        };
        let advice =
            "Make these calls in the same order on every rank, or start them all before waiting for any.";
        let mut evidence: Vec<_> = cycle.iter().take(LONGEST_CHAIN).map(Wait::sentence).collect();
        evidence.extend(
            (cycle.len() > LONGEST_CHAIN).then(|| format!("and so on, through {} calls in all", cycle.len())),
        );
        Some(Verdict {
            evidence,
            cycle,
            groups,
            advice: Some(advice.to_owned()),
            ..Verdict::new(job, Kind::Deadlock, ranks, summary)
        })
    }

    /// A collective that all its ranks have entered, and in which none gets any further.
    fn stall(&self) -> Option<Verdict> {
        let stalled = |&&knot: &&usize| {
            let Knot { collective, waiters, .. } = &self.scene.knots[knot];
            *collective
                && self.awaited(knot).next().is_none()
                && waiters.iter().all(|&rank| self.is_blocked(rank))
        };
        let (job, knot) = (self.job, &self.scene.knots[*self.roots.iter().find(stalled)?]);
        let group = &job.groups[knot.group];
        if group.members.contains(&None) {
            let summary = format!("{} waits for a rank that left no dump", group.label);
            return Some(Verdict {
                evidence: vec![Wait::of(job, knot).sentence()],
                ..Verdict::new(job, Kind::Unknown, Vec::new(), summary)
            });
        }
        let mut transfers: Vec<_> = (group.sides.iter())
            .flat_map(|side| side.comm.transfers.iter().map(move |transfer| (side.rank, transfer)))
            .filter(|(_, transfer)| transfer.waiting != Waiting::Nothing && transfer.seq == knot.call.seq)
            .filter_map(|(rank, transfer)| Some((rank, group.member(transfer.peer?)?, transfer)))
            .collect();
        // What stopped first held up the rest.
        transfers.sort_by_key(|(.., transfer)| (transfer.waiting != Waiting::Link, transfer.chunks_done));
        let ranks = transfers.first().map_or(Vec::new(), |&(rank, peer, _)| sorted([rank, peer]));
        let summary = format!("all ranks have entered {}, and it does not end", knot.describe(job));
        let mut verdict = Verdict::new(job, Kind::Stalled, ranks, summary);
        verdict.evidence.push(Wait { awaited: Vec::new(), ..Wait::of(job, knot) }.sentence());
        let transfers = transfers.iter().map(|(rank, peer, transfer)| {
            let (from, to) = if transfer.send { (rank, peer) } else { (peer, rank) };
            format!("rank {from} to rank {to} at {} of {} bytes", transfer.bytes_done, transfer.bytes)
        });
        let transfers: Vec<_> = transfers.collect();
        verdict.evidence.extend(
            (!transfers.is_empty()).then(|| format!("transfers stand still: {}", few(&transfers, "; "))),
        );
        verdict.advice = Some(match knot.call.shape.device {
            true => "Check the network, and whether earlier work on a rank's stream has hung.".to_owned(),
            false => format!(
                "Check the network of {}.",
                if verdict.ranks.is_empty() {
                    "the job".to_owned()
                } else {
                    words::located(job, &verdict.ranks)
                }
            ),
        });
        verdict.groups.push(knot.group);
        Some(verdict)
    }
}
