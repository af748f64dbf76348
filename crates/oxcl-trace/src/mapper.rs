//! How windows and networks get their registered memory and unfinished puts into dumps.

use std::sync::{Arc, Mutex, Weak};

use oxcl_core::fork::Maker;
use oxcl_core::lock;

use crate::dump::{Buffer, OneSided};

/// Something that is asked whenever a dump is taken: on any thread, and perhaps while a call is stuck.
///
/// So its methods must not take a lock that a waiting call holds, or call the CUDA driver.
pub trait Mapped: Send + Sync {
    /// The memory that it has registered.
    fn buffers(&self) -> Vec<Buffer>;

    /// Its calls that have not finished.
    fn unfinished(&self) -> Vec<OneSided> {
        Vec::new()
    }
}

#[doc(hidden)]
impl Mapped for Buffer {
    fn buffers(&self) -> Vec<Buffer> {
        vec![self.clone()]
    }
}

static ALL: Mutex<Vec<(Maker, Weak<dyn Mapped>)>> = Mutex::new(Vec::new());

/// Lists `mapped` in dumps for as long as it lives. An `Arc<Buffer>` will do.
pub fn list<T: Mapped + 'static>(mapped: &Arc<T>) {
    let mut all = lock(&ALL);
    if all.len() == all.capacity() {
        all.retain(|(_, mapped)| mapped.strong_count() > 0);
    }
    all.push((Maker::this_process(), Arc::downgrade(mapped) as Weak<dyn Mapped>));
}

pub(crate) fn all() -> Vec<Arc<dyn Mapped>> {
    lock(&ALL)
        .iter()
        .filter(|(maker, _)| maker.is_this_process())
        .filter_map(|(_, one)| one.upgrade())
        .collect()
}
