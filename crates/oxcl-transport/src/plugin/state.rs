//! Everything about one link that its user and the pump share: what is open, what has gone wrong, and when
//! the plugin is next worth asking.
//!
//! On the socket, each end sends notes: a kind, a length of two bytes, and that many bytes.

use std::io::IoSlice;
use std::time::{Duration, Instant};

use super::Terms;
use super::direct::Channel;
use super::lease::{Way, cut_short};
use super::load::Seats;
use super::messages::{Inbox, Outbox};
use super::setup::Setup;
use crate::{LinkError, Socket};

/// The sender's handles.
const HANDLES: u8 = 0;
/// The sender has connected, or has moved something that the other end should look for.
const NUDGE: u8 = 1;
/// Why the sender's plugin cannot connect.
const FAILED: u8 = 2;
const LONGEST_NOTE: usize = 1024;

/// A busy link nudges its peer this often, which keeps the pump there from slowing down.
const NUDGE_INTERVAL: Duration = Duration::from_millis(2);
/// The pump asks the plugin after a sixteenth of the time that the link has been quiet, within these bounds.
const PAUSES: [Duration; 2] = [Duration::from_micros(20), Duration::from_secs(1)];
/// How long the pump leaves a link to a user who is driving it.
const COURTESY: Duration = Duration::from_millis(1);
/// How long a plugin's error is held back, in case the socket shows that the peer has gone.
const SUSPICION: Duration = Duration::from_millis(250);
/// How long the plugin may still deliver, once the peer has closed the socket.
const LAST_WORDS: Duration = Duration::from_secs(2);

/// The plugin's connections, which fail one by one: what a peer sent before it left can still be read.
#[derive(Debug, Clone, Copy)]
pub(super) enum Side {
    Outbox,
    Inbox,
    Direct(Way),
}

impl Side {
    const ALL: [Self; 4] = [Self::Outbox, Self::Inbox, Self::Direct(Way::Out), Self::Direct(Way::In)];

    fn index(self) -> usize {
        match self {
            Self::Outbox => 0,
            Self::Inbox => 1,
            Self::Direct(way) => 2 + way as usize,
        }
    }
}

enum Stage {
    /// How many pairs of connections to make.
    New(usize),
    Connecting(Setup),
    /// This end is done. It sends nothing before the other is too, so that closing never cuts a set-up short.
    Connected,
    Failed,
}

pub(super) struct State {
    terms: Terms,
    stage: Stage,
    pub outbox: Option<Outbox>,
    pub inbox: Option<Inbox>,
    channels: [Option<Channel>; 2],
    // After the connections, which close first.
    _seats: Option<Seats>,
    broken: [Option<LinkError>; 4],
    /// The part of a note that has come, and what the socket has not taken yet.
    heard: Vec<u8>,
    unsaid: Vec<u8>,
    peer_is_ready: bool,
    pub hung_up: bool,
    /// When an error or a hang-up becomes final, and whether one has.
    deadline: Option<Instant>,
    expired: bool,
    /// When anything last moved, when the peer was last told so, and when the pump last asked the plugin.
    stirred: Instant,
    nudged: Option<Instant>,
    polled: Instant,
    /// Whether anything has changed since the user last prepared to sleep.
    pub news: bool,
    pub asleep: bool,
    /// Whether the user has been here since the pump last was.
    pub attended: bool,
}

impl State {
    pub fn new(terms: Terms, direct: bool) -> Self {
        let now = Instant::now();
        Self {
            terms,
            stage: Stage::New(1 + usize::from(direct)),
            outbox: None,
            inbox: None,
            channels: [None, None],
            _seats: None,
            broken: Default::default(),
            heard: Vec::new(),
            unsaid: Vec::new(),
            peer_is_ready: false,
            hung_up: false,
            deadline: None,
            expired: false,
            stirred: now,
            nudged: None,
            polled: now,
            news: false,
            asleep: false,
            attended: false,
        }
    }

    pub fn is_up(&self) -> bool {
        self.peer_is_ready && matches!(self.stage, Stage::Connected)
    }

    pub fn channel(&mut self, way: Way) -> Option<&mut Channel> {
        self.channels[way as usize].as_mut()
    }

    /// Closes one direction of direct transfers.
    pub fn sever(&mut self, way: Way) {
        self.channels[way as usize] = None;
        self.note_error(Side::Direct(way), cut_short());
    }

    /// Fails if waiting for `side` is in vain.
    pub fn verdict(&self, side: Side) -> Result<(), LinkError> {
        // A peer may leave once its end of a direct transfer is done, which is sooner than ours.
        let works = |way: Way| self.broken[Side::Direct(way).index()].is_none();
        let is_busy =
            |way: Way| works(way) && self.channels[way as usize].as_ref().is_some_and(|it| !it.is_idle());
        let waits =
            || matches!(side, Side::Inbox) && !self.expired && (is_busy(Way::Out) || is_busy(Way::In));
        match &self.broken[side.index()] {
            _ if self.hung_up && waits() => Ok(()),
            Some(told @ LinkError::Unreachable(_)) => Err(told.clone()),
            broken if self.hung_up && (broken.is_some() || self.expired || !self.is_up()) => {
                Err(LinkError::Closed)
            }
            Some(error) if self.expired => Err(error.clone()),
            _ => Ok(()),
        }
    }

    fn note_error(&mut self, side: Side, error: LinkError) {
        self.broken[side.index()].get_or_insert(error);
        if !self.hung_up {
            (self.deadline, self.expired) = (Some(Instant::now() + SUSPICION), false);
        }
        self.news = true;
    }

    fn fail(&mut self, error: &LinkError) {
        Side::ALL.into_iter().for_each(|side| self.note_error(side, error.clone()));
        self.stage = Stage::Failed;
    }

    fn say(&mut self, socket: &Socket, kind: u8, text: &[u8]) {
        // A peer that has not read the last nudge needs no other.
        if kind != NUDGE || self.unsaid.is_empty() {
            let text = &text[..text.len().min(LONGEST_NOTE)];
            self.unsaid.extend([&[kind][..], &(text.len() as u16).to_le_bytes(), text].concat());
        }
        // An error shows when the pump reads.
        let sent = socket.send(&[IoSlice::new(&self.unsaid)], None).unwrap_or(Some(self.unsaid.len()));
        self.unsaid.drain(..sent.unwrap_or(0));
    }

    fn stir(&mut self, socket: &Socket) {
        let now = Instant::now();
        (self.stirred, self.news) = (now, true);
        if self.hung_up {
            (self.deadline, self.expired) = (Some(now + LAST_WORDS), false);
        } else if self.nudged.is_none_or(|nudged| now - nudged >= NUDGE_INTERVAL) {
            self.nudged = Some(now);
            self.say(socket, NUDGE, &[]);
        }
    }

    /// Asks the plugin about one connection. True if anything moved.
    pub fn advance_side(&mut self, side: Side, socket: &Socket) -> bool {
        let mut moved = false;
        let outcome = match (side, &mut self.channels) {
            _ if self.broken[side.index()].is_some() => None,
            (Side::Outbox, _) => self.outbox.as_mut().map(|outbox| outbox.advance(&mut moved)),
            (Side::Inbox, _) => self.inbox.as_mut().map(|inbox| inbox.advance(&mut moved)),
            (Side::Direct(Way::Out), [out, _]) => out.as_mut().map(|channel| channel.send(&mut moved)),
            (Side::Direct(Way::In), [_, into]) => into.as_mut().map(|channel| channel.receive(&mut moved)),
        };
        self.conclude(side, socket, outcome, moved)
    }

    /// Frees the oldest message, and offers its slot to the plugin again.
    pub fn release(&mut self, socket: &Socket) {
        let (mut moved, works) = (false, self.broken[Side::Inbox.index()].is_none());
        let outcome =
            self.inbox.as_mut().and_then(|inbox| (inbox.release() && works).then(|| inbox.post(&mut moved)));
        self.conclude(Side::Inbox, socket, outcome, moved);
    }

    fn conclude(
        &mut self,
        side: Side,
        socket: &Socket,
        outcome: Option<Result<(), LinkError>>,
        moved: bool,
    ) -> bool {
        if moved {
            self.stir(socket);
        }
        if let Some(Err(error)) = outcome {
            self.note_error(side, error);
        }
        moved
    }

    /// Asks about all of them, since with some plugins a send ends only while the peer tests its receive.
    pub fn advance(&mut self, socket: &Socket) -> bool {
        Side::ALL.into_iter().fold(false, |moved, side| self.advance_side(side, socket) | moved)
    }

    /// The pump's turn. `signalled` says that the socket has something to read. Gives the time of the next.
    pub fn tend(&mut self, socket: &Socket, signalled: bool) -> Instant {
        if let Err(error) = self.listen(socket).and_then(|()| self.hear(socket, signalled)) {
            self.give_up(socket, &error);
        }
        let now = Instant::now();
        if std::mem::take(&mut self.attended) && !self.asleep && self.deadline.is_none() && self.is_up() {
            return now + COURTESY;
        }
        if signalled || self.due() <= now {
            self.polled = now;
            self.connect(socket).unwrap_or_else(|error| self.give_up(socket, &error));
            if self.advance(socket) {
                return now;
            }
            if self.deadline.take_if(|deadline| *deadline <= now).is_some() {
                (self.expired, self.news) = (true, true);
            }
        }
        self.due()
    }

    fn due(&self) -> Instant {
        let pause = (self.polled.saturating_duration_since(self.stirred) / 16).clamp(PAUSES[0], PAUSES[1]);
        self.deadline.into_iter().fold(self.polled + pause, Instant::min)
    }

    fn give_up(&mut self, socket: &Socket, error: &LinkError) {
        // The peer may be the only one who waits for this link.
        if let LinkError::Local(error) = error {
            self.say(socket, FAILED, error.to_string().as_bytes());
        }
        self.fail(error);
    }

    fn listen(&mut self, socket: &Socket) -> Result<(), LinkError> {
        if let Stage::New(pairs) = self.stage {
            self._seats = Some(self.terms.nic.reserve(2 * pairs)?);
            let (setup, handles) = Setup::listen(&self.terms, pairs)?;
            self.stage = Stage::Connecting(setup);
            self.say(socket, HANDLES, &handles);
        }
        Ok(())
    }

    fn connect(&mut self, socket: &Socket) -> Result<(), LinkError> {
        let Stage::Connecting(setup) = &mut self.stage else { return Ok(()) };
        let Some(pairs) = setup.advance(&self.terms)? else { return Ok(()) };
        let (mut pairs, Terms { payload, slice, .. }) = (pairs.into_iter(), self.terms);
        if let Some((sender, receiver)) = pairs.next() {
            (self.outbox, self.inbox) =
                (Some(Outbox::new(sender, payload)?), Some(Inbox::new(receiver, payload)?));
        }
        if let Some((sender, receiver)) = pairs.next() {
            self.channels = [Some(Channel::new(sender, slice)?), Some(Channel::new(receiver, slice)?)];
        }
        self.stage = Stage::Connected;
        self.stir(socket);
        Ok(())
    }

    fn hear(&mut self, socket: &Socket, signalled: bool) -> Result<(), LinkError> {
        if !signalled {
            return Ok(());
        }
        let mut buffer = [0; 4096];
        self.stirred = Instant::now();
        match socket.recv(&mut buffer) {
            Ok(read) => self.heard.extend(&buffer[..read.unwrap_or(0)]),
            Err(_) => {
                (self.hung_up, self.peer_is_ready) = (true, true);
                self.stir(socket);
            }
        }
        while let [kind, low, high, ref rest @ ..] = self.heard[..]
            && let Some(text) = rest.get(..u16::from_le_bytes([low, high]).into()).map(<[u8]>::to_vec)
        {
            self.heard.drain(..3 + text.len());
            match (kind, &mut self.stage) {
                (_, Stage::Failed) => {}
                (NUDGE, _) => self.news |= !std::mem::replace(&mut self.peer_is_ready, true),
                (HANDLES, Stage::Connecting(setup)) => setup.meet(&text)?,
                (FAILED, _) => {
                    return Err(LinkError::Unreachable(String::from_utf8_lossy(&text).into_owned()));
                }
                _ => return Err(LinkError::Malformed("a note that fits no link")),
            }
        }
        Ok(())
    }
}
