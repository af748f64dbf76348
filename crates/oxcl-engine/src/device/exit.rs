//! Learns, as the process exits, which of NCCL's calls the device has finished.
//!
//! The board lags behind their events. Without this, a rank that waits for its stream and exits at once would
//! seem to leave a call unfinished, and the watchdog would tell the others that it has died.

use std::sync::{Arc, Mutex, Once, Weak, mpsc};
use std::time::Duration;

use oxcl_core::fork::Maker;
use oxcl_core::lock;

use super::timeline::Shared;

/// The longest that an exit is held up, by a thread that is stuck in the driver.
const PATIENCE: Duration = Duration::from_millis(500);

static OPEN: Mutex<Vec<(Maker, Weak<Shared>)>> = Mutex::new(Vec::new());

/// Handlers run newest first, so this one precedes the watchdog's and the driver's own.
pub(super) fn register(shared: &Arc<Shared>) {
    static ONCE: Once = Once::new();
    // SAFETY: the handler takes no arguments and does not unwind.
    ONCE.call_once(|| _ = unsafe { libc::atexit(at_exit) });
    let mut open = lock(&OPEN);
    open.retain(|(_, shared)| shared.strong_count() > 0);
    open.push((Maker::this_process(), Arc::downgrade(shared)));
}

extern "C" fn at_exit() {
    // In a forked child, the lock may belong to a thread that does not exist.
    let Ok(open) = OPEN.try_lock() else { return };
    let own = open.iter().filter(|(maker, _)| maker.is_this_process());
    let busy: Vec<_> =
        own.filter_map(|(_, shared)| shared.upgrade()).filter(|shared| shared.board.is_busy()).collect();
    drop(open);
    if busy.is_empty() {
        return;
    }
    let (looking, looked) = mpsc::channel::<()>();
    _ = oxcl_core::spawn("oxcl-gpu-exit", move || {
        busy.into_iter().for_each(|shared| shared.look());
        drop(looking);
    });
    _ = looked.recv_timeout(PATIENCE);
}
