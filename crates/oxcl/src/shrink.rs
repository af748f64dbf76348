//! Going on with fewer ranks after a failure.

use oxcl_core::settings::Config;

use crate::call::Options;
use crate::subgroups::NO_HINTS;
use crate::{Communicator, Error, Result};

impl Communicator {
    /// A new communicator of the surviving ranks, in their old order. Every survivor makes this call.
    ///
    /// The survivors agree on the members even if another rank dies meanwhile, and need no store for that.
    /// Ranks that are dead, silent or have left are dropped at once; one that is alive but does not call
    /// `shrink` is dropped after the timeout. This communicator fails, if it had not yet.
    ///
    /// It is refused unless the members are a majority of the ranks not known to be dead or to have left,
    /// because those on the other side of a cut network might be going on too.
    ///
    /// ```
    /// use oxcl::{Communicator, Error, ReduceOp};
    ///
    /// let mut comm = Communicator::from_env()?;
    /// while let Err(Error::Fault(fault)) = comm.all_reduce(&mut [1.0f32], ReduceOp::Sum) {
    ///     eprintln!("{fault}");
    ///     comm = comm.shrink()?;
    /// }
    /// # Ok::<(), oxcl::Error>(())
    /// ```
    pub fn shrink(&self) -> Result<Self> {
        self.check_process()?;
        let members = self.watchdog.elect(self.dispatcher.patience(&Options::default()).timeout)?;
        self.successor(&members, "shrink", self.inherited(NO_HINTS)?)
    }

    /// A new communicator of the listed ranks, numbered in the order listed, whether or not this one has failed.
    ///
    /// Only they make this call, each with the same list. It takes no communication and needs no majority,
    /// so the caller must know that the other ranks are not going on by themselves.
    pub fn shrink_to(&self, ranks: &[usize]) -> Result<Self> {
        self.shrink_to_with(ranks, NO_HINTS)
    }

    /// As [`Communicator::shrink_to`], with `hints` laid over the inherited settings. All must give the same.
    pub fn shrink_to_with(
        &self,
        ranks: &[usize],
        hints: &[(impl AsRef<str>, impl AsRef<str>)],
    ) -> Result<Self> {
        self.check_process()?;
        let config = self.inherited(hints)?;
        self.check_members(ranks)?;
        self.watchdog.check_not_dropped()?;
        // A failure may have stopped `subgroup` on only some ranks, so its count is of no use here.
        self.successor(ranks, &self.next_name("shrink_to", ranks), config)
    }

    /// For a communicator that a shrink made, the number that each of its ranks had in the one before.
    pub fn former_ranks(&self) -> Option<&[usize]> {
        self.former_ranks.as_deref()
    }

    fn successor(&self, members: &[usize], name: &str, config: Config) -> Result<Self> {
        let mut successor = self.derive(members, name, config)?.expect("this rank is a member");
        successor.former_ranks = Some(members.to_vec());
        Ok(successor)
    }

    fn check_process(&self) -> Result<()> {
        match self.dispatcher.check_usable() {
            Err(Error::Fault(_)) => Ok(()),
            other => other,
        }
    }
}
