//! Jobs, and groups with a start-up of their own, that did not come together.

use oxcl_trace::dump::{Dump, Startup};

use super::{Kind, Verdict};
use crate::job::{Job, sorted};
use crate::words::{self, duration, verb};

/// The start-ups after which their process made no communicator.
fn last_startups<'a>(job: &Job<'a>) -> impl Iterator<Item = (usize, &'a Dump, &'a Startup)> {
    job.ranks.iter().enumerate().filter_map(|(number, rank)| {
        let dump = rank.dump?;
        let newest = dump.communicators.iter().map(|comm| comm.created).max();
        let stands =
            |startup: &&Startup| startup.failure.as_ref().is_none_or(|failure| Some(failure.time) > newest);
        Some((number, dump, dump.startups.iter().rfind(stands)?))
    })
}

/// A group of only some ranks has numbers of its own, and nothing says which ranks of the job those are.
fn in_a_group(job: &Job, kind: Kind, waiters: &[usize], size: usize) -> Verdict {
    let summary = format!("{} could not form a group of {size} ranks", words::located(job, waiters));
    let advice =
        "Every member must make the group, and all in the same order. Look at the members not listed here.";
    Verdict { advice: Some(advice.to_owned()), ..Verdict::new(job, kind, Vec::new(), summary) }
}

/// A start-up that failed, unless a communicator had failed `before`.
pub fn failed(job: &Job, before: Option<f64>) -> Option<Verdict> {
    let failures =
        last_startups(job).filter_map(|(rank, _, startup)| Some((rank, startup, startup.failure.as_ref()?)));
    let failures: Vec<_> = failures
        .filter(|(rank, _, failure)| before.is_none_or(|time| job.ranks[*rank].at(failure.time) <= time))
        .collect();
    // Ranks that came late, or gave up first, are blamed by others too. One that left no dump never came at all.
    let unseen = |ranks: &[usize]| {
        sorted(
            ranks.iter().copied().filter(|&rank| job.ranks.get(rank).is_some_and(|rank| rank.dump.is_none())),
        )
    };
    let &(_, startup, failure) = failures.iter().min_by_key(|(.., failure)| {
        (unseen(&failure.ranks).is_empty(), failure.ranks.is_empty(), failure.time)
    })?;
    let witnesses =
        sorted(failures.iter().filter(|other| other.2.ranks == failure.ranks).map(|other| other.0));
    let kind = if failure.message.contains("missing") { Kind::NeverJoined } else { Kind::Failed };
    let ranks = sorted(failure.ranks.iter().copied().filter(|&rank| rank < job.ranks.len()));
    let ranks = Some(unseen(&ranks))
        .filter(|unseen| kind == Kind::NeverJoined && !unseen.is_empty())
        .unwrap_or(ranks);
    let mut verdict = match kind {
        _ if startup.world_size < job.ranks.len() => in_a_group(job, kind, &witnesses, startup.world_size),
        Kind::NeverJoined if !ranks.is_empty() => Verdict::against(job, kind, ranks),
        _ if ranks.is_empty() => Verdict::new(job, Kind::Failed, ranks, "the start-up failed".to_owned()),
        _ => Verdict::new(
            job,
            kind,
            ranks.clone(),
            format!("{} made the start-up fail", words::located(job, &ranks)),
        ),
    };
    let waited = duration(failure.time.saturating_sub(startup.began) as f64 / 1e9);
    verdict.evidence.push(format!(
        "{} gave up after {waited}: {}",
        words::ranks(&witnesses),
        failure.message
    ));
    Some(verdict)
}

/// A start-up that has been waiting for `patience` seconds, with no rank coming meanwhile.
pub fn waiting(job: &Job, patience: f64) -> Option<Verdict> {
    // A rank's dump may be from before a start-up that others have seen succeed.
    let made = |side: crate::job::Side| {
        (side.comm.job_size == job.ranks.len() && side.comm.id == side.comm.job)
            .then(|| job.ranks[side.rank].at(side.comm.created))
    };
    let made = job.sides().filter_map(made).fold(f64::MIN, f64::max);
    let waiting = last_startups(job)
        .filter(|(rank, dump, startup)| startup.failure.is_none() && job.ranks[*rank].at(dump.time) > made);
    let waiting: Vec<_> = waiting
        .map(|(rank, dump, startup)| {
            (rank, startup.world_size, dump.time.saturating_sub(startup.began) as f64 / 1e9)
        })
        .collect();
    let size = waiting.iter().map(|waiter| waiter.1).min()?;
    let waiting = || waiting.iter().filter(|waiter| waiter.1 == size);
    let (waiters, waited) =
        (sorted(waiting().map(|waiter| waiter.0)), waiting().map(|waiter| waiter.2).fold(f64::MAX, f64::min));
    let absent: Vec<_> = (0..job.ranks.len()).filter(|rank| waiters.binary_search(rank).is_err()).collect();
    let mut verdict = match absent.is_empty() {
        _ if waited < patience => return None,
        _ if size < job.ranks.len() => in_a_group(job, Kind::NeverJoined, &waiters, size),
        false => Verdict::against(job, Kind::NeverJoined, absent.clone()),
        true => Verdict {
            advice: Some(
                "Check that all have the same MASTER_ADDR and MASTER_PORT, and can reach them.".to_owned(),
            ),
            ..Verdict::new(
                job,
                Kind::Stalled,
                Vec::new(),
                "all ranks are in start-up, and do not find each other".to_owned(),
            )
        },
    };
    let (who, have) = (words::ranks(&waiters), verb(&waiters, "has", "have"));
    verdict.evidence.push(format!("{who} {have} waited in start-up for at least {}", duration(waited)));
    if job.groups.is_empty() && absent.iter().any(|&rank| job.ranks[rank].unanswered.is_some()) {
        verdict.evidence.push(
            "until all have joined, only the hosts that you name are asked: give one address for each"
                .to_owned(),
        );
    }
    Some(verdict)
}
