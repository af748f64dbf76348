//! How the two ends of a new connection prove that they belong to the job, and agree to keep it.
//!
//! | From | Message |
//! |---|---|
//! | dialler | Hello: who calls whom and for what, a nonce, and a tag |
//! | listener | A nonce, and a tag over both |
//! | dialler | A second tag over both, with the shared memory attached |
//! | listener | A [`Verdict`] |
//!
//! A tag is an HMAC under the job's key. Memory is handed over only after the listener has proved itself.

use std::io::{self, ErrorKind, IoSlice};

use hmac::{KeyInit, Mac};
use oxcl_core::fd::{BorrowedFd, OwnedFd};

use super::Line;
use crate::{MAX_PAYLOAD, Socket, WIRE_VERSION};

pub const NONCE: usize = 16;
pub const TAG: usize = 32;
const FIELDS: usize = 6 * 4 + 8;
pub const HELLO: usize = FIELDS + NONCE + TAG;
const MARK: u32 = u32::from_le_bytes(*b"oxcL");

/// The job's key.
#[derive(Clone)]
pub struct Key(hmac::Hmac<sha2::Sha256>);

/// Which message a tag is for, so that one cannot be replayed as another.
#[derive(Clone, Copy)]
pub enum Purpose {
    Hello,
    Answer,
    Proof,
}

impl Key {
    pub fn new(key: [u8; 32]) -> Self {
        Self(KeyInit::new_from_slice(&key).expect("HMAC takes keys of any length"))
    }

    fn mac(&self, purpose: Purpose, transcript: [&[u8]; 2]) -> impl Mac {
        self.0.clone().chain_update([purpose as u8]).chain_update(transcript[0]).chain_update(transcript[1])
    }

    pub fn sign(&self, purpose: Purpose, transcript: [&[u8]; 2]) -> Vec<u8> {
        self.mac(purpose, transcript).finalize().into_bytes().to_vec()
    }

    pub fn verify(&self, purpose: Purpose, transcript: [&[u8]; 2], tag: &[u8]) -> bool {
        self.mac(purpose, transcript).verify_slice(tag).is_ok()
    }
}

/// What a dialler asks for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Hello {
    pub from: u32,
    pub to: u32,
    pub line: Line,
    /// The size of each buffer of the shared memory that will follow, if any will.
    pub buffer_bytes: Option<usize>,
}

impl Hello {
    pub fn encode(&self, nonce: [u8; NONCE], key: &Key) -> Vec<u8> {
        let buffer_bytes = self.buffer_bytes.unwrap_or(0) as u32;
        let words = [MARK, WIRE_VERSION, self.from, self.to, self.line.lane.into(), buffer_bytes];
        let signed =
            [words.map(u32::to_le_bytes).as_flattened(), &self.line.group.to_le_bytes(), &nonce].concat();
        [&signed[..], &key.sign(Purpose::Hello, [&signed, &[]])].concat()
    }

    pub fn decode(bytes: &[u8], key: &Key) -> Option<Self> {
        let (signed, tag) = bytes.split_at_checked(FIELDS + NONCE)?;
        let word = |at: usize| u32::from_le_bytes(signed.as_chunks().0[at]);
        let buffer_bytes = word(5) as usize;
        let valid = key.verify(Purpose::Hello, [signed, &[]], tag)
            && [word(0), word(1)] == [MARK, WIRE_VERSION]
            && buffer_bytes <= MAX_PAYLOAD;
        valid.then(|| Self {
            from: word(2),
            to: word(3),
            line: Line { lane: word(4) as u16, group: u64::from_le_bytes(signed.as_chunks().0[3]) },
            buffer_bytes: (buffer_bytes > 0).then_some(buffer_bytes),
        })
    }
}

/// The listener's last word.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    Keep = 1,
    /// Both ranks dialled at once, and the listener's own call stands.
    Crossed,
    /// The listener has closed that group.
    Retired,
    /// The listener ran out of something.
    Unable,
}

impl Verdict {
    pub fn decode(byte: u8) -> Option<Self> {
        [Self::Keep, Self::Crossed, Self::Retired, Self::Unable]
            .into_iter()
            .find(|verdict| *verdict as u8 == byte)
    }
}

/// A socket during its handshake. It reads no byte beyond the message expected, since link data follows.
pub struct Greeting {
    pub socket: Socket,
    partial: Vec<u8>,
    pub file: Option<OwnedFd>,
}

impl Greeting {
    pub fn new(socket: Socket) -> Self {
        Self { socket, partial: Vec::new(), file: None }
    }

    /// The next message, once all `len` bytes of it are there.
    pub fn read(&mut self, len: usize) -> io::Result<Option<Vec<u8>>> {
        let mut buffer = [0; HELLO];
        let missing = &mut buffer[..len - self.partial.len()];
        let read = self.socket.recv_with_file(missing, &mut self.file)?.unwrap_or(0);
        self.partial.extend_from_slice(&missing[..read]);
        Ok((self.partial.len() == len).then(|| std::mem::take(&mut self.partial)))
    }

    /// These messages are so short that a connected socket takes them whole.
    pub fn write(&self, message: &[u8], file: Option<BorrowedFd<'_>>) -> io::Result<()> {
        match self.socket.send(&[IoSlice::new(message)], file)? {
            Some(written) if written == message.len() => Ok(()),
            _ => Err(ErrorKind::WriteZero.into()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hello_with_any_byte_changed_or_another_key_is_refused() {
        let key = Key::new([1; 32]);
        let hello =
            Hello { from: 3, to: 9, line: Line { group: u64::MAX - 1, lane: 513 }, buffer_bytes: Some(8192) };
        let bytes = hello.encode([7; NONCE], &key);
        assert_eq!(Hello::decode(&bytes, &key), Some(hello));
        assert_eq!(Hello::decode(&bytes, &Key::new([2; 32])), None);
        for at in 0..HELLO {
            let mut changed = bytes.clone();
            changed[at] ^= 1 << (at % 8);
            assert_eq!(Hello::decode(&changed, &key), None);
            assert_eq!(Hello::decode(&bytes[..at], &key), None);
        }
    }
}
