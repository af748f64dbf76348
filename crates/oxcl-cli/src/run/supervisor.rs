//! Watches the ranks until all have ended, and decides when to end them.

use std::io;
use std::process::{Child, Command, ExitStatus};
use std::time::{Duration, Instant};

use oxcl_core::{Error, Ranks};

use crate::os::{self, Group};
use crate::{Failure, Result, log};

/// How long ranks have to act on a signal that asks the job to end, such as by saving a checkpoint.
const AFTER_SIGNAL: Duration = Duration::from_secs(30);
/// How long the survivors of a failure have between SIGTERM and SIGKILL.
const AFTER_TERMINATE: Duration = Duration::from_secs(2);

/// What will be done to ranks that are still running at a deadline.
#[derive(Clone, Copy)]
enum Next {
    Terminate,
    Kill,
}

/// Dropping this kills whatever is left of the job.
pub struct Supervisor {
    group: Group,
    /// `None` lets ranks outlive a failure for as long as they like.
    grace: Option<Duration>,
    running: Vec<(usize, Child)>,
    next: Option<(Instant, Next)>,
    first_failure: Option<Failure>,
    signal: Option<os::Signal>,
    /// Once we end ranks ourselves, how they end is no news.
    ending: bool,
}

impl Supervisor {
    pub fn new(group: Group, grace: Option<Duration>) -> Self {
        Self {
            group,
            grace,
            running: Vec::new(),
            next: None,
            first_failure: None,
            signal: None,
            ending: false,
        }
    }

    /// Starts the next rank.
    pub fn start(&mut self, command: Command) -> io::Result<()> {
        self.running.push((self.running.len(), self.group.spawn(command)?));
        Ok(())
    }

    pub fn wait(mut self) -> Result {
        loop {
            self.collect_ended().map_err(|error| Error::system("wait for a rank", &error))?;
            if self.running.is_empty() {
                return self.first_failure.take().map_or(Ok(()), Err);
            }
            if let Some((_, next)) = self.next.take_if(|(deadline, _)| *deadline <= Instant::now()) {
                self.end_ranks(next);
            }
            let timeout = self.next.map(|(deadline, _)| deadline.saturating_duration_since(Instant::now()));
            if let Some(signal) = self.group.wait(timeout) {
                self.pass_on(signal);
            }
        }
    }

    fn collect_ended(&mut self) -> io::Result<()> {
        let mut failed = Vec::new();
        for index in (0..self.running.len()).rev() {
            if let Some(status) = self.running[index].1.try_wait()? {
                let (rank, _) = self.running.remove(index);
                failed.extend((!status.success()).then_some((rank, status)));
            }
        }
        // Of ranks found ended together, one that was killed is the likelier cause of the others' errors.
        failed.sort_by_key(|&(rank, status)| (status.code().is_some(), rank));
        failed.into_iter().for_each(|(rank, status)| self.note_failure(rank, status));
        Ok(())
    }

    fn note_failure(&mut self, rank: usize, status: ExitStatus) {
        let (code, how) = os::describe(status);
        if let Some(signal) = self.signal {
            let message = format!("the job was ended by {signal}");
            self.first_failure.get_or_insert(Failure::Exit { code: signal.exit_code(), message });
            return;
        }
        let is_first = self.first_failure.is_none();
        if !(self.ending || is_first && self.running.is_empty()) {
            log::say(format_args!("rank {rank} {how}"));
        }
        if is_first {
            let message = format!("rank {rank} failed first: it {how}");
            self.first_failure = Some(Failure::Exit { code, message });
            self.next = self.grace.map(|grace| (Instant::now() + grace, Next::Terminate));
        }
    }

    fn pass_on(&mut self, signal: os::Signal) {
        self.group.send(signal, self.running.iter().map(|(_, child)| child));
        if signal.ends_job() {
            let patience = if self.signal.is_none() && !self.ending { AFTER_SIGNAL } else { Duration::ZERO };
            self.next = Some((Instant::now() + patience, Next::Kill));
            self.signal.get_or_insert(signal);
        }
    }

    fn end_ranks(&mut self, how: Next) {
        self.ending = true;
        let ranks: Vec<_> = self.running.iter().map(|(rank, _)| *rank).collect();
        match how {
            Next::Terminate => {
                log::say(format_args!("ending {}", Ranks(&ranks)));
                self.group.terminate(self.running.iter_mut().map(|(_, child)| child));
                self.next = Some((Instant::now() + AFTER_TERMINATE, Next::Kill));
            }
            Next::Kill => {
                log::say(format_args!("killing {}", Ranks(&ranks)));
                self.group.kill(self.running.iter_mut().map(|(_, child)| child));
            }
        }
    }
}

impl Drop for Supervisor {
    fn drop(&mut self) {
        self.group.kill(self.running.iter_mut().map(|(_, child)| child));
        for (_, child) in &mut self.running {
            let _ = child.wait();
        }
    }
}
