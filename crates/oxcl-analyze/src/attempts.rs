//! Sorts dumps into jobs, since a folder may hold those of several, or of several attempts at one.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};

use oxcl_core::{Error, Result, mix};
use oxcl_trace::dump::{Dump, Id};

use crate::words::{count, duration, few, printable};
use crate::{Found, Input};

/// How far apart the clocks of two hosts are taken to be, at most, where no call lines them up.
const CLOCK_SLACK_NS: u64 = 300_000_000_000;

/// The dumps of one run of a job.
pub struct Attempt<'a> {
    pub id: Id,
    /// By the rank of their process.
    pub dumps: BTreeMap<usize, &'a Found>,
    first: &'a Dump,
    /// When its last process began.
    began: u64,
    /// When its first one did, on each host.
    hosts: HashMap<&'a str, u64>,
}

impl<'a> Attempt<'a> {
    fn new(found: &'a Found) -> Self {
        let dump = &found.dump;
        let id = dump.communicators.first().map_or(Id(mix(dump.started, dump.pid.into())), |comm| comm.job);
        Self { id, dumps: BTreeMap::new(), first: dump, began: 0, hosts: HashMap::new() }
    }

    fn add(&mut self, found: &'a Found) {
        let dump = &found.dump;
        self.dumps.entry(dump.rank).or_insert(found);
        // A forked rank has its parent's `started`.
        let joined = dump
            .communicators
            .first()
            .map(|comm| comm.created)
            .or(dump.startups.first().map(|startup| startup.began));
        self.began = self.began.max(joined.unwrap_or(dump.started));
        self.hosts.entry(&dump.host).and_modify(|at| *at = dump.started.min(*at)).or_insert(dump.started);
    }

    /// Whether a process that shows no communicator can be one of this run's.
    fn could_hold(&self, dump: &Dump) -> bool {
        let began = self.hosts.get(&*dump.host).copied().unwrap_or(self.began.saturating_sub(CLOCK_SLACK_NS));
        let gave_up = dump.startups.iter().any(|startup| startup.failure.is_some());
        (&self.first.launch, self.first.world_size) == (&dump.launch, dump.world_size)
            && !self.dumps.contains_key(&dump.rank)
            && !(gave_up && (dump.time < began || !self.first.communicators.is_empty()))
            && dump.started <= self.first.time.max(self.began).saturating_add(CLOCK_SLACK_NS)
    }
}

/// The newest dump of each process, newest processes first.
fn processes(input: &Input) -> Vec<&Found> {
    let mut found: Vec<_> = input.found.iter().collect();
    found.sort_by_key(|Found { dump, whole }| (dump.rank, &dump.host, dump.pid, !whole, Reverse(dump.time)));
    // Containers give each attempt the same process ids.
    found.dedup_by(|Found { dump: a, .. }, Found { dump: b, .. }| {
        (a.rank, &a.host, a.pid) == (b.rank, &b.host, b.pid) && a.started.abs_diff(b.started) < 100_000_000
    });
    found.sort_by_key(|found| Reverse(found.dump.started));
    found
}

fn attempts(input: &Input) -> Vec<Attempt<'_>> {
    let jobs = |found: &Found| -> Vec<Id> {
        found.dump.communicators.iter().map(|comm| comm.job).filter(|&job| job != Id(0)).collect()
    };
    let (joined, alone): (Vec<_>, Vec<_>) =
        processes(input).into_iter().partition(|found| !jobs(found).is_empty());
    let mut holders: HashMap<Id, Vec<usize>> = HashMap::new();
    for (at, found) in joined.iter().enumerate() {
        jobs(found).into_iter().for_each(|job| holders.entry(job).or_default().push(at));
    }
    // Processes that share a communicator, at any remove, are one run.
    let (mut attempts, mut taken) = (Vec::new(), vec![false; joined.len()]);
    for seed in 0..joined.len() {
        let (mut attempt, mut next) = (Attempt::new(joined[seed]), vec![seed]);
        while let Some(at) = next.pop() {
            if !std::mem::replace(&mut taken[at], true) {
                attempt.add(joined[at]);
                next.extend(jobs(joined[at]).iter().filter_map(|job| holders.remove(job)).flatten());
            }
        }
        attempts.extend((!attempt.dumps.is_empty()).then_some(attempt));
    }
    for found in alone {
        let homes = attempts.iter_mut().filter(|attempt| attempt.could_hold(&found.dump));
        match homes.min_by_key(|attempt| attempt.began.abs_diff(found.dump.started)) {
            Some(attempt) => attempt.add(found),
            None => {
                let mut attempt = Attempt::new(found);
                attempt.add(found);
                attempts.push(attempt);
            }
        }
    }
    attempts.sort_by_key(|attempt| Reverse(attempt.began));
    attempts
}

/// The job whose id starts with `wanted`, or else the newest, and notes on what was left out.
pub fn choose<'a>(input: &'a Input, wanted: Option<&str>) -> Result<(Attempt<'a>, Vec<String>)> {
    let mut attempts = attempts(input);
    let unusable = (!input.unusable.is_empty()).then(|| {
        format!("Could not use {}: {}", count(input.unusable.len(), "file"), few(&input.unusable, "; "))
    });
    let Some(newest) = attempts.first().map(|attempt| attempt.began) else {
        let hint = "Ranks write them to OXCL_TRACE_DIR, as oxcl-*.json. If the job is running, add --refresh"
            .to_owned();
        let why = printable(&unusable.unwrap_or(hint));
        return Err(Error::System { message: format!("no dumps were found. {why}") });
    };
    let list = |attempts: &[Attempt]| {
        let describe = |attempt: &Attempt| {
            let age = match newest - attempt.began {
                0 => "the newest".to_owned(),
                age => format!("{} older", duration(age as f64 / 1e9)),
            };
            format!("{} ({}, {age})", attempt.id, count(attempt.first.world_size, "rank"))
        };
        few(&attempts.iter().map(describe).collect::<Vec<_>>(), ", ")
    };
    let fits = |attempt: &Attempt| attempt.id.to_string().starts_with(wanted.unwrap_or_default());
    let Some(at) = attempts.iter().position(fits) else {
        return Err(Error::invalid(format!("no job has that id; the jobs are {}", list(&attempts))));
    };
    let chosen = attempts.remove(at);
    let others = (!attempts.is_empty()).then(|| {
        format!(
            "Left out {}, which --job ID selects: {}",
            count(attempts.len(), "other job"),
            list(&attempts)
        )
    });
    Ok((chosen, others.into_iter().chain(unusable).collect()))
}
