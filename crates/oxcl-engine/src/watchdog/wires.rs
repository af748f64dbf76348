//! The watchdog's links, and what their ends and silences mean.
//!
//! A link that ends without a goodbye is dialled once more. A refusal proves the death, and an answer replaces
//! a link that was only cut. Once the new link has spoken, the same goes for it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use oxcl_core::{Cause, Protocol};
use oxcl_transport::{Doorbell, Lane, Link, LinkError, Peers, Port};
use serde::{Deserialize, Serialize};

use super::facts::{Board, Fact, Fate};
use super::position::Position;

/// How long the second call may go unanswered, before the rank is taken for lost.
const REDIAL: Duration = Duration::from_millis(500);
const DAMAGED: LinkError = LinkError::Malformed("a watchdog message that cannot be read");

/// A sign of life.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Pulse {
    pub position: Position,
    /// Whether the rank will make no more calls, and waits to hear where its neighbours are.
    pub closing: bool,
}

#[derive(Serialize, Deserialize)]
enum Message<P, F> {
    Pulse(P),
    Fact(F),
}

/// What has come in, other than facts.
pub(super) enum Event {
    Pulse(usize, Pulse),
    Trouble(Cause),
}

#[derive(Default)]
enum State {
    #[default]
    Dialling,
    Open(Box<dyn Link>),
    Ended,
}

#[derive(Default)]
struct Wire {
    state: State,
    /// How many links it had before this one.
    generation: u8,
    /// Since when it has been on a later link that has yet to speak.
    again: Option<Duration>,
    spoke: bool,
    /// When it last spoke, or else was first wanted.
    heard: Duration,
    /// How much of the log it has been sent.
    told: usize,
    pulse_due: bool,
    /// Whether nothing more is read from it.
    ignored: bool,
}

fn send(link: &mut dyn Link, message: Message<&Pulse, &Fact>) -> bool {
    // Only reading says how a link has ended, because the peer's last words may still be in it.
    let sent = postcard::to_stdvec(&message).map(|bytes| link.try_send([0; 3], &bytes, Protocol::Simple));
    matches!(sent, Ok(Ok(true)))
}

fn receive(link: &mut dyn Link) -> Result<Option<Message<Pulse, Fact>>, LinkError> {
    let Some(bytes) = link.peek()?.map(|message| message.to_vec()) else { return Ok(None) };
    link.release();
    postcard::from_bytes(&bytes).map(Some).map_err(|_| DAMAGED)
}

pub(super) struct Wires {
    rank: usize,
    /// Whether a rank may take any time to make this communicator.
    patient: bool,
    peers: Peers,
    doorbell: Arc<Doorbell>,
    /// By generation, up to the one after the latest in use.
    ports: Vec<Port>,
    by_peer: BTreeMap<usize, Wire>,
}

impl Wires {
    pub fn new(peers: &Peers, doorbell: &Arc<Doorbell>) -> Self {
        Self {
            rank: peers.rank(),
            patient: peers.is_subgroup(),
            peers: peers.clone(),
            doorbell: doorbell.clone(),
            ports: [Lane::Watch, Lane::WatchAgain(1)].map(|lane| peers.port(lane, doorbell.clone())).into(),
            by_peer: BTreeMap::new(),
        }
    }

    /// Dials `peer`, unless that has been done.
    pub fn want(&mut self, peer: usize, now: Duration) {
        if peer != self.rank {
            self.by_peer.entry(peer).or_insert_with(|| {
                self.ports[0].request(peer);
                Wire { heard: now, ..Wire::default() }
            });
        }
    }

    /// Reads until every link is dry, so that no rank acts on news of a peer before that peer's own words.
    pub fn read(
        &mut self,
        board: &mut Board,
        now: Duration,
        ignores: impl Fn(&Board, usize) -> bool,
    ) -> Vec<Event> {
        let (mut events, mut ends) = (Vec::new(), Vec::new());
        self.take_arrivals(now, &mut ends);
        let mut more = true;
        while std::mem::take(&mut more) {
            for (&peer, wire) in &mut self.by_peer {
                wire.ignored |= ignores(board, peer);
                while let (State::Open(link), false) = (&mut wire.state, wire.ignored) {
                    match receive(&mut **link) {
                        Ok(None) => break,
                        Ok(Some(Message::Pulse(pulse))) => events.push(Event::Pulse(peer, pulse)),
                        Ok(Some(Message::Fact(fact))) if board.admits(&fact) => board.learn(fact),
                        other => {
                            wire.state = State::Ended;
                            ends.push((peer, other.err().unwrap_or(DAMAGED), true));
                            break;
                        }
                    }
                    (wire.spoke, wire.heard, wire.again, more) = (true, now, None, true);
                }
            }
        }
        for (peer, error, was_open) in ends {
            events.extend(self.explain(peer, error, was_open, board, now).map(Event::Trouble));
        }
        for (&peer, wire) in &self.by_peer {
            if matches!(wire.state, State::Dialling) && wire.again.is_some_and(|since| now - since >= REDIAL)
            {
                board.learn(Fact::Gone(peer, Fate::Lost));
            }
        }
        events
    }

    fn take_arrivals(&mut self, now: Duration, ends: &mut Vec<(usize, LinkError, bool)>) {
        for (port, generation) in self.ports.iter().zip(0..=u8::MAX) {
            for (peer, outcome) in port.arrivals() {
                let wire = self.by_peer.entry(peer).or_insert_with(|| Wire { heard: now, ..Wire::default() });
                if generation > wire.generation {
                    (wire.generation, wire.again) = (generation, Some(now));
                } else if generation < wire.generation {
                    continue;
                }
                (wire.told, wire.pulse_due) = (0, true);
                wire.state = match outcome {
                    Ok(connection) => State::Open(connection.into_link()),
                    Err(error) => {
                        ends.push((peer, error, false));
                        State::Ended
                    }
                };
            }
        }
        let next = self.by_peer.values().map(|wire| wire.generation).max().unwrap_or(0).saturating_add(1);
        if usize::from(next) == self.ports.len() {
            self.ports.push(self.peers.port(Lane::WatchAgain(next), self.doorbell.clone()));
        }
    }

    /// Finds out what the end of a link means. Returns a suspicion, if it is not that its peer is gone.
    fn explain(
        &mut self,
        peer: usize,
        error: LinkError,
        was_open: bool,
        board: &mut Board,
        now: Duration,
    ) -> Option<Cause> {
        let wire = self.by_peer.get_mut(&peer)?;
        if board.gone.get(&peer).is_some_and(|fate| matches!(fate, Fate::Died | Fate::Left { .. })) {
            return None;
        }
        let redial = was_open && wire.again.is_none() && wire.generation < u8::MAX;
        let fate = match error {
            LinkError::Closed | LinkError::Unreachable(_) if redial => {
                (wire.state, wire.again) = (State::Dialling, Some(now));
                wire.generation += 1;
                self.ports[usize::from(wire.generation)].request(peer);
                return None;
            }
            LinkError::Retired => Fate::Retired,
            LinkError::Closed if !wire.spoke => Fate::Vanished,
            LinkError::Closed if !was_open => Fate::Died,
            LinkError::Closed | LinkError::Unreachable(_) if wire.generation > 0 => Fate::Lost,
            error => return Some(error.blame(self.rank, peer)),
        };
        board.learn(Fact::Gone(peer, fate));
        None
    }

    /// Has the next [`Wires::write`] send a pulse to `peer`, or to all.
    pub fn pulse(&mut self, peer: Option<usize>) {
        let wires = self.by_peer.iter_mut().filter(|(other, _)| peer.is_none_or(|peer| peer == **other));
        wires.for_each(|(_, wire)| wire.pulse_due = true);
    }

    /// Sends `peer` a pulse, ahead of any news.
    pub fn tell(&mut self, peer: usize, pulse: &Pulse) {
        if let Some(Wire { state: State::Open(link), .. }) = self.by_peer.get_mut(&peer) {
            _ = send(&mut **link, Message::Pulse(pulse)) && link.flush().is_ok();
        }
    }

    /// Sends what is due, and the whole log if any of it is `urgent`. True if nothing is left to wait for.
    pub fn write(&mut self, log: &[Fact], urgent: usize, pulse: &Pulse) -> bool {
        let mut done = true;
        for wire in self.by_peer.values_mut() {
            let State::Open(link) = &mut wire.state else {
                done &= matches!(wire.state, State::Ended) || wire.ignored;
                continue;
            };
            if wire.pulse_due || wire.told < urgent {
                while log.get(wire.told).is_some_and(|fact| send(&mut **link, Message::Fact(fact))) {
                    wire.told += 1;
                }
                wire.pulse_due = wire.pulse_due && !send(&mut **link, Message::Pulse(pulse));
            }
            done &= link.flush().unwrap_or(true) || wire.ignored;
        }
        done
    }

    /// Whether the process of `peer` has answered, but may not have made this communicator.
    pub fn is_unmade(&self, peer: usize) -> bool {
        let unmade = |wire: &Wire| matches!(wire.state, State::Open(_)) && !wire.spoke;
        self.patient && self.by_peer.get(&peer).is_some_and(unmade)
    }

    /// The ranks that are present, and that this one has a link to or is dialling.
    pub fn neighbours<'a>(&'a self, board: &'a Board) -> impl Iterator<Item = usize> + 'a {
        self.by_peer.keys().copied().filter(|&peer| board.is_present(peer))
    }

    /// The neighbours that have said nothing since `since`.
    pub fn silent(&self, board: &Board, since: Duration) -> Vec<usize> {
        self.neighbours(board)
            .filter(|&peer| self.by_peer[&peer].heard < since && !self.is_unmade(peer))
            .collect()
    }

    /// Ends this side of each link that has spoken, and waits for its peer to have read that far.
    pub fn hang_up(self, deadline: Instant) {
        let links = self.by_peer.into_values().filter_map(|wire| match wire.state {
            State::Open(link) if wire.spoke && !wire.ignored => Some(link),
            _ => None,
        });
        let mut links: Vec<_> = links.inspect(|link| link.socket().stop_sending()).collect();
        while let Some(left) = deadline.checked_duration_since(Instant::now()) {
            links.retain_mut(|link| {
                std::iter::from_fn(|| receive(&mut **link).transpose()).all(|it| it.is_ok())
            });
            if links.is_empty() {
                break;
            }
            oxcl_transport::sleep(links.iter_mut(), &self.doorbell, left);
        }
    }

    pub fn sleep(&mut self, doorbell: &Doorbell, timeout: Duration) {
        let links = self.by_peer.values_mut().filter_map(|wire| match &mut wire.state {
            State::Open(link) if !wire.ignored => Some(link),
            _ => None,
        });
        oxcl_transport::sleep(links, doorbell, timeout);
    }
}
