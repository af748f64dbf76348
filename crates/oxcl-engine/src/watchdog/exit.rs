//! Says goodbye, and has a dump written, for the communicators that are still open when the process exits.

#![allow(unsafe_code)]

use std::sync::{Arc, Mutex, Once, Weak};
use std::time::{Duration, Instant};

use oxcl_core::fork::Maker;
use oxcl_core::lock;

use super::{Desk, Leaving};

/// The longest that an exit is held up, by a rank that is frozen before its link has opened.
pub(super) const PATIENCE: Duration = Duration::from_millis(500);

/// Whether a goodbye has to be seen through when it is said. On Windows, `std::process::exit` runs no handlers,
/// and a rank that writes to a closed link loses what it had yet to read from it.
pub(super) const IS_ABRUPT: bool = cfg!(windows);

static OPEN: Mutex<Vec<(Maker, Weak<Desk>)>> = Mutex::new(Vec::new());

pub(super) fn watch() {
    static ONCE: Once = Once::new();
    // SAFETY: the handler takes no arguments and does not unwind. If it cannot be added, an exit reads as a death.
    ONCE.call_once(|| _ = unsafe { libc::atexit(at_exit) });
}

pub(super) fn register(desk: &Arc<Desk>) {
    let mut open = lock(&OPEN);
    open.retain(|(_, desk)| desk.strong_count() > 0);
    open.push((Maker::this_process(), Arc::downgrade(desk)));
}

extern "C" fn at_exit() {
    say_goodbye();
    oxcl_trace::files::exit();
}

fn say_goodbye() {
    // In a forked child, the lock may belong to a thread that does not exist.
    let Ok(open) = OPEN.try_lock() else { return };
    let own = open.iter().filter(|(maker, _)| maker.is_this_process());
    let desks: Vec<_> = own.filter_map(|(_, desk)| desk.upgrade()).collect();
    drop(open);
    for desk in &desks {
        desk.order(|orders| _ = orders.leave.get_or_insert(Leaving::Exited));
    }
    let start = Instant::now();
    for desk in &desks {
        desk.wait_for_end(PATIENCE.saturating_sub(start.elapsed()));
    }
}
