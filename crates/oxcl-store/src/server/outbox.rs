//! Replies that a client has yet to take. Long values are shared, so a thousand readers cost one copy.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Write};
use std::sync::Arc;

const WORTH_SHARING: usize = 512;

#[derive(Default)]
pub struct Outbox {
    pieces: VecDeque<Arc<Vec<u8>>>,
    /// How much of the first piece has gone.
    sent: usize,
    /// What follows the pieces.
    tail: Vec<u8>,
    copied: usize,
}

impl Outbox {
    pub fn raw(&mut self, bytes: &[u8]) {
        self.copied += bytes.len();
        self.tail.extend_from_slice(bytes);
    }

    pub fn count(&mut self, count: usize) {
        self.raw(&(count as u64).to_le_bytes());
    }

    pub fn bytes(&mut self, bytes: &[u8]) {
        self.count(bytes.len());
        self.raw(bytes);
    }

    pub fn shared(&mut self, value: &Arc<Vec<u8>>) {
        if value.len() < WORTH_SHARING {
            return self.bytes(value);
        }
        self.count(value.len());
        self.seal();
        self.pieces.push_back(value.clone());
    }

    /// The bytes copied in since it was last empty.
    pub fn copied(&self) -> usize {
        self.copied
    }

    fn seal(&mut self) {
        if !self.tail.is_empty() {
            self.pieces.push_back(Arc::new(std::mem::take(&mut self.tail)));
        }
    }

    /// Writes what `to` will take, and says whether that was everything.
    pub fn flush(&mut self, mut to: impl Write) -> io::Result<bool> {
        self.seal();
        while let Some(piece) = self.pieces.front() {
            match to.write(&piece[self.sent..]) {
                Ok(0) => return Err(ErrorKind::WriteZero.into()),
                Ok(sent) => self.sent += sent,
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(false),
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
            if self.sent == piece.len() {
                self.pieces.pop_front();
                self.sent = 0;
            }
        }
        self.copied = 0;
        Ok(true)
    }
}
