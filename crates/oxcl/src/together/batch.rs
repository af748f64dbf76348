//! Work for any number of ranks, which starts at once.
//!
//! The ranks of one communicator run side by side. Communicators with work on a GPU take turns, in the order
//! in which they first appear, so that the work of a stream is in the same order on every rank. Host work
//! holds up no stream, and all of it runs side by side.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;

use oxcl_engine::wait::INTERRUPT_INTERVAL;

use super::{Member, Place, Progress, RawCall};
use crate::{Error, Memory, Result};

/// How long the caller stays with non-blocking work. Most is queued by then, which saves it the polling.
const GRACE: Duration = Duration::from_millis(1);

enum Step {
    /// Calls that progress together.
    Calls(Vec<RawCall>),
    Task(Box<dyn FnOnce() -> Result<()> + Send>, Place),
}

/// What one rank has to do.
struct Share {
    member: Arc<Member>,
    steps: Vec<Step>,
    /// Its communicator's id, if it has work on a GPU.
    turn: Option<u64>,
    is_tied_to_thread: bool,
    in_background: bool,
    failure: Option<Error>,
}

impl Share {
    fn run(mut self) -> Result<()> {
        let outcome = std::mem::take(&mut self.steps).into_iter().try_for_each(|step| match step {
            Step::Task(task, place) => place.catch_up().and_then(|()| task()),
            Step::Calls(calls) => {
                let comm = self.member.current()?;
                let collectives = calls.iter().filter(|call| !call.is_transfer()).count();
                let mut group = comm.group();
                for call in calls {
                    call.place.catch_up()?;
                    group.add(call.into_call().grouped(collectives.max(1)));
                }
                group.queue()
            }
        });
        self.failure = outcome.clone().err();
        if self.in_background { outcome } else { self.member.tell(outcome) }
    }

    /// Has its member's helper run it.
    fn delegate(self) -> Result<Delegated> {
        Delegated::new(self.member.clone(), || self.run())
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        if self.in_background {
            self.member.leave_background(self.failure.take());
        }
    }
}

fn lost() -> Error {
    Error::System { message: "a helper thread could not start, or ended before its work did".to_owned() }
}

struct Delegated {
    member: Arc<Member>,
    is_joining: bool,
    outcome: Receiver<Result<()>>,
}

impl Delegated {
    fn new(member: Arc<Member>, work: impl FnOnce() -> Result<()> + Send + 'static) -> Result<Self> {
        let ((sender, outcome), is_joining) = (mpsc::channel(), member.is_joining());
        member.helper.give(move || _ = sender.send(work()))?;
        Ok(Self { member, is_joining, outcome })
    }

    fn outcome(&self, timeout: Duration) -> Option<Result<()>> {
        match self.outcome.recv_timeout(timeout) {
            Ok(outcome) => Some(outcome),
            Err(RecvTimeoutError::Disconnected) => Some(Err(lost())),
            // An abort ends every wait but that for the other ranks to join.
            Err(_) => (self.is_joining && self.member.has_ended()).then(|| Err(Member::aborted())),
        }
    }

    fn wait(self) -> Result<()> {
        loop {
            if let Some(outcome) = self.outcome(INTERRUPT_INTERVAL) {
                return outcome;
            }
        }
    }
}

/// Runs `shares` on their helpers and `meanwhile` on this thread. Every share is waited for, come what may.
fn beside(shares: Vec<Share>, meanwhile: impl FnOnce() -> Result<()>) -> Result<()> {
    let delegated: Vec<_> = shares.into_iter().map(Share::delegate).collect();
    let outcomes = delegated.into_iter().map(|delegated| delegated.and_then(Delegated::wait));
    outcomes.fold(meanwhile(), Result::and)
}

/// Runs the shares of one turn side by side, the first on this thread.
fn take_turn(mut shares: Vec<Share>) -> Result<()> {
    let first = shares.remove(0);
    beside(shares, || first.run())
}

/// Calls and other work, collected and not yet begun.
#[derive(Default)]
pub struct Batch {
    shares: Vec<Share>,
}

impl Batch {
    fn share(&mut self, member: &Arc<Member>, place: Place) -> Result<&mut Share> {
        if self.shares.first().is_some_and(|first| first.member.is_blocking() != member.is_blocking()) {
            return Err(Error::invalid("a group cannot hold both blocking and non-blocking communicators"));
        }
        let turn = (place.memory != Memory::Host).then(|| member.current()).transpose()?;
        let at =
            self.shares.iter().position(|share| Arc::ptr_eq(&share.member, member)).unwrap_or_else(|| {
                self.shares.push(Share {
                    member: member.clone(),
                    steps: Vec::new(),
                    turn: None,
                    is_tied_to_thread: false,
                    in_background: false,
                    failure: Some(lost()),
                });
                self.shares.len() - 1
            });
        let share = &mut self.shares[at];
        share.turn = share.turn.or(turn.map(|comm| comm.dispatcher.context.peers.id()));
        share.is_tied_to_thread |= place.is_tied_to_thread();
        Ok(share)
    }

    /// Adds a call, unless `member` would refuse it.
    pub fn call(&mut self, member: &Arc<Member>, call: RawCall) -> Result<()> {
        member.tell(call.check(&*member.ready()?))?;
        let steps = &mut self.share(member, call.place)?.steps;
        // Sends and receives all go first, so that no task keeps the two sides of an exchange apart.
        if call.is_transfer() && matches!(steps.first(), Some(Step::Task(..))) {
            steps.insert(0, Step::Calls(Vec::new()));
        }
        match if call.is_transfer() { steps.first_mut() } else { steps.last_mut() } {
            Some(Step::Calls(calls)) => calls.push(call),
            _ => steps.push(Step::Calls(vec![call])),
        }
        Ok(())
    }

    /// Adds any other work of `member`. It follows what was added for that member before it.
    pub fn task(
        &mut self,
        member: &Arc<Member>,
        place: Place,
        task: impl FnOnce() -> Result<()> + Send + 'static,
    ) -> Result<()> {
        self.share(member, place).map(|share| share.steps.push(Step::Task(Box::new(task), place)))
    }

    /// Its calls, to be added to other batches. It must hold nothing else.
    pub fn into_calls(self) -> Result<Vec<(Arc<Member>, RawCall)>> {
        let mut all = Vec::new();
        for mut share in self.shares {
            for step in std::mem::take(&mut share.steps) {
                let Step::Calls(calls) = step else {
                    return Err(Error::invalid(
                        "the group may hold only dense collectives, sends and receives",
                    ));
                };
                all.extend(calls.into_iter().map(|call| (share.member.clone(), call)));
            }
        }
        Ok(all)
    }

    /// How long the cost model expects the busiest rank's calls to take, one after another.
    pub fn estimate(&self) -> Result<Duration> {
        self.shares.iter().try_fold(Duration::ZERO, |longest, share| {
            let mut total = Duration::ZERO;
            for step in &share.steps {
                let Step::Calls(calls) = step else { continue };
                for call in calls {
                    total = total.saturating_add(call.estimate(&*share.member.current()?)?);
                }
            }
            Ok(longest.max(total))
        })
    }

    /// Does the work, and returns the first error.
    pub fn run(self) -> Result<Progress> {
        let (mut turns, mut on_host) = (Vec::<Vec<Share>>::new(), Vec::new());
        for share in self.shares {
            match turns.iter_mut().find(|turn| turn[0].turn == share.turn) {
                Some(turn) => turn.push(share),
                None if share.turn.is_some() => turns.push(vec![share]),
                None => on_host.push(share),
            }
        }
        if turns.is_empty() {
            if on_host.is_empty() {
                return Ok(Progress::Done);
            }
            // An abort ends the wait for a leader that is joining, and must leave no buffer in use then.
            on_host.sort_by_cached_key(|share| share.member.is_joining());
            turns.push(std::mem::take(&mut on_host));
        }
        if turns.iter().flat_map(|turn| &turn[1..]).chain(&on_host).any(|share| share.is_tied_to_thread) {
            return Err(Error::invalid(
                "in a group, only one rank of a communicator can use cudaStreamPerThread: create a stream for each",
            ));
        }
        let leader = turns[0][0].member.clone();
        let is_tied_to_thread = turns.iter().any(|turn| turn[0].is_tied_to_thread);
        let in_background = !leader.is_blocking() && !is_tied_to_thread;
        if in_background {
            for share in turns.iter_mut().flatten().chain(&mut on_host) {
                share.in_background = true;
                share.member.enter_background();
            }
        }
        let work = || beside(on_host, || turns.into_iter().map(take_turn).fold(Ok(()), Result::and));
        let outcome = if in_background {
            Delegated::new(leader, work)?.outcome(GRACE)
        } else if leader.is_joining() && !is_tied_to_thread {
            Some(Delegated::new(leader, work)?.wait())
        } else {
            Some(work())
        };
        outcome.map_or(Ok(Progress::UnderWay), |outcome| outcome.map(|()| Progress::Done))
    }
}
