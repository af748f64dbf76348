//! How the survivors agree on who they are.
//!
//! Each votes for all ranks that it does not know to be out, and votes again whenever more are. A list is
//! elected once everybody on it has voted for it. A rank that knows the result votes no more, and a voter no
//! longer listens to those that it counts out, so the members of a list cannot also elect another.

use std::time::Duration;

use oxcl_core::{Cause, Error, Ranks, Result};

use super::facts::{Board, Fact, Fate};

/// How long the votes may take after the late ranks have been dropped.
const OVERTIME: Duration = Duration::from_secs(5);

pub(super) fn refusal(why: &str, ranks: Vec<usize>) -> Error {
    Error::Startup { message: format!("cannot shrink: {why}"), ranks }
}

pub(super) fn dropped(rank: usize) -> Error {
    refusal(&format!("this rank, {rank}, was silent or late, and the others go on without it"), vec![rank])
}

/// Refuses `members`, which are sorted, unless they outnumber the other ranks that may be alive.
fn check_majority(board: &Board, members: &[usize]) -> Result<()> {
    // A rank that has merely dropped this communicator may have done so for one that it elected.
    let is_over =
        |other| matches!(board.gone.get(&other), Some(Fate::Vanished | Fate::Died | Fate::Left { .. }));
    let rivals: Vec<_> =
        (0..board.size).filter(|other| members.binary_search(other).is_err() && !is_over(*other)).collect();
    if members.len() > rivals.len() {
        return Ok(());
    }
    let why = format!(
        "no majority, with only {} against {}, which may be alive; shrink to an explicit list instead",
        Ranks(members),
        Ranks(&rivals)
    );
    Err(refusal(&why, rivals))
}

/// One rank's part, from its call to `shrink`.
pub(super) struct Election {
    pub rank: usize,
    /// When ranks that have not voted are dropped.
    pub deadline: Duration,
    pub called_off: bool,
}

impl Election {
    /// Does what is due at `now`, and gives the outcome once there is one. `silent` are neighbours.
    pub fn advance(&self, board: &mut Board, silent: &[usize], now: Duration) -> Option<Result<Vec<usize>>> {
        let outcome = self.count(board, silent, now)?;
        if outcome.is_err() {
            board.learn(Fact::Shunned(self.rank));
        }
        Some(outcome)
    }

    fn count(&self, board: &mut Board, silent: &[usize], now: Duration) -> Option<Result<Vec<usize>>> {
        let rank = self.rank;
        if let Some(members) = &board.elected {
            return Some(if members.contains(&rank) { Ok(members.clone()) } else { Err(dropped(rank)) });
        }
        if board.has_dropped(rank) || !board.is_present(rank) {
            return Some(Err(dropped(rank)));
        }
        if self.called_off {
            return Some(Err(refusal("the communicator was aborted", vec![rank])));
        }
        let mut out = silent.to_vec();
        // A verdict that names this rank, and has not dropped it, names a majority that has woken.
        if let Cause::Silent { ranks, .. } = board.verdict.as_ref()?
            && !ranks.contains(&rank)
        {
            out.extend(ranks);
        }
        if now >= self.deadline {
            out.extend(board.present().filter(|&other| other != rank && !board.votes.contains_key(&other)));
        }
        // Those who cannot go on must not shun those who still can.
        if out.iter().any(|&other| board.is_present(other)) {
            out.sort_unstable();
            let rest: Vec<_> = board.present().filter(|other| out.binary_search(other).is_err()).collect();
            if let Err(error) = check_majority(board, &rest) {
                return Some(Err(error));
            }
        }
        out.into_iter().for_each(|other| board.learn(Fact::Shunned(other)));

        let members: Vec<_> = board.present().collect();
        let without = board.size - members.len();
        board.learn(Fact::Vote { by: rank, without });
        let undecided: Vec<_> =
            members.iter().copied().filter(|member| board.votes.get(member) != Some(&without)).collect();
        if !undecided.is_empty() {
            let why = || format!("{} did not agree in time", Ranks(&undecided));
            return (now >= self.deadline + OVERTIME).then(|| Err(refusal(&why(), undecided.clone())));
        }
        if let Err(error) = check_majority(board, &members) {
            return Some(Err(error));
        }
        board.learn(Fact::Elected(members.clone()));
        Some(Ok(members))
    }
}
