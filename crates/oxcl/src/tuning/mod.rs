//! Says how calls are to run, and asks how they would: overrides, tuner files, tuners and checkpoints.
//!
//! The functions here are for every communicator that this process joins from now on. [`Communicator`] has the
//! same for one that exists, and hands its own on to those made from it.
//!
//! ```
//! use oxcl::tuning::{self, Query, Rule};
//! use oxcl::{Algorithm, CallKind};
//!
//! tuning::set_override(Rule::new(CallKind::AllReduce, ..=4096).algorithm(Algorithm::Tree))?;
//! let answer = tuning::explain(&Query::new(CallKind::AllReduce, 1024).ranks(16, 2))?;
//! assert_eq!(answer.algorithm, Algorithm::Tree);
//! println!("{answer}");
//! # Ok::<(), oxcl::Error>(())
//! ```

mod checkpoint;
mod live;
mod setup;

use std::path::Path;
use std::sync::Arc;

use oxcl_core::settings::{self, Config, Hints};
use oxcl_schedule::Topology;
/// A policy of the program's own.
///
/// ```
/// use std::sync::Arc;
/// use oxcl::tuning::{Candidate, Choice, Query, Tuner};
/// use oxcl::{Algorithm, CallKind, Communicator};
///
/// struct SmallTrees;
///
/// impl Tuner for SmallTrees {
///     fn name(&self) -> String {
///         "small trees".to_owned()
///     }
///
///     fn choose(&self, query: &Query, _: &[Candidate]) -> Choice {
///         Choice::new((query.bytes <= 4096).then_some(Algorithm::Tree), None, None)
///     }
/// }
///
/// let comm = Communicator::from_env()?;
/// comm.set_tuner(Some(Arc::new(SmallTrees)))?;
/// assert_eq!(comm.explain(&Query::new(CallKind::AllReduce, 64))?.algorithm, Algorithm::Tree);
/// # Ok::<(), oxcl::Error>(())
/// ```
pub use oxcl_tune::Tuner;
use oxcl_tune::{COLLECTIVES, Site, Table};
pub use oxcl_tune::{Candidate, Choice, Explanation, Query, Reasons, Rule};

pub use self::checkpoint::{load_checkpoint, save_checkpoint};
pub(crate) use self::setup::Setup;
use self::setup::{add_override, global};
#[cfg(doc)]
use crate::Communicator;
use crate::{CallKind, Error, Result, Transport};

/// Reads a tuner file now, to be used in place of any that the settings name.
pub fn load_file(path: impl AsRef<Path>) -> Result<()> {
    let table = Table::read(path.as_ref())?;
    global().table = Some(Arc::new(table));
    Ok(())
}

/// Undoes [`load_file`], or that part of [`load_checkpoint`].
pub fn unload_file() {
    global().table = None;
}

/// Adds an override, which wins over earlier ones, hints, tuners and files. There can be up to 1024.
pub fn set_override(rule: Rule) -> Result<()> {
    add_override(&mut global().overrides, rule)
}

/// The overrides, oldest first.
pub fn overrides() -> Vec<Rule> {
    global().overrides.clone()
}

/// Removes the overrides for one kind of call.
pub fn reset_override(kind: CallKind) {
    global().overrides.retain(|rule| rule.kind != kind);
}

/// Removes all overrides.
pub fn clear_overrides() {
    global().overrides.clear();
}

/// Sets a tuner, to be used in place of any plugin, or removes it.
pub fn set_tuner(tuner: Option<Arc<dyn Tuner>>) {
    let _old = std::mem::replace(&mut global().tuner, tuner);
}

/// What would run `query`, and why, on a communicator made now on hosts like this one. This starts nothing.
pub fn explain(query: &Query) -> Result<Explanation> {
    let Query { ranks, hosts, .. } = *query;
    check_collective(query)?;
    if !(1..=oxcl_core::MAX_RANKS).contains(&ranks) || !(1..=ranks).contains(&hosts) {
        return Err(Error::invalid(format!("no job has {ranks} ranks on {hosts} hosts")));
    }
    let config = Config::capture(&Hints::default())?;
    let topology = Topology::from_labels((0..ranks).map(|rank| rank as u64 * hosts as u64 / ranks as u64));
    let site = Site {
        topology: &topology,
        shared_memory: oxcl_transport::HAS_SHARED_MEMORY
            && config.get(&settings::TRANSPORT).is_none_or(|transport| transport == Transport::Shm),
        crowded: topology.most_on_a_host() > std::thread::available_parallelism().map_or(1, usize::from),
    };
    let policy = Setup::load(&config)?.start(config, 0, &topology)?;
    Ok(policy.decide(query, Choice::default(), &site, true))
}

fn check_collective(query: &Query) -> Result<()> {
    if COLLECTIVES.contains(&query.kind) {
        return Ok(());
    }
    Err(Error::invalid(format!("{} has no algorithms to choose from", query.kind)))
}
