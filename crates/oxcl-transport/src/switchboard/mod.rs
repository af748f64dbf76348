//! The thread that makes and takes connections for all groups of a job.
//!
//! Because it answers whatever the program is doing, opening a link never waits for the peer's next call.
//! Two ranks get exactly one connection per line: when both dial at once, the lower rank's call stands.

mod answer;
mod dial;
mod handshake;

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use oxcl_core::{Error, Result};

use self::answer::{Answer, Progress};
use self::dial::{Dial, Outcome};
use self::handshake::{Hello, Key, Verdict};
use crate::os::{Address, PollSet};
use crate::plugin::Fabric;
use crate::shm::{Region, ShmLink};
use crate::stream::StreamLink;
use crate::{Doorbell, Interest, Lane, Link, LinkError, Socket};

/// Callers that have not shown the job's key. Past this many, the oldest is dropped.
const MOST_STRANGERS: usize = 256;
/// How long a caller may take to show it, and how long when its descriptor is needed.
const STRANGER_PATIENCE: Duration = Duration::from_secs(10);
const PATIENCE_IN_NEED: Duration = Duration::from_millis(200);
/// Closed groups that are remembered, so that a late caller hears of it at once.
const RETIRED_GROUPS: usize = 1024;
/// How long to stop accepting after the process has run out of descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

/// An authenticated connection to a peer.
pub struct Connection(Medium);

enum Medium {
    /// With the shared memory that came over it, if any did.
    Socket(Socket, Option<Region>),
    Plugin(Box<dyn Link>),
}

impl Connection {
    fn new(socket: Socket, region: Option<Region>) -> Self {
        Self(Medium::Socket(socket, region))
    }

    /// Moves to the job's net plugin, if that carries this line. Its set-up starts now, on both ranks.
    fn over(self, fabric: Option<&Fabric>, line: Line, peer: u32) -> Result<Self, LinkError> {
        match (self.0, fabric.zip(Lane::from_code(line.lane))) {
            (Medium::Socket(socket, None), Some((fabric, lane))) if fabric.carries(lane, peer) => {
                fabric.adopt(socket, lane).map(Medium::Plugin).map(Self)
            }
            (medium, _) => Ok(Self(medium)),
        }
    }

    /// A link over whatever the two ranks set up.
    pub fn into_link(self) -> Box<dyn Link> {
        match self.0 {
            Medium::Socket(socket, Some(region)) => Box::new(ShmLink::new(region, socket)),
            Medium::Socket(socket, None) => Box::new(StreamLink::new(socket)),
            Medium::Plugin(link) => link,
        }
    }

    /// The bare socket of a lane that is always a plain socket.
    pub fn into_socket(self) -> Socket {
        match self.0 {
            Medium::Socket(socket, _) => socket,
            Medium::Plugin(_) => unreachable!("a plugin carries no lane of plain sockets"),
        }
    }
}

/// One lane of one group.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Line {
    pub group: u64,
    pub lane: u16,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Status {
    Dialling,
    /// Our call crossed the peer's, which is on its way.
    Expected,
    Settled,
}

#[derive(Default)]
struct Mailbox {
    status: HashMap<u32, Status>,
    arrivals: Vec<(u32, Result<Connection, LinkError>)>,
    doorbell: Option<Arc<Doorbell>>,
}

impl Mailbox {
    fn settle(&mut self, peer: u32, outcome: Result<Connection, LinkError>) {
        self.status.insert(peer, Status::Settled);
        self.arrivals.push((peer, outcome));
        self.doorbell.iter().for_each(|doorbell| doorbell.ring());
    }
}

#[derive(Default)]
struct State {
    lines: HashMap<Line, Mailbox>,
    new_dials: Vec<Dial>,
    retired: VecDeque<u64>,
    stopping: bool,
}

struct Shared {
    rank: u32,
    state: Mutex<State>,
    doorbell: Doorbell,
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        oxcl_core::lock(&self.state)
    }
}

pub(crate) struct Switchboard {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

impl Switchboard {
    pub fn start(
        listeners: Vec<Socket>,
        rank: u32,
        key: [u8; 32],
        fabric: Option<Arc<Fabric>>,
    ) -> Result<Self> {
        let shared = Arc::new(Shared { rank, state: Mutex::default(), doorbell: Doorbell::new()? });
        let operator = Operator {
            shared: shared.clone(),
            key: Key::new(key),
            fabric,
            listeners,
            spare: Some(Doorbell::new()?),
            accept_from: Instant::now(),
            answers: Vec::new(),
            dials: Vec::new(),
        };
        let thread = oxcl_core::spawn("oxcl-connect", || operator.run())?;
        Ok(Self { shared, thread: Some(thread) })
    }

    pub fn subscribe(&self, line: Line, doorbell: Arc<Doorbell>) {
        self.shared.lock().lines.entry(line).or_default().doorbell = Some(doorbell);
    }

    pub fn dial(&self, line: Line, to: u32, routes: Vec<Address>, buffer_bytes: Option<usize>) {
        let mut state = self.shared.lock();
        if let Entry::Vacant(status) = state.lines.entry(line).or_default().status.entry(to) {
            status.insert(Status::Dialling);
            state.new_dials.push(Dial::new(Hello { from: self.shared.rank, to, line, buffer_bytes }, routes));
            self.shared.doorbell.ring();
        }
    }

    pub fn collect(&self, line: Line) -> Vec<(u32, Result<Connection, LinkError>)> {
        self.shared
            .lock()
            .lines
            .get_mut(&line)
            .map_or_else(Vec::new, |mailbox| std::mem::take(&mut mailbox.arrivals))
    }

    pub fn retire(&self, group: u64) {
        let mut state = self.shared.lock();
        state.lines.retain(|line, _| line.group != group);
        state.retired.truncate(RETIRED_GROUPS - 1);
        state.retired.push_front(group);
        self.shared.doorbell.ring();
    }
}

impl Drop for Switchboard {
    fn drop(&mut self) {
        self.shared.lock().stopping = true;
        self.shared.doorbell.ring();
        // The thread never blocks on a peer, so this is quick.
        _ = self.thread.take().map(JoinHandle::join);
    }
}

/// The thread's own state.
struct Operator {
    shared: Arc<Shared>,
    key: Key,
    fabric: Option<Arc<Fabric>>,
    listeners: Vec<Socket>,
    /// A descriptor to give up when there is no other, so that a caller can be told and does not wait.
    spare: Option<Doorbell>,
    accept_from: Instant,
    answers: Vec<Answer>,
    dials: Vec<Dial>,
}

impl Operator {
    fn run(mut self) {
        loop {
            let (accepting, ready) = self.wait();
            let (listeners, rest) = ready.split_at(if accepting { self.listeners.len() } else { 0 });
            let (answers, dials) = rest.split_at(self.answers.len());
            let shared = self.shared.clone();
            let mut state = shared.lock();
            if state.stopping {
                return;
            }
            self.advance_answers(answers, &mut state);
            self.advance_dials(dials, &mut state);
            self.spare = self.spare.take().or_else(|| Doorbell::new().ok());
            for at in (0..listeners.len()).filter(|&at| listeners[at]) {
                self.accept(at, &mut state);
            }
        }
    }

    fn wait(&self) -> (bool, Vec<bool>) {
        let now = Instant::now();
        let accepting = self.accept_from <= now;
        let mut sockets = PollSet::new(&self.shared.doorbell);
        for socket in
            self.listeners.iter().filter(|_| accepting).chain(self.answers.iter().map(Answer::socket))
        {
            sockets.add(socket, Interest { read: true, write: false });
        }
        for (socket, interest) in self.dials.iter().flat_map(Dial::sockets) {
            sockets.add(socket, interest);
        }
        let strangers = self.answers.iter().filter(|answer| answer.is_stranger());
        let alarms = strangers.map(|answer| answer.since + STRANGER_PATIENCE);
        let alarms = alarms.chain(self.dials.iter().filter_map(Dial::alarm));
        let alarm = alarms.chain((!accepting).then_some(self.accept_from)).min();
        let timeout = alarm.map_or(Duration::MAX, |alarm| alarm.saturating_duration_since(now));
        (accepting, sockets.wait(timeout).into_vec())
    }

    fn accept(&mut self, listener: usize, state: &mut State) {
        // Few at a time, so that real peers get to say hello before a flood can push them out.
        for _ in 0..MOST_STRANGERS / 8 {
            match self.listeners[listener].accept() {
                Ok(Some(socket)) => self.answers.push(Answer::new(socket, None)),
                Ok(None) => break,
                Err(error) if Socket::is_shortage(&error) => {
                    return self.accept_in_need(
                        listener,
                        Error::system("accept a peer's connection", &error),
                        state,
                    );
                }
                Err(_) => {}
            }
        }
    }

    /// Makes room at a stranger's cost, or else takes one caller on the spare descriptor.
    fn accept_in_need(&mut self, listener: usize, shortage: Error, state: &mut State) {
        let idle = |answer: &Answer| answer.is_stranger() && answer.since.elapsed() >= PATIENCE_IN_NEED;
        if let Some(at) = self.answers.iter().position(idle) {
            self.answers.remove(at);
            return;
        }
        self.spare = None;
        match self.listeners[listener].accept() {
            Ok(Some(socket)) => self.answers.push(Answer::new(socket, Some(shortage))),
            // The kernel reports a shortage before it looks whether anyone is calling.
            Ok(None) => self.spare = Doorbell::new().ok(),
            Err(_) => {
                self.accept_from = Instant::now() + ACCEPT_PAUSE;
                if self.answers.iter().all(|answer| answer.shortage.is_none()) {
                    fail_expected(state, &shortage);
                }
            }
        }
    }

    fn advance_answers(&mut self, ready: &[bool], state: &mut State) {
        let mut strangers = self.answers.iter().filter(|answer| answer.is_stranger()).count();
        for (mut answer, &ready) in std::mem::take(&mut self.answers).into_iter().zip(ready) {
            let unwelcome = strangers > MOST_STRANGERS || answer.since.elapsed() >= STRANGER_PATIENCE;
            strangers -= usize::from(answer.is_stranger());
            match if ready { answer.advance(self.shared.rank, &self.key) } else { Progress::Waiting } {
                Progress::Waiting if unwelcome && answer.is_stranger() => {}
                Progress::Waiting => self.answers.push(answer),
                Progress::Dropped => {}
                Progress::Proved(hello, region) => {
                    admit(answer, hello, region, self.fabric.as_deref(), state)
                }
            }
        }
    }

    fn advance_dials(&mut self, mut ready: &[bool], state: &mut State) {
        self.dials.append(&mut state.new_dials);
        self.dials.retain_mut(|dial| {
            let own = ready.split_off(..dial.sockets().count()).unwrap_or_default();
            let Hello { line, to, .. } = dial.hello;
            let Some(mailbox) = state.lines.get_mut(&line) else { return false };
            if matches!(mailbox.status.get(&to), None | Some(Status::Settled)) {
                return false;
            }
            match dial.advance(own, &self.key) {
                None => {}
                Some(Outcome::Crossed) => _ = mailbox.status.insert(to, Status::Expected),
                Some(Outcome::Done(outcome)) => {
                    mailbox.settle(to, outcome.and_then(|new| new.over(self.fabric.as_deref(), line, to)));
                    return false;
                }
            }
            true
        });
    }
}

fn admit(
    answer: Answer,
    hello: Hello,
    region: Result<Option<Region>>,
    fabric: Option<&Fabric>,
    state: &mut State,
) {
    if state.retired.contains(&hello.line.group) {
        answer.conclude(Verdict::Retired, None);
        return;
    }
    let mailbox = state.lines.entry(hello.line).or_default();
    let ours_stands = match mailbox.status.get(&hello.from) {
        Some(Status::Dialling) => hello.to < hello.from,
        Some(Status::Settled) => true,
        Some(Status::Expected) | None => false,
    };
    match region {
        _ if ours_stands => _ = answer.conclude(Verdict::Crossed, None),
        Ok(region) => mailbox
            .settle(hello.from, answer.conclude(Verdict::Keep, region).over(fabric, hello.line, hello.from)),
        Err(error) => {
            answer.conclude(Verdict::Unable, None);
            mailbox.settle(hello.from, Err(error.into()));
        }
    }
}

/// Fails the links that wait for a call which this process cannot accept.
fn fail_expected(state: &mut State, error: &Error) {
    for mailbox in state.lines.values_mut() {
        let expected = mailbox.status.iter().filter(|(_, status)| **status == Status::Expected);
        for peer in expected.map(|(peer, _)| *peer).collect::<Vec<_>>() {
            mailbox.settle(peer, Err(error.clone().into()));
        }
    }
}
