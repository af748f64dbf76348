//! The macros that the library logs with: `tracing`'s, with a fallback for a program that has no subscriber.
//!
//! The fallback serves one event at a time. As the global subscriber, it would keep a program from setting its own.

use std::sync::OnceLock;

#[doc(hidden)]
pub use tracing;
use tracing::Dispatch;
use tracing::dispatcher::{get_default, with_default};
use tracing::subscriber::NoSubscriber;

static FALLBACK: OnceLock<Dispatch> = OnceLock::new();

/// Has the library's events go to what `make` gives whenever there is no subscriber. Only the first call counts.
pub fn fall_back_on(make: impl FnOnce() -> Dispatch) {
    FALLBACK.get_or_init(make);
}

/// Runs `emit` with the subscriber that the library's events go to.
pub fn with_subscriber<T>(emit: impl FnOnce() -> T) -> T {
    match FALLBACK.get().filter(|_| get_default(Dispatch::is::<NoSubscriber>)) {
        Some(fallback) => with_default(fallback, emit),
        None => emit(),
    }
}

/// As `tracing::error!`.
#[macro_export]
macro_rules! error {
    ($($event:tt)*) => { $crate::log::with_subscriber(|| $crate::log::tracing::error!($($event)*)) };
}

/// As `tracing::warn!`.
#[macro_export]
macro_rules! warn {
    ($($event:tt)*) => { $crate::log::with_subscriber(|| $crate::log::tracing::warn!($($event)*)) };
}

/// As `tracing::info!`.
#[macro_export]
macro_rules! info {
    ($($event:tt)*) => { $crate::log::with_subscriber(|| $crate::log::tracing::info!($($event)*)) };
}

/// As `tracing::debug!`.
#[macro_export]
macro_rules! debug {
    ($($event:tt)*) => { $crate::log::with_subscriber(|| $crate::log::tracing::debug!($($event)*)) };
}

/// As `tracing::trace!`.
#[macro_export]
macro_rules! trace {
    ($($event:tt)*) => { $crate::log::with_subscriber(|| $crate::log::tracing::trace!($($event)*)) };
}
