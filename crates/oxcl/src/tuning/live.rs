//! Changes the tuning of a communicator that is in use.

use std::path::Path;
use std::sync::Arc;

use oxcl_tune::{Choice, Explanation, Policy, Query, Rule, Table, Tuner};

use super::setup::add_override;
use crate::call::Options;
use crate::planner::RecentRoutes;
use crate::repeats::Repeats;
use crate::{CallKind, Communicator, Error, Result};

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
}
