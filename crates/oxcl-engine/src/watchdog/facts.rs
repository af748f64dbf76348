//! What the ranks tell each other, and the board on which each keeps it.
//!
//! A fact that is news to a rank joins its log, and the log goes to every neighbour in order. So whoever
//! learns a fact has already learnt all that its author knew.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};

use oxcl_core::Cause;
use serde::{Deserialize, Serialize};

use super::position::Position;

/// How a rank came to be gone, from the weakest evidence to the strongest.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Fate {
    /// Its link ended, and its process cannot be reached to ask why.
    Lost,
    /// Its process is gone, and never spoke to the rank that found out. It may have said goodbye to others.
    Vanished,
    /// Its process lives, but has dropped the communicator.
    Retired,
    /// Its process ended without a goodbye.
    Died,
    /// It said goodbye: as it dropped the communicator, or else as its process exited.
    Left { closed: bool, position: Position },
}

impl Fate {
    fn strength(&self) -> u8 {
        match self {
            Self::Lost => 0,
            Self::Vanished => 1,
            Self::Retired => 2,
            Self::Died => 3,
            Self::Left { .. } => 4,
        }
    }

    /// Whether a rank that was listening heard no goodbye.
    pub fn is_abrupt(&self) -> bool {
        matches!(self, Self::Lost | Self::Died)
    }

    pub fn position(&self) -> Option<&Position> {
        if let Self::Left { position, .. } = self { Some(position) } else { None }
    }

    /// What to tell those who need `rank`.
    pub fn cause(&self, rank: usize) -> Cause {
        match self {
            Self::Retired | Self::Left { closed: true, .. } => Cause::Closed { rank },
            _ => Cause::Dead { ranks: vec![rank] },
        }
    }
}

/// The index of the call that an inquiry is about, or [`NO_CALL`]. The lowest is the one that counts.
pub(super) type Question = u64;
pub(super) const NO_CALL: Question = u64::MAX;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) enum Fact {
    Gone(usize, Fate),
    /// A rank had begun only this many calls when another was gone without a goodbye.
    Horizon(u64),
    Suspicion {
        by: usize,
        question: Question,
        cause: Cause,
    },
    Testimony {
        by: usize,
        question: Question,
        position: Position,
    },
    /// This rank's process answers, but has yet to make the communicator.
    Unmade(usize),
    Verdict(Cause),
    /// The survivors go on without this rank.
    Shunned(usize),
    /// A rank would go on with all but `without` ranks. Which those are follows from the facts before this.
    Vote {
        by: usize,
        without: usize,
    },
    Elected(Vec<usize>),
    /// Every process should write its dump. A higher number is a new request.
    Dump(u64),
}

/// Whether `cause` blames the very rank that gives it.
pub(super) fn is_confession(by: usize, cause: &Cause) -> bool {
    matches!(cause, Cause::Aborted { rank, .. } | Cause::Broken { rank, .. } if *rank == by)
}

/// All that one rank knows.
#[derive(Default)]
pub(super) struct Board {
    pub size: usize,
    pub gone: BTreeMap<usize, Fate>,
    pub horizon: Option<u64>,
    /// By question, accuser, and whether it is a confession.
    pub suspicions: BTreeMap<(Question, usize, bool), Cause>,
    pub testimonies: BTreeMap<usize, (Question, Position)>,
    pub unmade: BTreeSet<usize>,
    pub verdict: Option<Cause>,
    pub shunned: BTreeSet<usize>,
    pub votes: BTreeMap<usize, usize>,
    pub elected: Option<Vec<usize>>,
    pub dumps: u64,
    pub log: Vec<Fact>,
    /// How much of the log must go out at once. The rest waits for the next pulse.
    pub urgent: usize,
}

/// Stores `value`, if there is none yet or it is `better` than the old one.
fn improve<K: Ord, V>(map: &mut BTreeMap<K, V>, key: K, value: V, better: impl Fn(&V, &V) -> bool) -> bool {
    match map.entry(key) {
        Entry::Vacant(entry) => _ = entry.insert(value),
        Entry::Occupied(mut entry) if better(&value, entry.get()) => _ = entry.insert(value),
        Entry::Occupied(_) => return false,
    }
    true
}

fn first<T>(slot: &mut Option<T>, value: T) -> bool {
    slot.is_none() && slot.replace(value).is_none()
}

impl Board {
    pub fn new(size: usize) -> Self {
        Self { size, ..Self::default() }
    }

    /// Whether every rank that `fact` names exists.
    pub fn admits(&self, fact: &Fact) -> bool {
        let exist = |ranks: &[usize]| ranks.iter().all(|&rank| rank < self.size);
        match fact {
            Fact::Gone(rank, _) | Fact::Unmade(rank) | Fact::Shunned(rank) => exist(&[*rank]),
            Fact::Testimony { by, .. } | Fact::Vote { by, .. } => exist(&[*by]),
            Fact::Suspicion { by, cause, .. } => exist(&[*by]) && exist(&cause.ranks()),
            Fact::Verdict(cause) => exist(&cause.ranks()),
            Fact::Elected(members) => exist(members) && members.is_sorted_by(|a, b| a < b),
            Fact::Horizon(_) | Fact::Dump(_) => true,
        }
    }

    pub fn learn(&mut self, fact: Fact) {
        // The ranks of a job that ends leave one by one, and waking all for each would take N x N messages.
        let routine = matches!(fact, Fact::Gone(..))
            && self.votes.is_empty()
            && (self.suspicions.is_empty() || self.verdict.is_some());
        let news = match fact.clone() {
            Fact::Gone(rank, fate) => {
                improve(&mut self.gone, rank, fate, |new, old| new.strength() > old.strength())
            }
            Fact::Horizon(calls) => {
                self.horizon.is_none_or(|old| calls < old) && self.horizon.replace(calls) != Some(calls)
            }
            Fact::Suspicion { by, question, cause } => {
                let key = (question, by, is_confession(by, &cause));
                self.verdict.is_none() && improve(&mut self.suspicions, key, cause, |_, _| false)
            }
            Fact::Testimony { by, question, position } => {
                let better = |(new, now): &(Question, Position), (old, then): &(Question, Position)| {
                    new < old || new == old && then.begun <= *old && now.begun > *old
                };
                self.verdict.is_none() && improve(&mut self.testimonies, by, (question, position), better)
            }
            Fact::Unmade(rank) => self.unmade.insert(rank),
            Fact::Verdict(cause) => first(&mut self.verdict, cause),
            Fact::Shunned(rank) => self.shunned.insert(rank),
            Fact::Vote { by, without } => improve(&mut self.votes, by, without, |new, old| new > old),
            Fact::Elected(members) => first(&mut self.elected, members),
            Fact::Dump(round) => round > self.dumps && std::mem::replace(&mut self.dumps, round) != round,
        };
        if news {
            self.log.push(fact);
            self.urgent = if routine { self.urgent } else { self.log.len() };
        }
    }

    /// What the open inquiry is about, if there is one.
    pub fn question(&self) -> Option<Question> {
        self.suspicions.keys().next().filter(|_| self.verdict.is_none()).map(|key| key.0)
    }

    /// The ranks that are gone without a goodbye.
    pub fn dead(&self) -> Vec<usize> {
        self.gone.iter().filter(|(_, fate)| fate.is_abrupt()).map(|(&rank, _)| rank).collect()
    }

    pub fn is_present(&self, rank: usize) -> bool {
        !self.gone.contains_key(&rank) && !self.shunned.contains(&rank)
    }

    /// The ranks that are neither gone nor shunned.
    pub fn present(&self) -> impl Iterator<Item = usize> {
        (0..self.size).filter(|&rank| self.is_present(rank))
    }

    /// Whether the others have given up on `rank`, though it may be alive. A minority cannot give up on the rest.
    pub fn has_dropped(&self, rank: usize) -> bool {
        let drops = |silent: &[usize]| 2 * silent.len() <= self.size && silent.contains(&rank);
        self.shunned.contains(&rank)
            || matches!(&self.verdict, Some(Cause::Silent { ranks, .. }) if drops(ranks))
    }
}
