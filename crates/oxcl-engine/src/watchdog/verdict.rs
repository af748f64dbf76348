//! Who is at fault, as a pure function of the facts and of how long the inquiry has lasted.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use oxcl_core::{Cause, Side};

use super::facts::{Board, Fate, NO_CALL, Question};
use super::position::{Mark, Position, diverged};

/// How long ranks may take to reach a call in which others differ, and so to count towards its majority.
const STRAGGLERS: Duration = Duration::from_millis(500);
/// How long a rank may take to answer before it counts as silent.
pub(super) const ANSWER: Duration = Duration::from_secs(1);

struct Case<'a> {
    board: &'a Board,
    question: Question,
    /// Where each rank was that has answered the question, or said goodbye.
    positions: BTreeMap<usize, &'a Position>,
    /// The ranks that are not gone, and have not answered.
    missing: Vec<usize>,
}

/// The verdict of the open inquiry, or `None` while more evidence is worth waiting for.
pub(super) fn weigh(board: &Board, waited: Duration) -> Option<Cause> {
    let case = Case::new(board, board.question()?);
    // A mismatch is certain, whereas a rank that is gone may have finished its work.
    let mismatch = case.suspicions().find(|cause| matches!(cause, Cause::Mismatch { .. }));
    if mismatch.is_none()
        && let Some(plain) = case.plain()
    {
        return Some(plain);
    }
    if let Some(mismatch) = case.mismatch().or(mismatch.cloned()) {
        let everyone = case.missing.is_empty() && (case.question == NO_CALL || case.behind().is_empty());
        return (everyone || waited >= STRAGGLERS).then_some(mismatch);
    }
    let accused = case.suspects(|cause| matches!(cause, Cause::Silent { .. }));
    if waited < ANSWER && !case.missing.iter().all(|rank| accused.contains(rank)) {
        return None;
    }
    case.absence().or_else(|| case.silence(waited)).or_else(|| case.lateness()).or_else(|| case.remainder())
}

impl<'a> Case<'a> {
    fn new(board: &'a Board, question: Question) -> Self {
        let left = board.gone.iter().filter_map(|(&rank, fate)| Some((rank, fate.position()?)));
        let answers = board.testimonies.iter().filter(|(_, (asked, _))| *asked == question);
        let positions: BTreeMap<_, _> = left.chain(answers.map(|(&rank, (_, at))| (rank, at))).collect();
        let missing = board.present().filter(|rank| !positions.contains_key(rank)).collect();
        Self { board, question, positions, missing }
    }

    fn suspicions(&self) -> impl Iterator<Item = &'a Cause> + use<'a> {
        self.board.suspicions.values()
    }

    fn suspects(&self, of: impl Fn(&Cause) -> bool) -> BTreeSet<usize> {
        self.suspicions().filter(|cause| of(cause)).flat_map(Cause::ranks).collect()
    }

    /// The ranks that are alive, and have not reached the call.
    fn behind(&self) -> Vec<(usize, &'a Position)> {
        let behind =
            |(rank, at): &(usize, &Position)| at.begun <= self.question && self.board.is_present(*rank);
        self.positions.iter().map(|(&rank, &at)| (rank, at)).filter(behind).collect()
    }

    /// What needs no testimony: a death, or a rank that blames itself.
    fn plain(&self) -> Option<Cause> {
        let mut confessions = self.board.suspicions.iter().filter(|((.., confession), _)| *confession);
        let mut dead = self.board.dead();
        dead.retain(|rank| confessions.clone().all(|((_, by, _), _)| by != rank));
        if !dead.is_empty() && self.suspicions().any(|cause| !matches!(cause, Cause::Late { .. })) {
            return Some(Cause::Dead { ranks: dead });
        }
        confessions.next().map(|(_, cause)| cause.clone())
    }

    /// The ranks that have reached the call, grouped by `key`, largest group first.
    fn groups<K: Ord>(&self, key: impl Fn(&Mark) -> K) -> Vec<Side> {
        let mut groups = BTreeMap::new();
        for (&rank, position) in &self.positions {
            if let Some(mark) = position.mark(self.question) {
                groups.entry(key(mark)).or_insert(Side::new(Vec::new(), mark.call)).ranks.push(rank);
            }
        }
        let mut sides: Vec<_> = groups.into_values().collect();
        sides.sort_by_key(|side| (std::cmp::Reverse(side.ranks.len()), side.ranks[0]));
        sides
    }

    fn mismatch(&self) -> Option<Cause> {
        let sides = self.groups(|mark| mark.call.to_words());
        if sides.len() > 1 {
            return Some(Cause::Mismatch { sides });
        }
        self.groups(|mark| mark.hash).get(1).map(|odd| diverged(odd.ranks[0], &odd.call))
    }

    /// Ranks that are needed, and gone.
    fn absence(&self) -> Option<Cause> {
        let cut_off = self.suspects(|cause| matches!(cause, Cause::Dead { .. }));
        let suspects = self.suspects(|cause| !matches!(cause, Cause::Silent { .. }));
        let needed = |(rank, fate): &(&usize, &Fate)| match fate.position() {
            Some(position) if self.question != NO_CALL && position.begun <= self.question => true,
            _ => suspects.contains(rank),
        };
        let causes: Vec<_> =
            self.board.gone.iter().filter(needed).map(|(&rank, fate)| fate.cause(rank)).collect();
        let dead = causes.iter().filter(|cause| matches!(cause, Cause::Dead { .. })).flat_map(Cause::ranks);
        let dead: BTreeSet<_> =
            dead.chain(self.missing.iter().copied().filter(|rank| cut_off.contains(rank))).collect();
        if dead.is_empty() {
            causes.into_iter().next()
        } else {
            Some(Cause::Dead { ranks: dead.into_iter().collect() })
        }
    }

    fn silence(&self, waited: Duration) -> Option<Cause> {
        let ranks: Vec<_> =
            self.missing.iter().copied().filter(|rank| !self.board.unmade.contains(rank)).collect();
        let accusation = self.suspicions().find_map(|cause| match cause {
            Cause::Silent { waited, .. } => Some(*waited),
            _ => None,
        });
        (!ranks.is_empty()).then(|| Cause::Silent { ranks, waited: accusation.unwrap_or(waited) })
    }

    fn lateness(&self) -> Option<Cause> {
        let waited = self.suspicions().find_map(|cause| match cause {
            Cause::Late { waited, .. } => Some(*waited),
            _ => None,
        })?;
        let behind = if self.question == NO_CALL { Vec::new() } else { self.behind() };
        // A rank that waits, in an earlier call or in its own timeout, is held up by someone else.
        let idle = behind.iter().filter(|(_, at)| !at.running).map(|(rank, _)| *rank);
        let unmade = self.missing.iter().copied().filter(|_| self.question != NO_CALL);
        let awaited = self.suspects(|cause| matches!(cause, Cause::Late { .. }));
        let waiting: BTreeSet<_> = self.board.suspicions.keys().map(|key| key.1).collect();
        let candidates = [
            idle.chain(unmade).collect(),
            behind.iter().map(|(rank, _)| *rank).collect(),
            &awaited - &waiting,
            awaited,
        ];
        let ranks = candidates.into_iter().find(|ranks| !ranks.is_empty())?;
        Some(Cause::Late { ranks: ranks.into_iter().collect(), waited })
    }

    /// Every suspect has answered, so the first suspicion is all that there is to go on.
    fn remainder(&self) -> Option<Cause> {
        let ((_, by, _), cause) = self.board.suspicions.first_key_value()?;
        Some(match cause {
            Cause::Dead { ranks } if !ranks.is_empty() => {
                Cause::broken(ranks[0], format!("it is alive, but its link to rank {by} was cut"))
            }
            other => other.clone(),
        })
    }
}

#[cfg(test)]
mod tests {
    use oxcl_core::{CallKind, DataType, Signature};

    use super::*;
    use crate::watchdog::facts::Fact;

    const CALL: Signature = Signature::new(CallKind::Barrier, DataType::U8, 0);

    fn board(facts: impl IntoIterator<Item = Fact>) -> Board {
        let mut board = Board::new(3);
        facts.into_iter().for_each(|fact| board.learn(fact));
        board
    }

    fn suspicion(by: usize, cause: Cause) -> Fact {
        Fact::Suspicion { by, question: 0, cause }
    }

    fn testimony(by: usize, call: Signature, hash: u64) -> Fact {
        let position = Position { begun: 1, running: true, marks: vec![Mark { index: 0, call, hash }] };
        Fact::Testimony { by, question: 0, position }
    }

    #[test]
    fn calls_that_differed_long_ago_are_blamed_on_the_minority() {
        let answers = [testimony(0, CALL, 7), testimony(1, CALL, 8), testimony(2, CALL, 8)];
        let board = board([suspicion(0, diverged(1, &CALL))].into_iter().chain(answers));
        assert_eq!(weigh(&board, Duration::ZERO), Some(diverged(0, &CALL)));
    }

    #[test]
    fn a_host_call_against_a_device_call_is_a_mismatch_whoever_has_ended_since() {
        let mut on_device = CALL;
        on_device.device = true;
        let mut board = board([
            suspicion(0, Cause::mismatch([(0, CALL), (1, on_device)])),
            testimony(0, CALL, 7),
            testimony(1, on_device, 8),
        ]);
        assert_eq!(weigh(&board, Duration::ZERO), None);
        assert_eq!(weigh(&board, STRAGGLERS).unwrap().ranks(), [0, 1]);
        board.learn(testimony(2, CALL, 7));
        board.learn(Fact::Gone(2, Fate::Died));
        assert_eq!(weigh(&board, Duration::ZERO).unwrap().ranks(), [1]);
    }

    #[test]
    fn a_rank_that_aborts_and_then_ends_is_not_called_dead() {
        let aborted = Cause::Aborted { rank: 1, reason: "why".to_owned() };
        let dead = Cause::Dead { ranks: vec![1] };
        let board = board([suspicion(0, dead), suspicion(1, aborted.clone()), Fact::Gone(1, Fate::Died)]);
        assert_eq!(weigh(&board, Duration::ZERO), Some(aborted));
    }

    #[test]
    fn no_facts_that_a_peer_can_send_cause_a_panic() {
        let samples = [
            suspicion(0, Cause::mismatch([(0, CALL), (1, CALL)])),
            suspicion(1, Cause::Late { ranks: vec![2], waited: ANSWER }),
            suspicion(2, Cause::Dead { ranks: vec![0] }),
            testimony(1, CALL, 7),
            Fact::Gone(2, Fate::Left { closed: true, position: Position::default() }),
        ];
        let (mut random, mut verdicts) = (fastrand::Rng::with_seed(1), 0);
        for _ in 0..5000 {
            let mut board = Board::new(3);
            for _ in 0..4 {
                let mut bytes = postcard::to_stdvec(random.choice(&samples).unwrap()).unwrap();
                *random.choice(&mut bytes).unwrap() = random.u8(..) >> random.u8(..8);
                let fact = postcard::from_bytes(&bytes).ok().filter(|fact| board.admits(fact));
                fact.into_iter().for_each(|fact| board.learn(fact));
            }
            verdicts += weigh(&board, ANSWER).iter().map(Cause::to_string).count();
        }
        assert!(verdicts > 1000);
    }
}
