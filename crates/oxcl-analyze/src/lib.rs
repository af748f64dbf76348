//! Finds out from the dumps of a job what ails it, and which rank to look at.
//!
//! An [`Input`] gathers dumps from files and from running ranks. [`analyze`] picks one job out of them, lines up
//! its clocks and reaches a [`Verdict`], which its [`Report`] shows in several forms. All of it takes time in
//! proportion to the dumps. Every rank that a report names has its number in the whole job.
//!
//! This crate is internal to oxcl and may change in any release. Use the `oxcl` crate.

mod attempts;
mod clocks;
mod files;
mod job;
mod live;
mod meetings;
mod scene;
mod show;
mod verdict;
mod words;

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use oxcl_core::Result;
use oxcl_serve::Unanswered;
use oxcl_trace::dump::Dump;

pub use self::verdict::{Kind, Verdict, Wait};

/// A report takes memory for every rank of its job, whether or not that left a dump.
const MOST_RANKS: usize = 1 << 18;

/// One process's dump.
struct Found {
    dump: Dump,
    /// False if its end is lost, and with it some calls or communicators.
    whole: bool,
}

/// What is known about one or more jobs.
#[derive(Default)]
pub struct Input {
    found: Vec<Found>,
    /// Ranks that were asked, and answered.
    answered: Vec<usize>,
    /// Ranks that were asked in vain.
    unanswered: BTreeMap<usize, (SocketAddr, Unanswered)>,
    /// Whether to ask at hosts that only a rank's answer names.
    follows: bool,
    /// The ranks on such hosts that were not asked.
    elsewhere: BTreeMap<usize, IpAddr>,
    /// The dumps that could not be used, and why.
    unusable: Vec<String>,
}

impl Input {
    /// Adds a dump.
    pub fn add(&mut self, dump: Dump) {
        self.keep(format!("process {} on {}", dump.pid, dump.host), Found { dump, whole: true });
    }

    /// Sets aside a dump whose numbers no job can have, so that it does not spoil the verdict on the others.
    fn keep(&mut self, source: impl std::fmt::Display, found: Found) {
        let Dump { rank, world_size, communicators, .. } = &found.dump;
        let size = communicators.iter().map(|comm| comm.job_size).fold(*world_size, usize::max);
        if size > MOST_RANKS {
            self.unusable.push(format!("{source}: a job of {size} ranks is past the limit of {MOST_RANKS}"));
        } else if *rank >= size.max(1) {
            self.unusable.push(format!("{source}: a job of {size} ranks has no rank {rank}"));
        } else {
            self.found.push(found);
        }
    }
}

/// How to judge.
#[derive(Debug, Clone)]
pub struct Options {
    /// How long ranks must have made no progress to count as stuck, in a job that has not failed.
    pub stuck_after: Duration,
    /// The start of a job's id. Without it, the job that began last.
    pub job: Option<String>,
}

impl Default for Options {
    fn default() -> Self {
        Self { stuck_after: Duration::from_secs(10), job: None }
    }
}

/// A verdict, and what it rests on.
pub struct Report<'a> {
    /// The verdict.
    pub verdict: Verdict,
    job: job::Job<'a>,
    scene: scene::Scene<'a>,
}

/// Judges one job. It fails only if there is none.
pub fn analyze<'a>(input: &'a Input, options: &Options) -> Result<Report<'a>> {
    let (attempt, notes) = attempts::choose(input, options.job.as_deref())?;
    let mut job = job::Job::new(&attempt, input, notes)?;
    clocks::align(&mut job);
    let (verdict, scene) = verdict::reach(&job, options.stuck_after.as_secs_f64());
    Ok(Report { verdict, job, scene })
}
