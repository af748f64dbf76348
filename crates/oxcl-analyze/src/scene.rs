//! Where each rank was at one moment, and whom it was waiting for.

use std::collections::BTreeMap;

use oxcl_trace::dump::{Call, CallState, Shape, Status};

use crate::job::{Job, Rank, Side};
use crate::meetings::is_meeting;
use crate::words;

/// The moment to look at.
#[derive(Clone, Copy)]
pub enum Moment {
    /// That of each rank's dump, or of its first failure.
    Last,
    /// Shortly before a failure. What ranks do about one must not hide what led to it, even if clocks are a bit off.
    Before { failure: f64, margin: f64 },
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Doing {
    Calling,
    Joining,
    Outside,
    /// It has closed all its communicators.
    Closed,
    /// Its dump is missing, cut short or older than what the others have seen of it.
    Unknown,
}

#[derive(Clone)]
pub struct Place<'a> {
    pub doing: Doing,
    /// The time up to which this is known.
    pub until: f64,
    /// For how long it had made no progress by then.
    pub quiet: f64,
    /// The last call that it finished.
    pub last: Option<(Side<'a>, &'a Call)>,
    /// The calls that it is in, as indices into [`Scene::knots`].
    pub knots: Vec<usize>,
}

/// A call that has begun and not ended, on one or more ranks.
pub struct Knot<'a> {
    pub group: usize,
    pub call: &'a Call,
    pub collective: bool,
    pub waiters: Vec<usize>,
    /// The ranks that are not known to have entered it. For a send or receive, its peer.
    pub absent: Vec<usize>,
    /// When the first waiter entered it.
    pub began: f64,
    /// The longest wait.
    pub seconds: f64,
}

pub struct Scene<'a> {
    pub places: Vec<Place<'a>>,
    pub knots: Vec<Knot<'a>>,
}

impl Knot<'_> {
    /// `all-reduce #7 (4 x f32, sum) on "world"`.
    pub fn describe(&self, job: &Job) -> String {
        let group = &job.groups[self.group];
        format!("{} on {}", words::call(group, self.call.seq, &self.call.shape, false), group.label)
    }
}

fn has_entered(rank: &Rank, side: Side, seq: u64, cut: f64) -> bool {
    match side.collective(seq) {
        Some(call) => call.started.is_some_and(|at| rank.at(at) <= cut || cut == f64::MAX),
        None => side.comm.collectives.first().map_or(side.comm.begun > seq, |first| first.seq > seq),
    }
}

impl<'a> Scene<'a> {
    /// Calls on the communicators that `over` marks count as ended.
    pub fn new(job: &Job<'a>, moment: Moment, over: &[bool]) -> Self {
        let cut = match moment {
            Moment::Last => f64::MAX,
            Moment::Before { failure, margin } => failure - margin,
        };
        let has_ended = |rank: &Rank, call: &Call| call.ended.is_some_and(|at| rank.at(at) <= cut);
        // Every rank has entered a meeting that any rank has finished, whatever its own dump says.
        let mut met = vec![None; job.groups.len()];
        for side in job.sides() {
            let finished = |call: &&Call| has_ended(&job.ranks[side.rank], call) && is_meeting(&call.shape);
            met[side.group] =
                met[side.group].max(side.comm.collectives.iter().rfind(finished).map(|call| call.seq));
        }
        let mut scene = Self { places: Vec::new(), knots: Vec::new() };
        let mut collectives = BTreeMap::new();
        for rank in &job.ranks {
            let current = || rank.sides.iter().filter(|side| !over[side.group]);
            let failed =
                current().filter_map(|side| side.comm.failure.as_ref()).map(|failure| failure.time).min();
            let until = match (rank.dump, moment) {
                (None, _) => f64::MIN,
                (Some(dump), Moment::Last) => rank.at(failed.unwrap_or(dump.time)),
                (Some(dump), Moment::Before { failure, .. }) => rank.at(dump.time).min(failure),
            };
            let is_closed = |side: &Side| {
                side.comm.status == Status::Closed
                    && side.comm.closed.is_none_or(|at| rank.at(at) <= until.min(cut))
            };
            let stale = current()
                .any(|&side| met[side.group].is_some_and(|seq| !has_entered(rank, side, seq, f64::MAX)));
            let mut knots = Vec::new();
            for &side in current().filter(|side| !stale && !is_closed(side)) {
                for (at, call) in side.calls().enumerate().filter(|(_, call)| !has_ended(rank, call)) {
                    let began = call.started.map(|at| rank.at(at));
                    let Some(began) = began.filter(|&at| at <= cut && call.state != CallState::Queued) else {
                        continue;
                    };
                    let collective = at < side.comm.collectives.len();
                    let mut knot = scene.knots.len();
                    if collective {
                        let Shape { kind, dtype, count, op, root, .. } = &*call.shape;
                        let same_call = (side.group, call.seq, kind, dtype, count, op, root);
                        knot = *collectives.entry(same_call).or_insert(knot);
                    }
                    if knot == scene.knots.len() {
                        let peer = call.shape.root.and_then(|peer| job.groups[side.group].member(peer));
                        let absent = peer.filter(|_| !collective).into_iter().collect();
                        let (group, waiters) = (side.group, Vec::new());
                        scene.knots.push(Knot {
                            group,
                            call,
                            collective,
                            waiters,
                            absent,
                            began,
                            seconds: 0.0,
                        });
                    }
                    let shared = &mut scene.knots[knot];
                    shared.waiters.push(side.rank);
                    (shared.began, shared.seconds) =
                        (shared.began.min(began), shared.seconds.max(until - began));
                    knots.push(knot);
                }
            }
            let last =
                rank.calls().filter(|(_, call)| has_ended(rank, call)).max_by_key(|(_, call)| call.ended);
            let transfers =
                rank.sides.iter().flat_map(|side| &side.comm.transfers).map(|transfer| transfer.since);
            let events = (rank.calls().filter_map(|(_, call)| call.ended.or(call.started)))
                .chain(transfers)
                .chain(rank.sides.iter().map(|side| side.comm.created))
                .chain(rank.dump.iter().flat_map(|dump| &dump.startups).map(|startup| startup.began));
            let progress = events.map(|at| rank.at(at)).filter(|&at| at <= until.min(cut)).reduce(f64::max);
            let joining =
                rank.dump.is_some_and(|dump| dump.startups.iter().any(|startup| startup.failure.is_none()));
            let doing = match () {
                () if !knots.is_empty() => Doing::Calling,
                () if stale || !rank.whole => Doing::Unknown,
                () if joining || rank.sides.is_empty() => Doing::Joining,
                () if rank.sides.iter().all(is_closed) => Doing::Closed,
                () => Doing::Outside,
            };
            scene.places.push(Place {
                doing,
                until,
                quiet: progress.map_or(0.0, |at| until - at),
                last,
                knots,
            });
        }
        // Ranks that all made different calls have a knot each, and miss the same ranks.
        let mut absent = BTreeMap::new();
        for knot in
            scene.knots.iter_mut().filter(|knot| knot.collective && met[knot.group] < Some(knot.call.seq))
        {
            let group = &job.groups[knot.group];
            let entered = |&number: &usize| {
                let side =
                    group.sides.binary_search_by_key(&number, |side| side.rank).map(|at| group.sides[at]);
                side.is_ok_and(|side| has_entered(&job.ranks[number], side, knot.call.seq, cut))
            };
            let find =
                || crate::job::sorted(group.members.iter().flatten().copied().filter(|rank| !entered(rank)));
            knot.absent = absent.entry((knot.group, knot.call.seq)).or_insert_with(find).clone();
        }
        scene
    }

    /// What `rank` is doing, in words that others who do the same share.
    pub fn describe(&self, job: &Job, rank: usize) -> String {
        let (place, rank) = (&self.places[rank], &job.ranks[rank]);
        let after = place.last.map_or_else(String::new, |(side, call)| {
            let group = &job.groups[side.group];
            format!(", after {} on {}", words::call(group, call.seq, &call.shape, false), group.label)
        });
        match place.doing {
            Doing::Calling => {
                let calls: Vec<_> = place.knots.iter().map(|&knot| self.knots[knot].describe(job)).collect();
                format!("in {}", words::few(&calls, ", and "))
            }
            Doing::Joining => "in start-up".to_owned(),
            Doing::Outside if after.is_empty() => "has made no call yet".to_owned(),
            Doing::Outside => format!("outside any call{after}"),
            Doing::Closed => format!("closed{after}"),
            Doing::Unknown => match (rank.dump, rank.unanswered) {
                (None, Some((_, why))) => format!("no answer: {why}"),
                (None, None) => "no dump".to_owned(),
                (Some(_), _) if rank.whole => "unknown: the dump is out of date".to_owned(),
                (Some(_), _) => "unknown: the dump is cut short".to_owned(),
            },
        }
    }
}
