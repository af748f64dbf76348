//! Hints for every communicator that this process makes from now on.
//!
//! A variable in the environment wins over a global hint, and a communicator's own hint over both. Those are
//! given by [`Builder::hint`](crate::Builder::hint), or later by [`Communicator::set_hint`].
//!
//! ```
//! oxcl::hints::set("timeout", "30")?;
//! assert_eq!(oxcl::hints::get("timeout")?.as_deref(), Some("30"));
//! oxcl::hints::reset("timeout")?;
//! # Ok::<(), oxcl::Error>(())
//! ```

use oxcl_core::settings::{self, Config, Hints, Spec};

use crate::{Communicator, Error, Result};

/// Sets a hint. An unknown key or a bad value is refused.
pub fn set(key: &str, value: &str) -> Result<()> {
    Hints::global().set(key, value)
}

/// A hint's value, if it is set.
pub fn get(key: &str) -> Result<Option<String>> {
    Hints::global().get(key)
}

/// Removes a hint.
pub fn reset(key: &str) -> Result<()> {
    Hints::global().reset(key)
}

/// Removes all hints.
pub fn clear() {
    *Hints::global() = Hints::default();
}

/// The key and value of each hint that is set.
pub fn list() -> Vec<(String, String)> {
    Hints::global().iter().map(|(key, value)| (key.to_owned(), value.to_owned())).collect()
}

fn check_live(key: &str, value: &str) -> Result<()> {
    if settings::is_live(Spec::find(key, value)?) {
        return Ok(());
    }
    let problem = "this is fixed when a communicator is made; give it to the builder".to_owned();
    Err(Error::Setting { name: key.to_owned(), value: value.to_owned(), problem })
}

impl Communicator {
    /// Sets a hint on what runs each call, such as `algorithm` or `backend.all-reduce`. Others are refused.
    ///
    /// Like every change to a communicator's tuning, this first waits for the collectives that have been started,
    /// and applies to those made or planned afterwards. All ranks must make it between the same two collectives.
    ///
    /// ```
    /// let comm = oxcl::Communicator::from_env()?;
    /// comm.set_hint("algorithm", "tree")?;
    /// comm.barrier()?;
    /// assert_eq!(comm.recent_calls()[0].call.algorithm, Some(oxcl::Algorithm::Tree));
    /// # Ok::<(), oxcl::Error>(())
    /// ```
    pub fn set_hint(&self, key: &str, value: &str) -> Result<()> {
        check_live(key, value)?;
        self.retune(|policy| policy.config.hints.set(key, value))
    }

    /// The value of one of this communicator's own hints, if it is set.
    pub fn hint(&self, key: &str) -> Result<Option<String>> {
        self.dispatcher.planner.policy().config.hints.get(key)
    }

    /// Removes one of its own hints, so that a variable, a global hint or the default applies again.
    pub fn reset_hint(&self, key: &str) -> Result<()> {
        check_live(key, "")?;
        self.retune(|policy| policy.config.hints.reset(key))
    }

    /// Removes all of its own hints that [`Communicator::set_hint`] takes.
    pub fn clear_hints(&self) -> Result<()> {
        let mut live = settings::all().filter(|spec| settings::is_live(spec));
        self.retune(|policy| live.try_for_each(|spec| policy.config.hints.reset(spec.hint)))
    }

    /// Its settings as they are now.
    pub(crate) fn config(&self) -> Config {
        self.dispatcher.planner.policy().config.clone()
    }
}
