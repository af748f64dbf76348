//! The opaque handles that C holds. Each is a number that is never used twice, so a stale one is only an error.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, PoisonError, RwLock};

use crate::outcome::{Failure, Result, invalid};

/// The live objects of one kind.
pub struct Handles<T> {
    kind: &'static str,
    live: RwLock<BTreeMap<usize, Arc<T>>>,
}

impl<T> Handles<T> {
    pub const fn new(kind: &'static str) -> Self {
        Self { kind, live: RwLock::new(BTreeMap::new()) }
    }

    pub fn add(&self, object: Arc<T>) -> *mut c_void {
        static NEXT: AtomicUsize = AtomicUsize::new(0x1000);
        let handle = NEXT.fetch_add(16, Ordering::Relaxed);
        self.live.write().unwrap_or_else(PoisonError::into_inner).insert(handle, object);
        std::ptr::without_provenance_mut(handle)
    }

    #[inline]
    pub fn get(&self, handle: *mut c_void) -> Result<Arc<T>> {
        let live = self.live.read().unwrap_or_else(PoisonError::into_inner);
        live.get(&handle.addr()).cloned().ok_or_else(|| self.unknown(handle))
    }

    pub fn remove(&self, handle: *mut c_void) -> Result<Arc<T>> {
        let mut live = self.live.write().unwrap_or_else(PoisonError::into_inner);
        live.remove(&handle.addr()).ok_or_else(|| self.unknown(handle))
    }

    /// Removes the objects that are `unwanted`, and hands them back to be dropped outside the lock.
    pub fn remove_all(&self, unwanted: impl Fn(&T) -> bool) -> Vec<Arc<T>> {
        let mut live = self.live.write().unwrap_or_else(PoisonError::into_inner);
        live.extract_if(.., |_, object| unwanted(object)).map(|(_, object)| object).collect()
    }

    #[cold]
    fn unknown(&self, handle: *mut c_void) -> Failure {
        match handle.is_null() {
            true => invalid(format!("the {} is NULL", self.kind)),
            false => invalid(format!("{handle:p} is no {}: it was freed, or never made", self.kind)),
        }
    }
}
