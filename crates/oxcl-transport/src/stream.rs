//! A link over a stream socket.
//!
//! A frame is a mark (4 bytes), the payload's length (4), the header (24) and the payload, little-endian.

use std::io::{self, ErrorKind, IoSlice};

use oxcl_core::{Error, Protocol, Transport};

use crate::pace::{Pace, Samples};
use crate::{Header, Interest, Link, LinkError, MAX_PAYLOAD, Message, Socket};

const PREFIX: usize = 32;
const MARK: [u8; 4] = *b"oxcl";
/// Messages are gathered up to this size, so that a round of small ones costs one system call.
const BATCH: usize = 8 << 10;

fn encode(header: Header, len: usize) -> [u8; PREFIX] {
    let mut prefix = [0; PREFIX];
    prefix[..4].copy_from_slice(&MARK);
    prefix[4..8].copy_from_slice(&(len as u32).to_le_bytes());
    prefix[8..].copy_from_slice(header.map(u64::to_le_bytes).as_flattened());
    prefix
}

fn decode(prefix: &[u8; PREFIX]) -> Result<(Header, usize), LinkError> {
    let words = prefix.as_chunks().0;
    let [first, header @ ..]: [u64; 4] = std::array::from_fn(|at| u64::from_le_bytes(words[at]));
    match (first >> 32) as usize {
        _ if prefix[..4] != MARK => Err(LinkError::Malformed("bytes that are not a frame")),
        len if len > MAX_PAYLOAD => Err(LinkError::Malformed("a frame longer than the limit")),
        len => Ok((header, len)),
    }
}

/// What a socket's error says about its link.
pub(crate) fn classify(error: &io::Error) -> LinkError {
    match error.kind() {
        ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => LinkError::Closed,
        _ if Socket::is_shortage(error) => Error::system("use a socket", error).into(),
        _ => LinkError::Unreachable(error.to_string()),
    }
}

fn make_room(buffer: &mut Vec<u8>, len: usize) -> Result<(), LinkError> {
    let refused = |_| Error::out_of_memory("a socket's buffer", len).into();
    buffer.try_reserve_exact(len.saturating_sub(buffer.len())).map_err(refused)
}

pub(crate) struct StreamLink {
    socket: Socket,
    /// `outgoing[sent..]` is taken from the caller, but not yet by the socket.
    outgoing: Vec<u8>,
    sent: usize,
    /// `incoming[start..end]` has arrived and is not released.
    incoming: Vec<u8>,
    start: usize,
    end: usize,
    /// The length of the frame that `peek` returned.
    peeked: usize,
    waiting: Interest,
    /// Whether the last send found no room. A flush may make some before the caller sleeps.
    refused: bool,
    pace: Pace,
}

impl StreamLink {
    pub fn new(socket: Socket) -> Self {
        let waiting = Interest::default();
        Self {
            socket,
            outgoing: Vec::new(),
            sent: 0,
            incoming: Vec::new(),
            start: 0,
            end: 0,
            peeked: 0,
            waiting,
            refused: false,
            pace: Pace::default(),
        }
    }

    /// Writes the backlog and then `parts`, and keeps whatever the socket does not take.
    fn write(&mut self, parts: [&[u8]; 2]) -> Result<(), LinkError> {
        let backlog = &self.outgoing[self.sent..];
        let slices = [backlog, parts[0], parts[1]].map(IoSlice::new);
        let written = self.socket.send(&slices, None).map_err(|error| classify(&error))?.unwrap_or(0);
        let mut beyond = written.saturating_sub(backlog.len());
        self.sent += written - beyond;
        if self.sent == self.outgoing.len() {
            self.outgoing.clear();
            self.sent = 0;
        }
        for part in parts {
            let taken = beyond.min(part.len());
            beyond -= taken;
            self.keep(&part[taken..])?;
        }
        self.waiting.write = !self.outgoing.is_empty();
        Ok(())
    }

    fn keep(&mut self, bytes: &[u8]) -> Result<(), LinkError> {
        if !bytes.is_empty() {
            let len = BATCH.max(self.outgoing.len() + bytes.len());
            make_room(&mut self.outgoing, len)?;
            self.outgoing.extend_from_slice(bytes);
        }
        Ok(())
    }

    /// Reads until `len` unreleased bytes are there, or the socket is dry.
    fn fill(&mut self, len: usize) -> Result<bool, LinkError> {
        while self.end - self.start < len {
            // Little is read past the frame, because that part has to be moved to the front later.
            let window = BATCH.max(len + PREFIX);
            if self.start > 0 {
                self.incoming.copy_within(self.start..self.end, 0);
                (self.start, self.end) = (0, self.end - self.start);
            }
            if self.incoming.len() < window {
                make_room(&mut self.incoming, window)?;
                self.incoming.resize(window, 0);
            }
            match self.socket.recv(&mut self.incoming[self.end..window]).map_err(|error| classify(&error))? {
                Some(read) => self.end += read,
                None => return Ok(false),
            }
        }
        Ok(true)
    }
}

impl Link for StreamLink {
    fn transport(&self) -> Transport {
        Transport::Tcp
    }

    fn try_send(&mut self, header: Header, payload: &[u8], _: Protocol) -> Result<bool, LinkError> {
        self.refused = self.waiting.write && !self.flush()?;
        if self.refused {
            return Ok(false);
        }
        let prefix = encode(header, payload.len());
        if self.outgoing.len() + PREFIX + payload.len() <= BATCH {
            self.keep(&prefix)?;
            self.keep(payload)?;
        } else {
            self.pace.sending(&self.socket, payload.len());
            self.write([&prefix, payload])?;
        }
        Ok(true)
    }

    fn peek(&mut self) -> Result<Option<Message<'_>>, LinkError> {
        self.waiting.read = true;
        if !self.fill(PREFIX)? {
            self.pace.absent();
            return Ok(None);
        }
        let (header, len) = decode(&self.incoming[self.start..].as_chunks().0[0])?;
        if !self.fill(PREFIX + len)? {
            self.pace.partial(len);
            return Ok(None);
        }
        self.pace.whole(len);
        (self.waiting.read, self.peeked) = (false, PREFIX + len);
        Ok(Some(Message::new(header, &self.incoming[self.start + PREFIX..][..len])))
    }

    fn release(&mut self) {
        self.start += std::mem::take(&mut self.peeked);
    }

    fn flush(&mut self) -> Result<bool, LinkError> {
        if !self.outgoing.is_empty() {
            self.write([&[], &[]])?;
        }
        Ok(self.outgoing.is_empty())
    }

    fn arm(&mut self) -> Option<Interest> {
        let has_room = !self.waiting.write && std::mem::take(&mut self.refused);
        (!has_room).then_some(self.waiting)
    }

    fn disarm(&mut self, _: bool) {}

    fn socket(&self) -> &Socket {
        &self.socket
    }

    fn pace(&self) -> Option<Samples> {
        Some(self.pace.samples.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_prefix_is_refused_or_stays_within_the_limit() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut refused = 0;
        for _ in 0..20_000 {
            let (header, len) = ([random.u64(..), 1, 2], random.usize(..=MAX_PAYLOAD));
            let mut prefix = encode(header, len);
            assert_eq!(decode(&prefix).unwrap(), (header, len));
            prefix[random.usize(..PREFIX)] = random.u8(..);
            match decode(&prefix) {
                Ok((_, len)) => assert!(len <= MAX_PAYLOAD && prefix[..4] == MARK),
                Err(_) => refused += 1,
            }
        }
        assert!(refused > 2_000);
    }
}
