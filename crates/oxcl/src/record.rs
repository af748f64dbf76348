//! Numbers and records a collective, and turns its failure into an error.

use oxcl_engine::Context;
use oxcl_trace::Enqueued;

use crate::turn::Turn;
use crate::{Cause, Result, Signature};

/// Records the call whose signature is `words`, around `run`. The communicator has not failed.
#[inline(always)]
pub(crate) fn recorded<T>(
    context: &Context,
    words: [u64; 3],
    enqueued: &Option<Enqueued>,
    run: impl FnOnce() -> Result<T, Cause>,
) -> Result<T> {
    let now = Enqueued::now();
    context.collectives.begin(words, enqueued.unwrap_or(now), now.at);
    let value = run().map_err(|cause| context.health.fail(Signature::from_words(words), cause))?;
    context.collectives.finish(words, now.at);
    Ok(value)
}

impl Turn<'_> {
    /// Numbers `call`, and records it as this turn's, around `run`.
    pub fn record<T>(
        &mut self,
        mut call: Signature,
        run: impl FnOnce(&mut Self) -> Result<T, Cause>,
    ) -> Result<T> {
        call.seq = self.seq();
        let (dispatcher, enqueued) = (self.dispatcher, self.enqueued);
        let context = &dispatcher.context;
        let outcome = context
            .health
            .result()
            .and_then(|()| recorded(context, call.to_words(), &enqueued, || run(self)));
        self.runners.seq += 1;
        outcome
    }
}
