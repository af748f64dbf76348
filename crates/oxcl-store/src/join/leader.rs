//! A rendezvous as rank 0 runs it: serving the tickets, and deciding how long to wait for whom.

use std::collections::{BTreeSet, HashSet};
use std::time::{Duration, Instant};

use oxcl_core::{Ranks, Result};

use super::board::{
    Applicant, Board, Bookmark, Failure, Found, Note, Published, Reply, Slot, Ticket, Verdict,
};
use super::tally::Tally;
use super::{LINGER, member};
use crate::auth::Nonce;
use crate::deadline::Deadline;
use crate::server::{REFUSED_RANKS, STARVED};

/// With all ranks present, the wait for one more that was challenged and has not applied. It may be dead.
const STRAGGLER: Duration = Duration::from_millis(200);
/// After a disagreement, the wait for more ranks, so that the blame falls on the minority.
const SETTLE: Duration = Duration::from_secs(1);
/// The wait for a rank's rightful holder, when a stranger or a new process has claimed it.
const RIGHTFUL: Duration = Duration::from_secs(2);
/// The first wait for a note before looking for a reason. Each is twice the last, since PyTorch logs them.
const FIRST_PATIENCE: Duration = Duration::from_millis(500);
/// Bounds the work that a damaged counter can cause.
const MAX_BACKLOG: Ticket = 1 << 20;
const MAX_REMEMBERED_RANKS: usize = 1 << 16;

pub fn lead(board: &Board<'_>, me: &Applicant, timeout: Duration) -> Result<(Nonce, Verdict)> {
    let mut leader = Leader::start(board, me, timeout)?;
    let Some(verdict) = leader.gather()? else {
        // The later rank 0 has our applicants by now. Applying to it too lets it tell them all.
        return match member::apply(board, me, timeout.min(LINGER), false) {
            Ok((challenge, Err(failure))) => Ok((challenge, Err(failure))),
            _ => Err(Failure::duplicate(vec![0]).into()),
        };
    };
    match (leader.announce(&verdict), verdict) {
        (Err(error), Ok(_)) => Err(error),
        (_, verdict) => Ok((me.nonce, verdict)),
    }
}

struct Leader<'a> {
    board: &'a Board<'a>,
    /// Its nonce is the challenge.
    me: &'a Applicant,
    ticket: Ticket,
    started: Instant,
    deadline: Deadline,
    bookmark: Bookmark,
    tally: Tally,
    next: Ticket,
    /// Tickets that were drawn and have no note: their holders are slow, or died in between.
    blank: BTreeSet<Ticket>,
    /// The first ticket that is left for the next rendezvous.
    deferred: Option<Ticket>,
    /// The applicants' tickets and nonces, and how many of them have been given the verdict.
    applied: Vec<(Ticket, Nonce)>,
    told: usize,
    /// The ranks and processes that have been given it.
    finished: HashSet<(usize, u64)>,
    /// How many were challenged and have not applied.
    challenged: usize,
    last_news: Instant,
    patience: Duration,
    gave_up_after: Option<Duration>,
    /// Why our server cannot accept clients, and since when.
    starved: Option<(String, Instant)>,
    deposed: bool,
}

impl<'a> Leader<'a> {
    fn start(board: &'a Board<'a>, me: &'a Applicant, timeout: Duration) -> Result<Self> {
        let (started, deadline) = (Instant::now(), Deadline::after(timeout));
        let mut bookmark = board.bookmark()?;
        let ticket = board.post(&Note::Lead)?;
        if bookmark.served >= ticket {
            bookmark = Bookmark::default();
        }
        let oldest = ticket.saturating_sub(MAX_BACKLOG);
        // Whoever holds these came early, or is dead. A note may be missing, so none is read.
        let early = bookmark.served.max(oldest) + 1..ticket;
        for ticket in early.clone() {
            board.write(Slot::Reply, ticket, &Reply::Challenge(me.nonce))?;
        }
        (bookmark.swept.max(oldest)..bookmark.served).try_for_each(|before| board.sweep(before + 1))?;
        bookmark.swept = bookmark.served;
        Ok(Self {
            board,
            me,
            ticket,
            started,
            deadline,
            bookmark,
            tally: Tally::new(me.clone()),
            next: ticket + 1,
            blank: BTreeSet::new(),
            deferred: None,
            applied: Vec::new(),
            told: 0,
            finished: HashSet::new(),
            challenged: early.count(),
            last_news: Instant::now(),
            patience: FIRST_PATIENCE,
            gave_up_after: None,
            starved: None,
            deposed: false,
        })
    }

    /// Serves tickets until there is a verdict, or until another rank 0 takes over.
    fn gather(&mut self) -> Result<Option<Verdict>> {
        loop {
            if self.time_to_wait().is_zero() {
                self.catch_up()?;
            }
            match self.time_to_wait() {
                _ if self.deposed => return Ok(None),
                Duration::ZERO => break,
                wait => self.serve(wait)?,
            }
        }
        let verdict = self.tally.verdict(self.gave_up_after.unwrap_or(self.started.elapsed()));
        if let (Err(_), Some((why, _)), false) = (&verdict, &self.starved, self.tally.is_doomed()) {
            return Ok(Some(Err(Failure::cannot_go_on(vec![0], why))));
        }
        let replaced = self.replaced_ranks();
        if verdict.is_ok() && !replaced.is_empty() {
            oxcl_core::warn!("{}: not the same process as in the previous group", Ranks(&replaced));
        }
        Ok(Some(verdict))
    }

    fn time_to_wait(&self) -> Duration {
        let tally = &self.tally;
        let starved = self.starved.as_ref().is_some_and(|(_, since)| since.elapsed() >= SETTLE);
        let quiet = if tally.is_broken() || starved || self.gave_up_after.is_some() {
            Duration::ZERO
        } else if tally.awaited() == 0 && !tally.is_doomed() && !self.replaced_ranks().is_empty() {
            RIGHTFUL
        } else if tally.awaited() == 0 {
            if self.challenged > 0 { STRAGGLER } else { Duration::ZERO }
        } else if tally.is_doomed() {
            SETTLE
        } else if tally.awaits_only_strangers() {
            RIGHTFUL
        } else {
            Duration::MAX
        };
        quiet.saturating_sub(self.last_news.elapsed()).min(self.deadline.left())
    }

    /// The ranks that another process held in the last group that this process led. Each is a replacement,
    /// or a duplicate that came too late for that group and has waited for this one.
    fn replaced_ranks(&self) -> Vec<usize> {
        let before = &self.bookmark.processes;
        if before.first() != Some(&self.me.process) || before.len() != self.me.world_size {
            return Vec::new();
        }
        let replaced =
            self.tally.applicants().iter().filter(|now| before.get(now.rank) != Some(&now.process));
        replaced.map(|applicant| applicant.rank).collect::<BTreeSet<_>>().into_iter().collect()
    }

    /// Serves the next ticket, if its note comes within `wait`.
    fn serve(&mut self, wait: Duration) -> Result<()> {
        if let Some(note) = self.board.read(Slot::Note, self.next, wait.min(self.patience))? {
            self.next += 1;
            self.patience = FIRST_PATIENCE;
            return self.answer(self.next - 1, note);
        }
        // Our own server logs nothing, and has news that no note brings.
        if self.blank.is_empty() && !self.board.store.is_served_here() {
            self.patience = self.patience.saturating_mul(2);
        }
        self.catch_up()?;
        self.hear_server()
    }

    /// Serves every ticket that has a note by now.
    fn catch_up(&mut self) -> Result<()> {
        let end = (self.board.last_ticket()? + 1).clamp(self.next, self.next + MAX_BACKLOG);
        for ticket in std::mem::take(&mut self.blank).into_iter().chain(self.next..end) {
            match self.board.read(Slot::Note, ticket, Duration::ZERO)? {
                _ if self.deposed => break,
                Some(note) => self.answer(ticket, note)?,
                None => _ = self.blank.insert(ticket),
            }
        }
        // The newest ticket's note is most likely on its way, so it is the one to wait for.
        self.next = if self.blank.remove(&(end - 1)) { end - 1 } else { end };
        Ok(())
    }

    /// Our own server knows of ranks that could not get as far as a ticket.
    fn hear_server(&mut self) -> Result<()> {
        let refused = self.board.fetch(REFUSED_RANKS, Duration::ZERO)?.unwrap_or_default();
        for &rank in refused.as_chunks().0 {
            self.hear_stranger(u32::from_le_bytes(rank) as usize);
        }
        // Once a group has formed here, a second rank 0 is a latecomer, and no concern of later groups.
        if self.bookmark.processes.is_empty() && self.board.has_rival()? && self.tally.add_rival() {
            self.last_news = Instant::now();
        }
        let since = self.starved.take().map_or_else(Instant::now, |(_, since)| since);
        let why = self.board.fetch(STARVED, Duration::ZERO)?;
        self.starved = why.map(|why| (String::from_utf8_lossy(&why).into_owned(), since));
        Ok(())
    }

    /// The wait for the rightful holder of `rank` runs from the first claim to it.
    fn hear_stranger(&mut self, rank: usize) {
        if self.tally.add_stranger(rank) {
            self.last_news = Instant::now();
        }
    }

    fn answer(&mut self, ticket: Ticket, note: Found<Note>) -> Result<()> {
        let ours = self.me.nonce;
        match note {
            Found::Signed(_, Note::Lead) => {
                self.deposed = true;
                return Ok(());
            }
            Found::Signed(_, Note::GiveUp { challenge, waited }) => {
                self.gave_up_after = self.gave_up_after.or((challenge == ours).then_some(waited));
                return Ok(());
            }
            // It has heard that this attempt failed, and is here for the next.
            Found::Signed(rank, Note::Knock { process }) if self.finished.contains(&(rank, process)) => {
                self.deferred.get_or_insert(ticket);
                return Ok(());
            }
            Found::Signed(_, Note::Apply { challenge, applicant })
                if challenge == ours && applicant.rank < applicant.world_size =>
            {
                self.applied.push((ticket, applicant.nonce));
                self.tally.add(applicant);
                self.challenged = self.challenged.saturating_sub(1);
                self.last_news = Instant::now();
                return Ok(());
            }
            Found::Signed(..) => {
                self.challenged += 1;
                self.last_news = Instant::now();
            }
            Found::Foreign(rank) => rank.into_iter().for_each(|rank| self.hear_stranger(rank)),
        }
        self.board.write(Slot::Reply, ticket, &Reply::Challenge(ours))
    }

    fn announce(&mut self, verdict: &Verdict) -> Result<()> {
        let published = self.board.publish(self.ticket, verdict)?;
        self.tell(published)?;
        while self.tally.is_doomed() {
            let quiet = match self.tally.awaits_only_strangers() {
                false => LINGER,
                // Enough have come, but a duplicate may have been one too many and not a stand-in.
                true if self.tally.has_vacancy() => RIGHTFUL,
                true if self.challenged > 0 => STRAGGLER,
                true => break,
            };
            let wait = quiet.saturating_sub(self.last_news.elapsed()).min(self.deadline.left());
            if wait.is_zero() || self.deposed {
                break;
            }
            self.serve(wait)?;
            self.tell(published)?;
        }
        if !self.deposed {
            self.leave_bookmark(verdict)?;
        }
        // A rank that died after it applied is for the group to find. The rest have had as long as it had.
        let mut wait = if verdict.is_ok() { LINGER } else { SETTLE };
        for &(ticket, _) in &self.applied {
            if !self.board.is_done(ticket, wait) {
                wait = Duration::ZERO;
            }
        }
        self.board.say_done(self.ticket);
        Ok(())
    }

    fn tell(&mut self, published: Published) -> Result<()> {
        let applicants = &self.tally.applicants()[1..];
        for (&(ticket, to), applicant) in self.applied.iter().zip(applicants).skip(self.told) {
            self.board.write(Slot::Reply, ticket, &Reply::Verdict { to, published })?;
            self.finished.insert((applicant.rank, applicant.process));
        }
        self.told = self.applied.len();
        Ok(())
    }

    fn leave_bookmark(&mut self, verdict: &Verdict) -> Result<()> {
        let unanswered = [self.blank.first().copied(), self.deferred].into_iter().flatten();
        self.bookmark.served = unanswered.fold(self.next, Ticket::min) - 1;
        self.bookmark.failure =
            verdict.as_ref().err().map(|failure| failure.message.chars().take(1000).collect());
        if verdict.is_ok() && self.me.world_size <= MAX_REMEMBERED_RANKS {
            self.bookmark.processes = vec![0; self.me.world_size];
            for applicant in self.tally.applicants() {
                self.bookmark.processes[applicant.rank] = applicant.process;
            }
        }
        self.board.store.delete(REFUSED_RANKS)?;
        self.board.forget_rival()?;
        self.board.set_bookmark(&self.bookmark)
    }
}
