//! The keys and messages of a rendezvous, and how the messages are signed.

use std::time::Duration;

use oxcl_core::{Ranks, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::JoinRequest;
use crate::Store;
use crate::auth::{Nonce, Secret, Tag, hex};
use crate::server::PRESENCE;
use crate::store::{failure, in_time};

/// Part of every signature, so that ranks whose messages differ in form take each other for strangers.
const FORMAT: &[u8] = b"rendezvous 1";
const KEYS: &str = "oxcl/join/";
const TICKETS: &str = "tickets";
const BOOKMARK: &str = "bookmark";
/// Set by a second rank 0, which found the port taken.
const RIVAL: &str = "rival";
const CHUNK: usize = 1 << 20;
/// The wait for a key that is known to be there. To PyTorch, zero would mean for ever.
const BRIEF: Duration = Duration::from_millis(100);

pub type Ticket = u64;
pub type Verdict = Result<Vec<Vec<u8>>, Failure>;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Applicant {
    pub rank: usize,
    pub world_size: usize,
    pub nonce: Nonce,
    pub process: u64,
    pub card: Result<Vec<u8>, String>,
    pub agreed: Vec<(String, String, String)>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Note {
    Knock {
        process: u64,
    },
    Apply {
        challenge: Nonce,
        applicant: Applicant,
    },
    /// The sender's timeout has run out, and it wants to know who is missing.
    GiveUp {
        challenge: Nonce,
        waited: Duration,
    },
    /// A rank 0 serves the tickets after this one.
    Lead,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    Challenge(Nonce),
    /// `to` is the applicant's nonce, so that an old reply cannot be passed off as new.
    Verdict {
        to: Nonce,
        published: Published,
    },
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Published {
    chunks: usize,
    digest: Tag,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Failure {
    pub message: String,
    pub ranks: Vec<usize>,
}

impl Failure {
    pub fn cannot_go_on(ranks: Vec<usize>, reason: &str) -> Self {
        Self { message: format!("{} cannot go on: {reason}", Ranks(&ranks)), ranks }
    }

    pub fn duplicate(ranks: Vec<usize>) -> Self {
        Self {
            message: format!("duplicate {}: each rank must be started exactly once", Ranks(&ranks)),
            ranks,
        }
    }
}

/// What one rank 0 leaves for the next. It is not signed, since the next may have another secret.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Bookmark {
    /// The last ticket whose keys are deleted, and the last up to which all have had their reply.
    pub swept: Ticket,
    pub served: Ticket,
    /// Each rank's process in the last group that formed.
    pub processes: Vec<u64>,
    /// Why the last attempt failed, if it did.
    pub failure: Option<String>,
}

/// A message as it was found.
#[derive(Debug)]
pub enum Found<T> {
    /// With its sender's rank.
    Signed(usize, T),
    /// Not signed with our secret. The rank is only a claim.
    Foreign(Option<usize>),
}

/// The keys of a ticket.
#[derive(Debug, Clone, Copy)]
pub enum Slot {
    Note,
    Reply,
    /// Set when the ticket's holder needs the store no more.
    Done,
}

impl Slot {
    fn key(self, ticket: Ticket) -> String {
        let name = match self {
            Self::Note => "note",
            Self::Reply => "reply",
            Self::Done => "done",
        };
        format!("{ticket}/{name}")
    }
}

/// Every group uses the same keys, so the store holds one verdict however many have formed.
fn chunk_key(index: usize) -> String {
    format!("verdict/{index}")
}

fn encode(message: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(message).expect("plain data encodes")
}

/// Tells the rank 0 that serves `store` of a second one. False, with nothing written, if no rank 0 does.
pub fn report_rival(store: &dyn Store) -> Result<bool> {
    let led = store.check(&[&format!("{KEYS}{TICKETS}")])?;
    if led {
        store.set(&format!("{KEYS}{RIVAL}"), b"1")?;
    }
    Ok(led)
}

/// The store, as one rank uses it for a rendezvous.
pub struct Board<'a> {
    pub store: &'a dyn Store,
    secret: Secret,
    rank: u32,
    prefix: String,
}

impl<'a> Board<'a> {
    pub fn new(store: &'a dyn Store, request: &JoinRequest) -> Self {
        let secret = Secret::new(request.secret.as_deref().unwrap_or_default());
        // In hexadecimal, so that no name leads to the keys of another.
        let name = request.name.as_ref().map(|name| format!("named/{}/", hex(name.as_bytes())));
        Self { store, secret, rank: request.rank as u32, prefix: KEYS.to_owned() + &name.unwrap_or_default() }
    }

    fn key(&self, name: &str) -> String {
        [&self.prefix, name].concat()
    }

    /// On our own server, shows that `process` is there for as long as it keeps the store open.
    pub fn say_present(&self, process: u64) -> Result<()> {
        self.store.set(&format!("{PRESENCE}{process:x}"), b"")
    }

    pub fn is_present(&self, process: u64) -> Result<bool> {
        self.store.check(&[&format!("{PRESENCE}{process:x}")])
    }

    pub fn has_rival(&self) -> Result<bool> {
        self.store.check(&[&self.key(RIVAL)])
    }

    pub fn forget_rival(&self) -> Result<()> {
        self.store.delete(&self.key(RIVAL)).map(drop)
    }

    pub fn job_key(&self, challenge: &Nonce) -> Tag {
        self.secret.tag(&[b"job key", challenge])
    }

    fn tickets(&self, draw: i64) -> Result<Ticket> {
        let key = self.key(TICKETS);
        let count = self.store.add(&key, draw)?;
        Ticket::try_from(count).map_err(|_| failure(format!("something else has set {key} to {count}")))
    }

    pub fn last_ticket(&self) -> Result<Ticket> {
        self.tickets(0)
    }

    /// Draws a ticket, and leaves `note` under it.
    pub fn post(&self, note: &Note) -> Result<Ticket> {
        let ticket = self.tickets(1)?;
        self.write(Slot::Note, ticket, note)?;
        Ok(ticket)
    }

    /// A message is its tag, its sender's rank and its body. The first two never change form.
    pub fn write(&self, slot: Slot, ticket: Ticket, message: &impl Serialize) -> Result<()> {
        let (key, rank, body) = (self.key(&slot.key(ticket)), self.rank.to_le_bytes(), encode(message));
        let tag = self.secret.tag(&[FORMAT, key.as_bytes(), &rank, &body]);
        self.store.set(&key, &[&tag[..], &rank, &body].concat())
    }

    pub fn read<T: DeserializeOwned>(
        &self,
        slot: Slot,
        ticket: Ticket,
        wait: Duration,
    ) -> Result<Option<Found<T>>> {
        let key = self.key(&slot.key(ticket));
        Ok(self.fetch(&key, wait)?.map(|bytes| {
            let parts =
                bytes.split_at_checked(32).and_then(|(tag, rest)| Some((tag, rest.split_first_chunk()?)));
            let Some((tag, (rank, body))) = parts else { return Found::Foreign(None) };
            let signed = self.secret.verify(&[FORMAT, key.as_bytes(), rank, body], tag);
            let rank = u32::from_le_bytes(*rank) as usize;
            match signed.then(|| postcard::from_bytes(body)) {
                Some(Ok(message)) => Found::Signed(rank, message),
                _ => Found::Foreign(Some(rank)),
            }
        }))
    }

    /// With a `wait` of zero, only looks.
    pub fn fetch(&self, key: &str, wait: Duration) -> Result<Option<Vec<u8>>> {
        if wait < Duration::from_millis(1) {
            return if self.store.check(&[key])? { in_time(self.store.get(key, BRIEF)) } else { Ok(None) };
        }
        in_time(self.store.get(key, wait))
    }

    /// The store may end as soon as this is set, so a failure to confirm it means nothing.
    pub fn say_done(&self, ticket: Ticket) {
        _ = self.store.set(&self.key(&Slot::Done.key(ticket)), b"1");
    }

    pub fn is_done(&self, ticket: Ticket, wait: Duration) -> bool {
        matches!(self.fetch(&self.key(&Slot::Done.key(ticket)), wait), Ok(Some(_)))
    }

    pub fn sweep(&self, ticket: Ticket) -> Result<()> {
        [Slot::Note, Slot::Reply, Slot::Done]
            .iter()
            .try_for_each(|slot| self.store.delete(&self.key(&slot.key(ticket))).map(drop))
    }

    pub fn bookmark(&self) -> Result<Bookmark> {
        let bytes = self.fetch(&self.key(BOOKMARK), Duration::ZERO)?.unwrap_or_default();
        Ok(postcard::from_bytes(&bytes).unwrap_or_default())
    }

    pub fn set_bookmark(&self, bookmark: &Bookmark) -> Result<()> {
        self.store.set(&self.key(BOOKMARK), &encode(bookmark))
    }

    /// `leader` is rank 0's ticket.
    pub fn publish(&self, leader: Ticket, verdict: &Verdict) -> Result<Published> {
        let bytes = encode(&(leader, verdict));
        for (index, chunk) in bytes.chunks(CHUNK).enumerate() {
            self.store.set(&self.key(&chunk_key(index)), chunk)?;
        }
        Ok(Published { chunks: bytes.len().div_ceil(CHUNK), digest: Sha256::digest(&bytes).into() })
    }

    /// What was published, unless something has replaced it.
    pub fn collect(&self, published: Published) -> Result<Option<(Ticket, Verdict)>> {
        let mut bytes = Vec::new();
        for index in 0..published.chunks {
            let Some(chunk) = self.fetch(&self.key(&chunk_key(index)), BRIEF)? else { return Ok(None) };
            bytes.extend(chunk);
        }
        let intact = Sha256::digest(&bytes)[..] == published.digest;
        Ok(intact.then(|| postcard::from_bytes(&bytes).ok()).flatten())
    }
}
