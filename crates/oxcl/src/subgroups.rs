//! New communicators from some of the ranks of an old one.

#![allow(unsafe_code)]

use oxcl_core::lock;
use oxcl_core::settings::{self, Config};

use crate::call::Request;
use crate::{Call, CallKind, Cause, Communicator, DataType, Error, Result, Signature};

pub(crate) const NO_HINTS: &[(&str, &str)] = &[];

impl Communicator {
    /// Divides the ranks by `color` into new communicators, each ordered by `key` and then by rank.
    ///
    /// Every rank makes this call. One that gives no color joins none. If this communicator has been
    /// [prepared](Communicator::prepare), so are the new ones.
    ///
    /// ```
    /// let comm = oxcl::Communicator::from_env()?;
    /// let pair = comm.split(Some(comm.rank() as u32 / 2), 0)?.unwrap();
    /// assert_eq!(pair.rank(), comm.rank() % 2);
    /// # Ok::<(), oxcl::Error>(())
    /// ```
    pub fn split(&self, color: Option<u32>, key: i64) -> Result<Option<Self>> {
        self.split_with(color, key, NO_HINTS)
    }

    /// As [`Communicator::split`], with `hints` laid over the inherited settings. The ranks of one new
    /// communicator must give the same.
    pub fn split_with(
        &self,
        color: Option<u32>,
        key: i64,
        hints: &[(impl AsRef<str>, impl AsRef<str>)],
    ) -> Result<Option<Self>> {
        self.check()?;
        let config = self.inherited(hints)?;
        let own = [color.map_or(-1, i64::from), key];
        let mut all = vec![[0i64; 2]; self.world_size()];
        let mut call = Call::all_gather(&own, all.as_flattened_mut());
        let request =
            Request::new(&call.spec, (call.locate)(&mut call.buffers), self.rank(), self.world_size())?;
        let (seq, members, nccl) = self.dispatcher.turn(&call.spec.options).record(
            Signature::new(CallKind::Split, DataType::I64, 0),
            |turn| {
                // SAFETY: `call` borrows both buffers until after this.
                unsafe { turn.step(CallKind::Split, &request) }?;
                let all = call.buffers.1.as_chunks::<2>().0;
                let mut members: Vec<_> =
                    (0..all.len()).filter(|&rank| color.is_some() && all[rank][0] == own[0]).collect();
                members.sort_by_key(|&rank| all[rank][1]);
                let split = |_| turn.runners.devices.split(&members, &config, turn.patience);
                let nccl = self.prepared_device().map_or(Ok(None), split)?;
                Ok((turn.seq(), members, nccl))
            },
        )?;
        let made = self.derive(&members, &format!("split {seq}"), config)?;
        if let (Some(made), Some(gpu)) = (&made, self.prepared_device()) {
            made.prepare_with(gpu, nccl)?;
        }
        Ok(made)
    }

    /// The settings of a communicator that is made from this one with `hints`.
    pub(crate) fn inherited(&self, hints: &[(impl AsRef<str>, impl AsRef<str>)]) -> Result<Config> {
        let mut config = self.config().inherit();
        hints.iter().try_for_each(|(key, value)| config.hints.set(key.as_ref(), value.as_ref()))?;
        if let Some(backend) = config.get(&settings::BACKEND).filter(|_| !hints.is_empty()) {
            crate::backend::probe(backend, &config)?;
        }
        Ok(config)
    }

    /// A new communicator of the listed ranks, numbered in the order listed.
    ///
    /// Only they make this call, each with the same list. It takes no communication.
    pub fn subgroup(&self, ranks: &[usize]) -> Result<Self> {
        self.check()?;
        self.check_members(ranks)?;
        Ok(self
            .derive(ranks, &self.next_name("subgroup", ranks), self.inherited(NO_HINTS)?)?
            .expect("this rank is a member"))
    }

    /// The name of the next group that `method` makes of `ranks`.
    pub(crate) fn next_name(&self, method: &'static str, ranks: &[usize]) -> String {
        let mut made = lock(&self.subgroups);
        let number = made.entry((method, ranks.to_vec())).or_default();
        *number += 1;
        format!("{method} {number}")
    }

    /// Refuses a list of ranks that cannot be a group with this rank in it.
    pub(crate) fn check_members(&self, ranks: &[usize]) -> Result<()> {
        let mut listed = vec![false; self.world_size()];
        for &rank in ranks {
            match listed.get_mut(rank) {
                None => {
                    return Err(Error::invalid(format!(
                        "rank {rank} is out of range: there are {} ranks",
                        self.world_size()
                    )));
                }
                Some(true) => return Err(Error::invalid(format!("rank {rank} is listed twice"))),
                Some(listed) => *listed = true,
            }
        }
        if listed[self.rank()] {
            Ok(())
        } else {
            Err(Error::invalid(format!("this rank, {}, is not listed", self.rank())))
        }
    }

    /// The communicator of `members` that all of them know by `name`, if this rank is one.
    pub(crate) fn derive(&self, members: &[usize], name: &str, config: Config) -> Result<Option<Self>> {
        let (context, origin) = (&self.dispatcher.context, &self.dispatcher.origin);
        let make = |peers| Self::new(peers, config, origin.clone())?.tuned_like(self);
        let made = context.peers.subgroup(members, name).map(make);
        // The other members count on this rank, so they have to hear of it.
        made.transpose().inspect_err(|error| context.health.report(None, Cause::broken(self.rank(), error)))
    }
}
