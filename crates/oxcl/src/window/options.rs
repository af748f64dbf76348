//! How a window is made.

use std::time::Duration;

use oxcl_core::settings::{self, Config, Hints};

use super::Location;
use crate::{Error, Result};

/// How a window is made. What is left out comes from the communicator's settings. Ranks may differ.
///
/// ```
/// use oxcl::window::{Location, Options};
///
/// let comm = oxcl::Communicator::from_env()?;
/// let window = comm.allocate_window(4096, &Options::default().location(Location::Cpu).slots(8))?;
/// assert_eq!(window.slots(comm.rank())?, 8);
/// window.free()?;
/// # Ok::<(), oxcl::Error>(())
/// ```
#[derive(Debug, Clone, Default)]
pub struct Options {
    location: Option<Location>,
    fallback: Option<Location>,
    slots: Option<usize>,
    pub(super) device: Option<usize>,
    pub(super) call: crate::call::Options,
}

impl Options {
    /// Where an allocated window lies.
    pub fn location(self, location: Location) -> Self {
        Self { location: Some(location), ..self }
    }

    /// Where it lies if neither [`Options::location`] nor a hint says. Without this, on the host.
    pub fn or_location(self, location: Location) -> Self {
        Self { fallback: Some(location), ..self }
    }

    /// Which GPU, if it lies on one. Without this, the thread's current GPU, or else the rank's.
    pub fn device(self, ordinal: usize) -> Self {
        Self { device: Some(ordinal), ..self }
    }

    /// How many signal slots this rank has.
    pub fn slots(self, slots: usize) -> Self {
        Self { slots: Some(slots), ..self }
    }

    /// How long its calls may wait without progress.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.call.timeout = Some(timeout);
        self
    }

    /// Has a thread that waits in its calls ask `interrupted` about every 50 ms. A yes aborts the communicator.
    pub fn interrupt(mut self, interrupted: fn() -> bool) -> Self {
        self.call.interrupt = Some(interrupted);
        self
    }

    /// Sets `window_buffer_location` or `window_signal_bufsize` for this window. Anything else is refused.
    pub fn hint(mut self, key: &str, value: &str) -> Result<Self> {
        let mut hints = Hints::default();
        hints.set(key, value)?;
        if hints.get(settings::WINDOW_LOCATION.spec.hint)?.is_some() {
            self.location = value.parse().ok();
        } else if hints.get(settings::WINDOW_SLOTS.spec.hint)?.is_some() {
            self.slots = value.trim().parse().ok();
        } else {
            let problem = "a window takes only window_buffer_location and window_signal_bufsize".to_owned();
            return Err(Error::Setting { name: key.to_owned(), value: value.to_owned(), problem });
        }
        Ok(self)
    }

    pub(super) fn chosen_location(&self, config: &Config) -> Location {
        self.location
            .or_else(|| config.get(&settings::WINDOW_LOCATION))
            .or(self.fallback)
            .unwrap_or(Location::Cpu)
    }

    pub(super) fn chosen_slots(&self, config: &Config) -> Result<usize> {
        match self.slots.unwrap_or_else(|| config.get(&settings::WINDOW_SLOTS)) {
            slots @ ..=settings::MOST_SLOTS => Ok(slots),
            slots => Err(Error::invalid(format!(
                "{slots} slots are more than {}, the limit",
                settings::MOST_SLOTS
            ))),
        }
    }
}
