//! Makes the plugin's connections for one link, without blocking.

use std::time::Instant;

use super::Terms;
use super::accept::Acceptor;
use super::comm::{Comm, Handle, Listener};
use crate::LinkError;

/// One connection in each direction, in the making.
struct Pair {
    listener: Option<Acceptor>,
    receiver: Option<Comm>,
    /// The peer's handle. It does not move, since the plugin may point into it.
    theirs: Box<Handle>,
    sender: Option<Comm>,
}

pub(super) struct Setup {
    pairs: Vec<Pair>,
    /// When the peer's handles came.
    since: Option<Instant>,
}

impl Setup {
    /// Listens for `count` connections. The peer needs the bytes.
    pub fn listen(terms: &Terms, count: usize) -> Result<(Self, Vec<u8>), LinkError> {
        let (mut pairs, mut handles) = (Vec::new(), Vec::new());
        for _ in 0..count {
            let (listener, handle) = Listener::new(terms.nic)?;
            handles.extend(handle.0);
            pairs.push(Pair {
                listener: Some(Acceptor::new(terms.nic, listener)),
                receiver: None,
                theirs: Box::new(Handle([0; 128])),
                sender: None,
            });
        }
        Ok((Self { pairs, since: None }, handles))
    }

    /// Takes the peer's bytes.
    pub fn meet(&mut self, handles: &[u8]) -> Result<(), LinkError> {
        let (handles, rest) = handles.as_chunks();
        if handles.len() != self.pairs.len() || !rest.is_empty() || self.since.is_some() {
            return Err(LinkError::Malformed("handles that fit no link"));
        }
        self.pairs.iter_mut().zip(handles).for_each(|(pair, handle)| pair.theirs.0 = *handle);
        self.since = Some(Instant::now());
        Ok(())
    }

    /// Tries every connection that is missing, since one may wait for another. Gives each pair's sender and
    /// receiver once all are there.
    pub fn advance(&mut self, terms: &Terms) -> Result<Option<Vec<(Comm, Comm)>>, LinkError> {
        let Some(since) = self.since else { return Ok(None) };
        for pair in &mut self.pairs {
            if pair.sender.is_none() {
                pair.sender = Comm::connect(terms, &mut pair.theirs)?;
            }
            if let Some(receiver) = pair.listener.as_mut().map(Acceptor::accept).transpose()?.flatten() {
                (pair.listener, pair.receiver) = (None, Some(receiver));
            }
        }
        if self.pairs.iter().all(|pair| pair.sender.is_some() && pair.receiver.is_some()) {
            return Ok(self.pairs.drain(..).map(|pair| pair.sender.zip(pair.receiver)).collect());
        }
        if since.elapsed() > terms.patience {
            let how = format!("it has not connected to a peer in {:?}", terms.patience);
            return Err(terms.nic.net.plugin.failing(how).into());
        }
        Ok(None)
    }
}
