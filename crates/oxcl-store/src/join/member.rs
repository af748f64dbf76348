//! A rendezvous as the ranks other than 0 see it.

use std::time::Duration;

use oxcl_core::{Error, Result};

use super::LINGER;
use super::board::{Applicant, Board, Failure, Found, Note, Reply, Slot, Ticket, Verdict};
use crate::auth::Nonce;
use crate::deadline::{Backoff, Deadline};

/// How long past our timeout rank 0 may take to say who is missing.
const LAST_WORD: Duration = Duration::from_secs(2);
/// The first wait for rank 0 before looking whether it has a group already. Each is twice the last.
const FIRST_LOOK: Duration = Duration::from_millis(100);

pub fn apply(
    board: &Board<'_>,
    me: &Applicant,
    timeout: Duration,
    fixed_ranks: bool,
) -> Result<(Nonce, Verdict)> {
    let timeout = if me.card.is_ok() { timeout } else { timeout.min(LINGER) };
    let mut member =
        Member { board, me, timeout, deadline: Deadline::after(timeout), challenge: None, fixed_ranks };
    let mut backoff = Backoff::new();
    loop {
        let lost = match member.converse() {
            Err(Error::Store { message, .. }) => message,
            outcome => return outcome,
        };
        if member.challenge.is_some() {
            return Err(blame_leader(format!("rank 0 or the store went away during start-up: {lost}")));
        }
        // We may have reached the server of the previous group, just before rank 0 replaced it.
        let in_time = backoff.pause(member.deadline);
        match in_time.then(|| board.store.reconnect(member.deadline.left())) {
            Some(Ok(true)) => {}
            None | Some(Ok(false)) => return Err(Error::Store { message: lost, timed_out: false }),
            Some(Err(Error::Store { message, timed_out: true })) => {
                return Err(blame_leader(format!(
                    "rank 0 is missing: its store closed without taking in rank {}, which may be a duplicate or \
                     have another world size, and then {message}",
                    me.rank
                )));
            }
            Some(Err(error)) => return Err(error),
        }
    }
}

fn blame_leader(message: String) -> Error {
    Failure { message, ranks: vec![0] }.into()
}

struct Member<'a> {
    board: &'a Board<'a>,
    me: &'a Applicant,
    timeout: Duration,
    deadline: Deadline,
    challenge: Option<Nonce>,
    fixed_ranks: bool,
}

impl Member<'_> {
    fn converse(&mut self) -> Result<(Nonce, Verdict)> {
        if self.fixed_ranks {
            self.board.say_present(self.me.process)?;
        }
        let knock = Note::Knock { process: self.me.process };
        let mut ticket = self.board.post(&knock)?;
        loop {
            match (self.reply(ticket)?, self.challenge) {
                (Found::Signed(_, Reply::Challenge(challenge)), earlier) => {
                    if earlier.is_some() && self.deadline.has_passed() {
                        return Err(blame_leader("rank 0 was restarted, and the time ran out".into()));
                    }
                    self.challenge = Some(challenge);
                    ticket = self.board.post(&Note::Apply { challenge, applicant: self.me.clone() })?;
                }
                (Found::Signed(_, Reply::Verdict { to, published }), Some(challenge))
                    if to == self.me.nonce =>
                {
                    let collected = self.board.collect(published)?;
                    self.board.say_done(ticket);
                    let replaced = || blame_leader("another rank 0 replaced the list of ranks".into());
                    let (leader, verdict) = collected.ok_or_else(replaced)?;
                    if self.board.store.is_served_here() {
                        self.board.is_done(leader, 2 * LINGER);
                    }
                    return Ok((challenge, verdict));
                }
                _ => {
                    // Rank 0 answers the tickets from before its time unread, so it may not know of us yet.
                    _ = self.board.post(&knock);
                    let rank = self.me.rank;
                    let message = format!(
                        "rank {rank} and rank 0 have different secrets (OXCL_SECRET), or incompatible versions of oxcl"
                    );
                    return Err(Failure { message, ranks: vec![rank] }.into());
                }
            }
        }
    }

    fn reply(&self, ticket: Ticket) -> Result<Found<Reply>> {
        let mut wait = FIRST_LOOK;
        while self.fixed_ranks && self.challenge.is_none() && wait < self.deadline.left() {
            if let Some(reply) = self.board.read(Slot::Reply, ticket, wait)? {
                return Ok(reply);
            }
            self.check_room()?;
            wait = wait.saturating_mul(2);
        }
        if let Some(reply) = self.board.read(Slot::Reply, ticket, self.deadline.left())? {
            return Ok(reply);
        }
        let Some(challenge) = self.challenge else { return Err(self.never_called()) };
        // Rank 0 may be failing at this very moment, in which case its reply is there and its store soon gone.
        self.board.post(&Note::GiveUp { challenge, waited: self.timeout })?;
        self.board.read(Slot::Reply, ticket, LAST_WORD)?.ok_or_else(|| {
            blame_leader(format!(
                "rank 0 stopped answering: it is dead or frozen, or formed its group without this rank {} \
                 (a duplicate, or of another world size); waited {:.1?}",
                self.me.rank, self.timeout
            ))
        })
    }

    /// Fails if a group is running that has no place for this rank.
    fn check_room(&self) -> Result<()> {
        let (Applicant { rank, world_size, process, .. }, holders) =
            (self.me, self.board.bookmark()?.processes);
        let message = if holders.is_empty() || holders.contains(process) {
            return Ok(());
        } else if holders.len() != *world_size {
            format!(
                "rank {rank} has the world size (WORLD_SIZE) {world_size}, but a group of {} is already running",
                holders.len()
            )
        } else if self.board.is_present(holders[*rank])? {
            format!(
                "duplicate rank {rank}: the group is already running, and another process is its rank {rank}"
            )
        } else {
            return Ok(());
        };
        Err(Failure { message, ranks: vec![*rank] }.into())
    }

    /// From here, a rank 0 that has yet to start looks the same as one that has been and gone.
    fn never_called(&self) -> Error {
        let (rank, bookmark) = (self.me.rank, self.board.bookmark().unwrap_or_default());
        let missing = format!("rank 0 is missing: waited {:.1?} for it to form a group", self.timeout);
        let (earlier, ranks) = match (bookmark.failure, bookmark.processes.len()) {
            (Some(failure), _) => (format!("; its last attempt failed: {failure}"), vec![0]),
            (None, 0) => (String::new(), vec![0]),
            (None, _) if bookmark.processes.get(rank) == Some(&self.me.process) => (String::new(), vec![0]),
            (None, size) if size != self.me.world_size => {
                let ours = self.me.world_size;
                (format!("; its last group had world size {size}, and rank {rank} has {ours}"), vec![0, rank])
            }
            (None, _) => (
                format!("; its last group had another rank {rank}, so this one may be a duplicate"),
                vec![0, rank],
            ),
        };
        Failure { message: missing + &earlier, ranks }.into()
    }
}
