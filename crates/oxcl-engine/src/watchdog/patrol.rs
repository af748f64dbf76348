//! The watchdog's rounds: listen, look for trouble, do what the facts and the program ask, tell, and sleep.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use oxcl_core::{Cause, Signature, lock, settings};
use oxcl_trace::CallRing;

use super::dumps::Dumps;
use super::election::Election;
use super::facts::{Board, Fact, Fate, NO_CALL, Question};
use super::inquiry::Inquiry;
use super::position::{Comparison, Position, diverged, index_of};
use super::wires::{Event, Pulse, Wires};
use super::{Desk, Leaving, Orders, exit};
use crate::Context;

/// How often it looks at the ring.
const TICK: Duration = Duration::from_millis(150);
/// The same, while something waits for this rank to get further.
const QUICK_TICK: Duration = Duration::from_millis(10);
/// How often a rank whose calls go on says where it is. One that has stopped says so at once.
const BUSY_PULSE: Duration = Duration::from_millis(600);
const IDLE_PULSE: Duration = Duration::from_secs(5);
/// How long `close` waits for neighbours that are behind, and a goodbye for links that are not open.
const FAREWELL: Duration = Duration::from_secs(1);
/// How long the goodbye of a neighbour that has vanished may take to come by way of other ranks.
const HEARSAY: Duration = Duration::from_secs(1);
/// The calls that a goodbye lists, for an inquiry that the rank will miss.
const LAST_CALLS: usize = 4;
/// How long the device has to finish calls that a rank may have finished before it died.
const DEVICE_GRACE: Duration = Duration::from_millis(50);
/// The most characters of a reason or message that other ranks are told.
const LONGEST_TEXT: usize = 4096;

/// The last pulse of a neighbour.
struct Heard {
    pulse: Pulse,
    at: Duration,
    /// Whether this rank has reached that position, by the same calls.
    matched: bool,
}

pub(super) struct Patrol {
    context: Arc<Context>,
    desk: Arc<Desk>,
    rank: usize,
    peer_timeout: Duration,
    tick: Duration,
    /// The time that this thread has been able to run. It stands still while the process is frozen, so a rank
    /// that wakes does not find the others silent.
    now: Duration,
    wires: Wires,
    board: Board,
    heard: BTreeMap<usize, Heard>,
    /// When the ring was last looked at, and when that was last told, with the calls begun by then.
    looked: (Duration, u64),
    pulsed: (Duration, u64),
    first_death: Option<Duration>,
    /// When each neighbour was found to have vanished.
    vanished: BTreeMap<usize, Duration>,
    closing: Option<Duration>,
    dumps: Dumps,
    inquiry: Inquiry,
    election: Option<Election>,
    has_elected: bool,
    has_settled: bool,
}

impl Patrol {
    pub fn new(context: Arc<Context>, desk: Arc<Desk>) -> Self {
        let peer_timeout = context.config.get(&settings::PEER_TIMEOUT);
        Self {
            rank: context.rank(),
            peer_timeout,
            tick: (peer_timeout / 8).clamp(Duration::from_millis(1), TICK),
            now: Duration::ZERO,
            wires: Wires::new(&context.peers, &desk.doorbell),
            board: Board::new(context.peers.size()),
            heard: BTreeMap::new(),
            looked: Default::default(),
            pulsed: Default::default(),
            first_death: None,
            vanished: BTreeMap::new(),
            closing: None,
            dumps: Dumps::default(),
            inquiry: Inquiry::default(),
            election: None,
            has_elected: false,
            has_settled: false,
            context,
            desk,
        }
    }

    pub fn run(mut self) {
        let mut woke = Instant::now();
        loop {
            let orders = lock(&self.desk.state).orders;
            self.now += std::mem::replace(&mut woke, Instant::now()).elapsed().min(2 * self.tick);
            self.listen();
            self.take_suspicion();
            self.dumps.attend(&self.context, &mut self.board, self.now);
            self.connect(orders);
            if let Some(leaving) = orders.leave {
                return self.say_goodbye(leaving);
            }
            if orders.compare && self.closing.is_none() {
                self.closing = Some(self.now);
                self.wires.pulse(None);
            }
            self.give_up_on_the_vanished();
            self.note_losses();
            if self.board.verdict.is_none() {
                self.compare_calls();
                self.look_for_the_absent();
                self.inquiry.advance(&mut self.board, self.rank, &self.context.collectives, self.now);
            }
            let elected = self.hold_election(orders);
            self.schedule_pulses();
            self.write(self.board.urgent);
            // Only now that the neighbours have been told may the program hear, and perhaps exit.
            self.answer(elected);
            let nap = self.nap();
            self.wires.sleep(&self.desk.doorbell, nap);
        }
    }

    fn ring(&self) -> &CallRing {
        &self.context.collectives
    }

    fn pulse(&self, calls: usize) -> Pulse {
        Pulse { position: Position::latest(self.ring(), calls), closing: self.closing.is_some() }
    }

    fn write(&mut self, urgent: usize) -> bool {
        let pulse = self.pulse(1);
        self.wires.write(&self.board.log, urgent, &pulse)
    }

    fn suspect(&mut self, question: Question, mut cause: Cause) {
        if let Cause::Aborted { reason: text, .. } | Cause::Broken { message: text, .. } = &mut cause {
            *text = text.chars().take(LONGEST_TEXT).collect();
        }
        self.board.learn(Fact::Suspicion { by: self.rank, question, cause });
    }

    fn listen(&mut self) {
        let voting = self.election.is_some();
        let ignores = |board: &Board, peer| board.has_dropped(peer) || voting && !board.is_present(peer);
        for event in self.wires.read(&mut self.board, self.now, ignores) {
            match event {
                Event::Pulse(peer, pulse) => {
                    _ = self.heard.insert(peer, Heard { pulse, at: self.now, matched: false })
                }
                Event::Trouble(cause) => self.suspect(NO_CALL, cause),
            }
        }
    }

    /// Passes on what an executor, or the program, has reported.
    fn take_suspicion(&mut self) {
        let Some((call, cause)) = self.context.health.suspicion() else { return };
        let mut calls: Vec<Signature> = call.into_iter().collect();
        // A message that does not fit may be left over from an earlier call, which is then the one that differed.
        if let Cause::Mismatch { sides } = &cause {
            calls.extend(sides.iter().map(|side| side.call));
        }
        let collectives = calls.iter().filter(|call| oxcl_trace::is_collective(call.kind));
        let question = collectives.filter_map(|call| index_of(self.ring(), call.seq)).min();
        self.suspect(question.unwrap_or(NO_CALL), cause);
    }

    /// Dials the ranks that this one should have a link to by now.
    fn connect(&mut self, orders: Orders) {
        let (rank, size, inquiring) = (self.rank, self.board.size, self.board.question().is_some());
        // The ranks behind dial first, so that calls do not cross.
        let quiet =
            self.now < self.tick && self.board.log.is_empty() && !orders.compare && orders.leave.is_none();
        for step in [1, size - 1].into_iter().take(if quiet { 1 } else { 2 }) {
            let at = |distance: usize| (rank + distance * step) % size;
            for peer in (0..=(size - 1).ilog2()).map(|power| at(1 << power)) {
                if self.board.is_present(peer) {
                    self.wires.want(peer, self.now);
                }
            }
            // The nearest rank that is there keeps the ring whole, however many others are not.
            for peer in (1..size).map(at).filter(|_| orders.leave.is_none()) {
                if self.board.is_present(peer) && !self.board.has_dropped(peer) {
                    self.wires.want(peer, self.now);
                    if !(inquiring && self.wires.is_unmade(peer)) {
                        break;
                    }
                }
            }
        }
        if inquiring {
            let own = self.board.suspicions.iter().filter(|((_, by, _), _)| *by == rank);
            for (_, cause) in own.filter(|(_, cause)| matches!(cause, Cause::Dead { .. })) {
                cause.ranks().into_iter().for_each(|peer| self.wires.want(peer, self.now));
            }
            let unmade: Vec<_> =
                self.wires.neighbours(&self.board).filter(|&peer| self.wires.is_unmade(peer)).collect();
            unmade.into_iter().for_each(|peer| self.board.learn(Fact::Unmade(peer)));
        }
    }

    /// A rank says goodbye to those at distances 1, 2, 4, ..., so only they can tell that it said none.
    fn give_up_on_the_vanished(&mut self) {
        let (rank, size) = (self.rank, self.board.size);
        let is_near = |peer: usize| {
            [size + peer - rank, size + rank - peer].iter().any(|far| (far % size).is_power_of_two())
        };
        let vanished =
            self.board.gone.iter().filter(|&(&peer, fate)| *fate == Fate::Vanished && is_near(peer));
        for peer in vanished.map(|(&peer, _)| peer).collect::<Vec<_>>() {
            if self.now - *self.vanished.entry(peer).or_insert(self.now) >= HEARSAY {
                self.board.learn(Fact::Gone(peer, Fate::Died));
            }
        }
    }

    fn note_losses(&mut self) {
        let (board, health) = (&mut self.board, &self.context.health);
        if board.verdict.is_none() && board.gone.values().any(|fate| fate.position().is_none()) {
            board.learn(Fact::Horizon(self.context.collectives.begun()));
        }
        let dead = board.dead();
        if !dead.is_empty() {
            self.first_death.get_or_insert(self.now);
            health.note_loss(Cause::Dead { ranks: dead });
        } else if let Some(&rank) = board.gone.keys().next().filter(|_| board.gone.len() + 1 == board.size) {
            health.note_loss(Cause::Closed { rank });
        }
    }

    /// Suspects a mismatch if `position` shows one. True if this rank has got as far, and it does not.
    fn compare(&mut self, peer: usize, position: &Position) -> bool {
        let (ours, theirs) = match position.compare(self.ring()) {
            Comparison::Same => return true,
            Comparison::Later => return false,
            Comparison::Differs { ours, theirs } => (ours, theirs),
        };
        if self.board.suspicions.keys().all(|key| key.1 != self.rank || key.0 > ours.index) {
            // With this, the peer finds the first call that differs.
            self.wires.tell(peer, &self.pulse(CallRing::CAPACITY));
            let cause = match ours.call == theirs.call {
                true => diverged(peer, &theirs.call),
                false => Cause::mismatch([(self.rank, ours.call), (peer, theirs.call)]),
            };
            self.suspect(ours.index, cause);
        }
        false
    }

    fn compare_calls(&mut self) {
        let begun = self.ring().begun();
        let mut heard = std::mem::take(&mut self.heard);
        for (&peer, Heard { pulse, matched, .. }) in &mut heard {
            if !*matched && self.compare(peer, &pulse.position) {
                *matched = true;
                // One that closes needs to hear that this rank has got as far.
                if pulse.closing && self.closing.is_none() {
                    self.wires.pulse(Some(peer));
                }
            }
            if pulse.closing && begun > pulse.position.begun {
                self.suspect(pulse.position.begun, Cause::Closed { rank: peer });
            } else if self.closing.is_some() && pulse.position.begun > begun {
                self.suspect(begun, Cause::Closed { rank: self.rank });
            }
        }
        self.heard = heard;
        let left = self.board.gone.iter().filter(|(_, fate)| fate.position().is_some());
        for (peer, fate) in left.map(|(&peer, fate)| (peer, fate.clone())).collect::<Vec<_>>() {
            if let Some(position) = fate.position()
                && self.compare(peer, position)
                && begun > position.begun
            {
                self.suspect(position.begun, fate.cause(peer));
            }
        }
    }

    fn silent(&self) -> Vec<usize> {
        self.wires.silent(&self.board, self.now.saturating_sub(self.peer_timeout))
    }

    /// Suspects ranks that are silent, or that are gone without a goodbye and cannot have finished this call.
    ///
    /// Any other call is left to run: its executor finds out if it needs them.
    fn look_for_the_absent(&mut self) {
        let silent = self.silent();
        if !silent.is_empty() {
            self.suspect(NO_CALL, Cause::Silent { ranks: silent, waited: self.peer_timeout });
        }
        let Some(horizon) = self.board.horizon else { return };
        let Some(newest) = Position::latest(self.ring(), 1).marks.pop() else { return };
        // No rank finishes a call without a root before all have begun it.
        let doomed = newest.index >= horizon && !newest.call.kind.has_root();
        // A device, or NCCL, would wait for ever.
        let stuck = (self.context.device_is_busy()
            || newest.call.device && self.ring().is_running(newest.index))
            && self.first_death.is_some_and(|at| self.now - at >= DEVICE_GRACE);
        let absent = self.board.gone.iter().find(|(_, fate)| fate.position().is_none());
        if let Some((&rank, fate)) = absent.filter(|_| doomed || stuck) {
            self.suspect(newest.index, fate.cause(rank));
        }
    }

    fn hold_election(&mut self, orders: Orders) -> Option<oxcl_core::Result<Vec<usize>>> {
        let timeout = orders.elect.filter(|_| !self.has_elected)?;
        let (rank, deadline, silent) = (self.rank, self.now + timeout, self.silent());
        let election = self.election.get_or_insert(Election { rank, deadline, called_off: false });
        election.called_off = orders.call_off;
        let outcome = election.advance(&mut self.board, &silent, self.now);
        self.has_elected = outcome.is_some();
        outcome
    }

    fn schedule_pulses(&mut self) {
        if self.now - self.looked.0 < self.tick {
            return;
        }
        let (begun, since) = (self.ring().begun(), self.now - self.pulsed.0);
        let moved = begun != self.pulsed.1 && (begun == self.looked.1 || since >= BUSY_PULSE);
        self.looked = (self.now, begun);
        self.board.urgent = self.board.log.len();
        if moved || since >= IDLE_PULSE.min(self.peer_timeout / 8) {
            self.pulsed = self.looked;
            self.wires.pulse(None);
        }
    }

    /// Whether `close` has nothing more to wait for.
    fn has_compared(&self) -> bool {
        let agrees = |peer| {
            self.heard
                .get(&peer)
                .is_some_and(|heard| heard.matched && heard.pulse.position.begun == self.ring().begun())
        };
        let waited = |since| {
            self.now - since >= FAREWELL
                || self
                    .wires
                    .neighbours(&self.board)
                    .all(|peer| agrees(peer) || self.ring().begun() == 0 && self.wires.is_unmade(peer))
        };
        self.board.verdict.is_some() || self.board.question().is_none() && self.closing.is_some_and(waited)
    }

    fn answer(&mut self, elected: Option<oxcl_core::Result<Vec<usize>>>) {
        let dropped = self.board.has_dropped(self.rank) && !self.has_elected;
        if dropped {
            self.desk.answer(|state| state.dropped = true);
        }
        if let Some(verdict) = self.board.verdict.as_ref().filter(|_| !self.has_settled) {
            self.has_settled = true;
            self.context.health.settle(verdict.clone());
        }
        if self.closing.is_some() && self.has_compared() {
            self.desk.answer(|state| state.compared = true);
        }
        if elected.is_some() {
            self.desk.answer(|state| state.elected = elected);
        }
    }

    fn nap(&self) -> Duration {
        let until_tick = self.tick.saturating_sub(self.now - self.looked.0);
        let closing = self.heard.values().filter(|heard| heard.pulse.closing && !heard.matched);
        let awaited = closing.map(|heard| self.now - heard.at).min().filter(|&waited| waited < FAREWELL);
        let unsettled = self.board.question().is_some() || self.first_death.is_some();
        match awaited {
            _ if self.board.verdict.is_some() => until_tick,
            Some(waited) => until_tick.min(waited.clamp(QUICK_TICK / 10, QUICK_TICK)),
            None if unsettled => until_tick.min(QUICK_TICK),
            None => until_tick,
        }
    }

    fn say_goodbye(mut self, leaving: Leaving) {
        self.context.health.stop_waiting();
        let position = Position::latest(self.ring(), LAST_CALLS);
        let unfinished = position.running || self.context.device_is_busy();
        let fate = match leaving {
            Leaving::Exited if unfinished && !self.context.health.has_failed() => Fate::Died,
            _ => Fate::Left { closed: leaving == Leaving::Closed, position },
        };
        self.board.learn(Fact::Gone(self.rank, fate));
        let start = Instant::now();
        while !self.write(self.board.log.len()) && start.elapsed() < FAREWELL {
            self.desk.answer(|state| state.lingers = true);
            self.wires.sleep(&self.desk.doorbell, self.tick);
            self.listen();
        }
        if exit::IS_ABRUPT {
            self.desk.answer(|state| state.lingers = true);
            self.wires.hang_up(start + FAREWELL);
        }
    }
}
