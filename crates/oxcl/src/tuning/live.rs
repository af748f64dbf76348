//! Changes the tuning of a communicator that is in use.

use std::path::Path;
use std::sync::Arc;

use oxcl_tune::{Choice, Explanation, Policy, Query, Rule, Table, Tuner};

use super::setup::add_override;
use crate::call::Options;
use crate::planner::RecentRoutes;
use crate::repeats::Repeats;
use crate::{Call, CallKind, Communicator, Error, Result};

impl Communicator {
    /// Changes the policy in a turn of its own, where it can empty the caches. So no call has to check them.
    pub(crate) fn retune(&self, change: impl FnOnce(&mut Policy) -> Result<()>) -> Result<()> {
        let dispatcher = &self.dispatcher;
        if let Err(forked @ Error::InvalidArgument { .. }) = dispatcher.check_usable() {
            return Err(forked);
        }
        let mut turn = dispatcher.turn(&Options::default());
        let mut policy = Policy::clone(&dispatcher.planner.policy());
        change(&mut policy)?;
        (turn.runners.routes, turn.runners.repeats) = (RecentRoutes::under(&policy), Repeats::new());
        dispatcher.planner.adopt(Arc::new(policy));
        Ok(())
    }

    pub(super) fn retune_with(&self, change: impl FnOnce(&mut Policy)) -> Result<()> {
        self.retune(|policy| {
            change(policy);
            Ok(())
        })
    }

    /// How many hosts the ranks are on.
    pub fn hosts(&self) -> usize {
        self.dispatcher.context.topology.hosts().len()
    }

    /// What would run `query` on this communicator, and why. The query's own ranks and hosts are ignored.
    pub fn explain(&self, query: &Query) -> Result<Explanation> {
        super::check_collective(query)?;
        let (planner, query) = (&self.dispatcher.planner, query.ranks(self.world_size(), self.hosts()));
        Ok(planner.policy().decide(&query, Choice::default(), &planner.site(), true))
    }

    /// Replaces its tuner file. [`Communicator::set_hint`] says when such a change applies.
    pub fn load_tuner_file(&self, path: impl AsRef<Path>) -> Result<()> {
        let table = Arc::new(Table::read(path.as_ref())?);
        self.retune_with(|policy| policy.table = table)
    }

    /// Adds an override, which wins over earlier ones, hints, tuners and files. Its calls run on `native`, unless
    /// another backend is named.
    pub fn set_override(&self, rule: Rule) -> Result<()> {
        self.retune(|policy| add_override(&mut policy.overrides, rule))
    }

    /// Its overrides, oldest first, with those that it started with.
    pub fn overrides(&self) -> Vec<Rule> {
        self.dispatcher.planner.policy().overrides.clone()
    }

    /// Removes its overrides for one kind of call.
    pub fn reset_override(&self, kind: CallKind) -> Result<()> {
        self.retune_with(|policy| policy.overrides.retain(|rule| rule.kind != kind))
    }

    /// Removes all its overrides.
    pub fn clear_overrides(&self) -> Result<()> {
        self.retune_with(|policy| policy.overrides.clear())
    }

    /// Replaces or removes its tuner, which may be a plugin.
    pub fn set_tuner(&self, tuner: Option<Arc<dyn Tuner>>) -> Result<()> {
        self.retune_with(|policy| (policy.tuner, policy.plugin) = (tuner, None))
    }

    /// Looks up how to run `call`, `times` times over, for the benchmark of that.
    #[doc(hidden)]
    pub fn choose_repeatedly<B>(&self, mut call: Call<B>, times: usize) -> Result<()> {
        let request = self.dispatcher.check(&call.spec, (call.locate)(&mut call.buffers))?;
        let mut turn = self.dispatcher.turn(&call.spec.options);
        for _ in 0..times {
            let request = std::hint::black_box(&request);
            std::hint::black_box(turn.runners.routes.get(&self.dispatcher.planner, request));
        }
        Ok(())
    }
}

impl<B> Call<B> {
    /// Has this call match the rules for registered buffers, as a persistent one does. All ranks must do the same.
    pub fn registered(mut self) -> Self {
        self.spec.options.registered = true;
        self
    }

    /// Has this call match the rules for a group of this many collectives, as one in a [`Group`](crate::Group) does.
    #[doc(hidden)]
    pub fn grouped(mut self, collectives: usize) -> Self {
        self.spec.options.grouped = u32::try_from(collectives).unwrap_or(u32::MAX);
        self
    }
}
