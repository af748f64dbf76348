//! Rendezvous: ranks swap their cards through a store, and rank 0 decides whether they form a group.
//!
//! The store is used as a queue of numbered tickets. A rank draws one, leaves a note under it and waits for
//! rank 0's reply. Its first note is a knock, which rank 0 answers with a challenge that is new for this
//! group. Only a card that comes with that challenge counts, so nothing that an earlier attempt left behind
//! can be taken for a live rank. The second reply points to the verdict: all the cards, or why there is no
//! group. Rank 0 stays until each rank has read it, because the store may end with rank 0.

mod board;
mod leader;
mod member;
mod tally;

use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::sync::OnceLock;
use std::time::Duration;

use oxcl_core::{Error, Result};

pub(crate) use self::board::report_rival;
use self::board::{Applicant, Board, Failure, Verdict};
use crate::auth::{self, Nonce};
use crate::{Store, launch};

const MAX_CARD: usize = 512 << 10;
const MAX_NAME: usize = 256;
const MAX_REASON: usize = 2000;
/// How long a rank that knows the start-up has failed stays to tell ranks that have yet to come.
const LINGER: Duration = Duration::from_secs(5);

/// What one rank brings to [`join`].
#[derive(Clone)]
pub struct JoinRequest {
    /// This rank.
    pub rank: usize,
    /// How many ranks there are.
    pub world_size: usize,
    /// What the other ranks should know about this one (up to 512 KiB), or why it cannot go on.
    pub card: Result<Vec<u8>, String>,
    /// What all ranks must agree on: a name, a form to compare, and the text to show.
    pub agreed: Vec<(String, String, String)>,
    /// A secret that all ranks must have.
    pub secret: Option<String>,
    /// How long to wait for the others.
    pub timeout: Duration,
    /// Groups with different names form independently of each other. Up to 256 bytes.
    pub name: Option<String>,
    /// Whether the store is ours and serves one fixed set of ranks. Then a rank that finds a group running
    /// without it fails at once, and does not wait for the next.
    pub fixed_ranks: bool,
}

/// A group that has formed.
#[derive(Clone, PartialEq, Eq)]
pub struct Roster {
    /// Each rank's card.
    pub cards: Vec<Vec<u8>>,
    /// A key that is new for this group. With a secret, a reader of the store cannot work it out.
    pub job_key: [u8; 32],
    /// A prefix, ending in a slash, for this group's keys in the store. Whoever sets one deletes it.
    pub prefix: String,
}

impl fmt::Debug for JoinRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("JoinRequest");
        fields.field("rank", &self.rank).field("world_size", &self.world_size).finish_non_exhaustive()
    }
}

impl fmt::Debug for Roster {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Roster");
        fields.field("cards", &self.cards.len()).field("prefix", &self.prefix).finish_non_exhaustive()
    }
}

/// Forms a new group of all ranks, or fails with [`Error::Startup`] naming those at fault.
///
/// Groups of one name on one store form one at a time: all ranks must ask for them in the same order.
pub fn join(store: &dyn Store, request: &JoinRequest) -> Result<Roster> {
    launch::check_rank(request.rank, request.world_size)?;
    if request.name.as_ref().is_some_and(|name| name.len() > MAX_NAME) {
        return Err(Error::invalid(format!("a communicator's name may have up to {MAX_NAME} bytes")));
    }
    let board = Board::new(store, request);
    let card = match &request.card {
        Ok(card) if card.len() > MAX_CARD => {
            Err(format!("its card has {} bytes, and the limit is {MAX_CARD}", card.len()))
        }
        Ok(card) => Ok(card.clone()),
        Err(reason) => Err(reason.chars().take(MAX_REASON).collect()),
    };
    let me = Applicant {
        rank: request.rank,
        world_size: request.world_size,
        nonce: auth::nonce()?,
        process: this_process(),
        card,
        agreed: request.agreed.clone(),
    };
    let outcome = match (request.world_size, request.rank) {
        (1, _) => Ok((me.nonce, tally::Tally::new(me.clone()).verdict(request.timeout))),
        (_, 0) => leader::lead(&board, &me, request.timeout),
        _ => member::apply(&board, &me, request.timeout, request.fixed_ranks),
    };
    // This rank's own trouble says more than whatever kept it from telling the others.
    let (challenge, verdict): (Nonce, Verdict) = outcome.map_err(|error| match &me.card {
        Err(reason) => Failure::cannot_go_on(vec![me.rank], reason).into(),
        Ok(_) => error,
    })?;
    Ok(Roster {
        cards: verdict?,
        job_key: board.job_key(&challenge),
        prefix: format!("oxcl/group/{}/", auth::hex(&challenge)),
    })
}

/// Tells this process from all others, on any host.
pub(crate) fn this_process() -> u64 {
    static SEED: OnceLock<RandomState> = OnceLock::new();
    SEED.get_or_init(RandomState::new).hash_one(std::process::id())
}

#[doc(hidden)]
impl From<Failure> for Error {
    fn from(Failure { message, ranks }: Failure) -> Self {
        Self::Startup { message, ranks }
    }
}
