//! The watchdog's part in tracing: it passes on requests for dumps, and notices a call that waits long.

use std::time::Duration;

use oxcl_trace::dump::Reason;
use oxcl_trace::files::{self, STUCK};

use super::facts::{Board, Fact};
use crate::Context;

#[derive(Default)]
pub(super) struct Dumps {
    /// The last request that has been seen, and when.
    round: u64,
    asked: Option<Duration>,
    /// The numbers of the last calls that were dumped, and warned of.
    dumped: Option<u64>,
    warned: Option<u64>,
    knows_of_inquiry: bool,
    has_spread_failure: bool,
}

impl Dumps {
    /// Does what is due at `now`.
    pub fn attend(&mut self, context: &Context, board: &mut Board, now: Duration) {
        if files::is_on() {
            // A launcher may end this process as soon as the first rank has failed.
            if board.question().is_some() && !std::mem::replace(&mut self.knows_of_inquiry, true) {
                files::write_soon(Reason::Failure);
            }
            // For the ranks outside this communicator.
            if context.health.has_failed() && !std::mem::replace(&mut self.has_spread_failure, true) {
                files::ask_all(Reason::Failure);
            }
        }
        if let Some((call, waited)) = context.running_call().filter(|_| !context.health.has_failed()) {
            let is_new = |last: &mut Option<u64>| last.replace(call.seq) != Some(call.seq);
            // All ranks find that at about the same time, and one request will do.
            let is_due = self.asked.is_none_or(|asked| now - asked >= STUCK / 2);
            if waited >= STUCK && is_new(&mut self.dumped) && is_due && files::is_on() {
                files::ask_all(Reason::Slow);
            }
            if waited >= context.trace.slow.very_slow() && is_new(&mut self.warned) {
                context.trace.slow.still_waiting(&call, waited, &context.awaited_ranks());
            }
        }
        files::hear(board.dumps);
        let round = files::round();
        if std::mem::replace(&mut self.round, round) != round {
            self.asked = Some(now);
            board.learn(Fact::Dump(round));
        }
    }
}
