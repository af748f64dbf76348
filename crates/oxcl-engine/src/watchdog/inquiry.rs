//! One rank's part in an inquiry: it testifies, and gives the verdict if no lower rank does.

use std::time::Duration;

use oxcl_core::Cause;
use oxcl_trace::CallRing;

use super::facts::{Board, Fact};
use super::position::Position;
use super::verdict::weigh;

/// How long a rank leaves the verdict to each lower one, so that there is only one.
const DEFERENCE: Duration = Duration::from_millis(150);
const MOST_DEFERRED_TO: usize = 4;

#[derive(Default)]
pub(super) struct Inquiry {
    opened: Option<Duration>,
    /// Since when the evidence has been enough.
    ripe: Option<Duration>,
}

impl Inquiry {
    /// Does what is due at `now`, while an inquiry is open.
    pub fn advance(&mut self, board: &mut Board, rank: usize, ring: &CallRing, now: Duration) {
        let Some(question) = board.question() else { return };
        let waited = now - *self.opened.get_or_insert(now);
        // Most deaths and aborts are judged before anybody would read a testimony.
        if !matches!(weigh(board, waited), Some(Cause::Dead { .. } | Cause::Aborted { .. })) {
            board.learn(Fact::Testimony { by: rank, question, position: Position::at(ring, question) });
        }
        let Some(verdict) = weigh(board, waited) else { return self.ripe = None };
        let silent = if matches!(verdict, Cause::Silent { .. }) { verdict.ranks() } else { Vec::new() };
        let lower = board.present().take_while(|&other| other < rank).filter(|other| !silent.contains(other));
        let deference = DEFERENCE * lower.take(MOST_DEFERRED_TO).count() as u32;
        if now - *self.ripe.get_or_insert(now) >= deference {
            board.learn(Fact::Verdict(verdict));
        }
    }
}
