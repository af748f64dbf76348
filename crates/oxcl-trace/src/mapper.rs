//! How windows and networks get their registered memory and unfinished puts into dumps.

use std::sync::{Arc, Mutex, Weak};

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

impl Mapped for Buffer {
    fn buffers(&self) -> Vec<Buffer> {
        vec![self.clone()]
    }
}

static ALL: Mutex<Vec<Weak<dyn Mapped>>> = Mutex::new(Vec::new());

/// Lists `mapped` in dumps for as long as it lives. An `Arc<Buffer>` will do.
pub fn list<T: Mapped + 'static>(mapped: &Arc<T>) {
    let mut all = lock(&ALL);
    if all.len() == all.capacity() {
        all.retain(|mapped| mapped.strong_count() > 0);
    }
    all.push(Arc::downgrade(mapped) as Weak<dyn Mapped>);
}

pub(crate) fn all() -> Vec<Arc<dyn Mapped>> {
    lock(&ALL).iter().filter_map(Weak::upgrade).collect()
}
