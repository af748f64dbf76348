//! The links of one lane, by peer, and sleeping on several links at once.

use std::sync::Arc;
use std::time::Duration;

use crate::os::PollSet;
use crate::{Connection, Doorbell, Interest, Lane, Link, LinkError, Peers, Port, ShmLink};

type Opened = Result<Box<dyn Link>, Box<LinkError>>;

/// The links of one lane. They open on first use.
pub struct Links {
    port: Port,
    by_peer: Vec<Option<Opened>>,
    /// The peers that have, or had, a link, in order of arrival.
    known: Vec<usize>,
}

impl Links {
    /// Takes charge of a lane. `doorbell` rings when [`Links::collect`] has something to do.
    pub fn new(peers: &Peers, lane: Lane, doorbell: Arc<Doorbell>) -> Self {
        let by_peer = std::iter::repeat_with(|| None).take(peers.size()).collect();
        Self { port: peers.port(lane, doorbell), by_peer, known: Vec::new() }
    }

    /// Starts to open the link to `peer`, if that has not been done.
    pub fn request(&self, peer: usize) {
        if self.by_peer[peer].is_none() {
            self.port.request(peer);
        }
    }

    /// Takes in the links that have opened or failed to, whichever side asked for them.
    pub fn collect(&mut self) {
        for (peer, outcome) in self.port.arrivals() {
            self.by_peer[peer] = Some(outcome.map(Connection::into_link).map_err(Box::new));
            self.known.push(peer);
            if let Some(Ok(link)) = &self.by_peer[peer]
                && let Some(samples) = link.pace()
            {
                self.port.paces().add(peer, samples);
            }
        }
    }

    /// The peers that [`Links::collect`] has heard of so far.
    pub fn known(&self) -> &[usize] {
        &self.known
    }

    /// The link to `peer`, or `None` while it is not open yet.
    #[inline(always)]
    pub fn get(&mut self, peer: usize) -> Result<Option<&mut dyn Link>, LinkError> {
        match &mut self.by_peer[peer] {
            Some(Ok(link)) => Ok(Some(&mut **link)),
            Some(Err(error)) => Err(copy(error)),
            None => Ok(None),
        }
    }

    /// The link to `peer`, if it is open and runs over shared memory.
    #[inline(always)]
    pub fn shared(&mut self, peer: usize) -> Option<&mut ShmLink> {
        self.by_peer.get_mut(peer)?.as_mut()?.as_mut().ok()?.as_shared()
    }

    /// Closes the link to `peer`, which fails with `error` from now on.
    pub fn close(&mut self, peer: usize, error: LinkError) {
        self.by_peer[peer] = Some(Err(Box::new(error)));
    }

    /// The open links to the peers that `wanted` picks.
    pub fn open(&mut self, wanted: impl Fn(usize) -> bool) -> impl Iterator<Item = &mut Box<dyn Link>> {
        let all = self.by_peer.iter_mut().enumerate();
        all.filter_map(move |(peer, link)| link.as_mut()?.as_mut().ok().filter(|_| wanted(peer)))
    }
}

#[cold]
fn copy(error: &LinkError) -> LinkError {
    error.clone()
}

/// Sleeps until a link can do what it last could not, `doorbell` rings, or `timeout` passes. It may end sooner.
pub fn sleep<'a>(
    links: impl Iterator<Item = &'a mut Box<dyn Link>>,
    doorbell: &Doorbell,
    mut timeout: Duration,
) {
    let mut armed = smallvec::SmallVec::<[_; 32]>::new();
    for link in links {
        match link.arm() {
            Some(interest) if interest == Interest::default() => {}
            Some(interest) => armed.push((link, interest)),
            None => {
                link.disarm(false);
                timeout = Duration::ZERO;
            }
        }
    }
    let mut sockets = PollSet::new(doorbell);
    for (link, interest) in &armed {
        match link.doorbell() {
            Some(doorbell) => sockets.add_doorbell(doorbell),
            None => sockets.add(link.socket(), *interest),
        }
    }
    let signalled = sockets.wait(timeout);
    for ((link, _), signalled) in armed.iter_mut().zip(signalled) {
        link.disarm(signalled);
    }
}
