//! Reaches one verdict. A failure outranks a hang, and a hang outranks slowness.

mod failures;
mod links;
mod mismatch;
mod startup;
mod stragglers;
mod waits;

use serde::Serialize;

use self::failures::Failed;
use crate::job::{Job, sorted};
use crate::scene::{Doing, Knot, Moment, Scene};
use crate::words::{self, count, duration, located, verb};

/// The most waits that a verdict lists.
const MOST_WAITS: usize = 16;

/// What ails a job.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Kind {
    /// Nothing.
    Healthy,
    /// A process ended without closing its communicators.
    Dead,
    /// A rank gives no sign of life.
    Frozen,
    /// A rank closed a communicator while the others needed it.
    Left,
    /// A rank aborted, or met an error of its own.
    Failed,
    /// A rank did not come to the start-up, or did not make a communicator.
    NeverJoined,
    /// A rank is alive, and does not make the call that others wait in.
    Stuck,
    /// Ranks made different calls.
    Mismatch,
    /// Ranks wait for each other in a circle.
    Deadlock,
    /// All ranks are in one call, and it does not end.
    Stalled,
    /// A rank comes late to the calls, time and again.
    Straggler,
    /// Data crawls between some ranks.
    SlowLink,
    /// The dumps do not say.
    Unknown,
}

/// Ranks that wait in one call.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Wait {
    /// The ranks.
    pub ranks: Vec<usize>,
    /// The call, and its communicator.
    pub call: String,
    /// The longest that any has waited.
    pub seconds: f64,
    /// The ranks that they wait for.
    pub awaited: Vec<usize>,
}

/// What ails a job, who is at fault, and why we think so.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Verdict {
    /// What ails it.
    #[serde(rename = "verdict")]
    pub kind: Kind,
    /// The verdict in one sentence.
    pub summary: String,
    /// The ranks to look at.
    pub ranks: Vec<usize>,
    /// Their hosts, where known.
    pub hosts: Vec<String>,
    /// What the dumps show.
    pub evidence: Vec<String>,
    /// What to do next.
    pub advice: Option<String>,
    /// In a deadlock, waits of which each is for the ranks of the next, and the last for those of the first.
    pub cycle: Vec<Wait>,
    /// The longest waits.
    pub waits: Vec<Wait>,
    /// What a straggler or a slow link cost each rank that waited, over the calls on record.
    pub cost_seconds: Option<f64>,
    /// What is missing from the dumps, or was left out.
    pub notes: Vec<String>,
    /// The communicators concerned.
    #[serde(skip)]
    pub(crate) groups: Vec<usize>,
    /// The collective concerned, if ranks may have gone past it.
    #[serde(skip)]
    pub(crate) seq: Option<u64>,
}

impl Wait {
    fn of(job: &Job, knot: &Knot) -> Self {
        let (ranks, awaited) = (sorted(knot.waiters.iter().copied()), knot.absent.clone());
        Self { ranks, call: knot.describe(job), seconds: knot.seconds, awaited }
    }

    fn sentence(&self) -> String {
        let whom = if self.awaited.is_empty() {
            String::new()
        } else {
            format!(" for {}", words::ranks(&self.awaited))
        };
        format!("{} waited {}{whom} in {}", words::ranks(&self.ranks), duration(self.seconds), self.call)
    }
}

impl Verdict {
    fn new(job: &Job, kind: Kind, ranks: Vec<usize>, summary: String) -> Self {
        Self {
            kind,
            summary,
            hosts: job.hosts(&ranks),
            ranks,
            evidence: Vec::new(),
            advice: None,
            cycle: Vec::new(),
            waits: Vec::new(),
            cost_seconds: None,
            notes: Vec::new(),
            groups: Vec::new(),
            seq: None,
        }
    }

    /// A verdict of one of the kinds that say no more than what some ranks did.
    fn against(job: &Job, kind: Kind, ranks: Vec<usize>) -> Self {
        let process = ranks.first().and_then(|&rank| job.ranks[rank].dump);
        let stack = process.map_or("Take its stack, with py-spy or gdb.".to_owned(), |dump| {
            format!("Take its stack, on {}: py-spy dump --pid {1}, or gdb -p {1}", dump.host, dump.pid)
        });
        let (one, many, advice) = match kind {
            Kind::Dead => (
                "is dead",
                "are dead",
                "Read the end of its log, and look for the out-of-memory killer in its host's dmesg.",
            ),
            Kind::Frozen => (
                "is frozen or cut off",
                "are frozen or cut off",
                "Check that its host is up and reachable, and that the process is not stopped or swapping.",
            ),
            Kind::Left => (
                "left while others needed it",
                "left while others needed them",
                "Look for an error in its log, or a loop that ends sooner there, as with uneven data.",
            ),
            Kind::NeverJoined => (
                "never joined",
                "never joined",
                "Check that it was started, that it gets as far as making the communicator, and that it can reach the store.",
            ),
            Kind::Stuck => ("is stuck outside communication", "are stuck outside communication", &*stack),
            Kind::Straggler => (
                "is a straggler",
                "are stragglers",
                "Compare its work between calls with the others': its data, its host's load, its GPU's clock.",
            ),
            Kind::Unknown => (
                "is awaited, and left no recent dump",
                "are awaited, and left no recent dumps",
                "Check whether it is running. If so, --refresh or OXCL_SERVE will show where it is.",
            ),
            _ => ("failed", "failed", "Read its log."),
        };
        let summary = format!("{} {}", located(job, &ranks), verb(&ranks, one, many));
        Self { advice: Some(advice.to_owned()), ..Self::new(job, kind, ranks, summary) }
    }
}

/// `patience` is how many seconds without progress make a hang.
pub fn reach<'a>(job: &Job<'a>, patience: f64) -> (Verdict, Scene<'a>) {
    let (survived, fatal): (Vec<_>, Vec<_>) =
        failures::all(job).into_iter().partition(|failed| failed.survived);
    let mut over = vec![false; job.groups.len()];
    survived.iter().for_each(|failed| over[failed.side.group] = true);
    let first = failures::first(job, &fatal);
    let (mut verdict, scene) = match (startup::failed(job, first.map(|failed| failed.time)), first) {
        (Some(verdict), _) => (verdict, Scene::new(job, Moment::Last, &over)),
        (None, Some(failed)) => explain(job, failed, &over, patience),
        (None, None) => {
            let scene = Scene::new(job, Moment::Last, &over);
            let trouble = mismatch::on_record(job, &over)
                .or_else(|| startup::waiting(job, patience))
                .or_else(|| waits::judge(job, &scene, patience, None))
                .or_else(|| failures::unnoticed_death(job, &over));
            match (trouble, failures::first(job, &survived)) {
                (Some(verdict), _) => (verdict, scene),
                (None, Some(failed)) => explain(job, failed, &vec![false; over.len()], patience),
                (None, None) => {
                    let slowness = links::judge(job).or_else(|| stragglers::judge(job));
                    (slowness.unwrap_or_else(|| acquit(job, &scene, patience)), scene)
                }
            }
        }
    };
    let mut knots: Vec<_> = scene.knots.iter().collect();
    knots.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
    verdict.waits = knots.into_iter().take(MOST_WAITS).map(|knot| Wait::of(job, knot)).collect();
    let went_on =
        survived.iter().take(3).map(|failed| format!("The job went on after {}", failed.sentence(job)));
    verdict.notes = went_on.chain(job.notes.iter().cloned()).collect();
    verdict.summary = words::capital(&verdict.summary);
    verdict.evidence.iter_mut().for_each(|line| *line = words::capital(line));
    (verdict, scene)
}

/// A timeout, or the death of a job that had long been hung, is only the end of the story.
fn explain<'a>(job: &Job<'a>, failed: &Failed<'a>, over: &[bool], patience: f64) -> (Verdict, Scene<'a>) {
    let last = Scene::new(job, Moment::Last, over);
    let waited = last.knots.iter().map(|knot| failed.time - knot.began).fold(0.0, f64::max);
    let timed_out = failed.failure.cause == "late";
    if timed_out || waited >= patience && !matches!(&*failed.failure.cause, "mismatch" | "silent") {
        let own = last
            .knots
            .iter()
            .filter(|knot| knot.group == failed.side.group)
            .map(|knot| failed.time - knot.began);
        let margin = (own.reduce(f64::max).unwrap_or(waited) / 10.0).clamp(0.0, 1.0);
        let scene = Scene::new(job, Moment::Before { failure: failed.time, margin }, over);
        let verdict = waits::judge(job, &scene, patience, timed_out.then_some(failed));
        let says_more = |verdict: &Verdict| {
            verdict.kind != Kind::Unknown
                && (timed_out || verdict.kind != Kind::Stalled && verdict.ranks != failed.ranks)
        };
        if let Some(mut verdict) = verdict.filter(says_more) {
            verdict.evidence.push(format!("in the end, {}", failed.sentence(job)));
            return (verdict, scene);
        }
    }
    (failed.verdict(job, &last), last)
}

fn acquit(job: &Job, scene: &Scene, patience: f64) -> Verdict {
    let seen = scene.places.iter().filter(|place| place.doing != Doing::Unknown).count();
    let calls = job.groups.iter().filter_map(|group| group.sides.iter().map(|side| side.comm.begun).max());
    let calls = calls.fold(0u64, u64::saturating_add);
    let (kind, summary) = match seen {
        0 => (Kind::Unknown, "the dumps show too little for a verdict".to_owned()),
        _ if job.groups.is_empty() => (Kind::Healthy, "the job is starting".to_owned()),
        _ if seen < job.ranks.len() => {
            (Kind::Healthy, format!("the job is healthy, as far as {} can tell", count(seen, "rank")))
        }
        _ => (Kind::Healthy, "the job is healthy".to_owned()),
    };
    let mut verdict = Verdict::new(job, kind, Vec::new(), summary);
    if calls > 0 {
        let (calls, groups) = (count(calls as usize, "collective"), count(job.groups.len(), "communicator"));
        verdict.evidence.push(format!(
            "{calls} on {groups}, with no failure, mismatch, straggler or slow link on record"
        ));
    }
    let known = || scene.places.iter().filter(|place| place.doing != Doing::Unknown);
    let idle = known().map(|place| place.quiet).fold(f64::MAX, f64::min);
    if seen > 0 && idle >= patience && known().all(|place| place.doing == Doing::Outside) {
        verdict
            .evidence
            .push(format!("no rank waits for another, but none has made a call for {}", duration(idle)));
    }
    let longest = scene.knots.iter().max_by(|a, b| a.seconds.total_cmp(&b.seconds));
    if let Some(knot) = longest.filter(|knot| knot.seconds >= patience.min(1.0)) {
        let (wait, patience) = (Wait::of(job, knot).sentence(), duration(patience));
        verdict
            .evidence
            .push(format!("{wait}; that is a hang once all concerned have made no progress for {patience}"));
    }
    verdict
}
