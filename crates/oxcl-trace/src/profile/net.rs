//! The events that a net plugin defines.
//!
//! A plugin may keep the parent that it was given for any time, so that is a number and not an address.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};

use oxcl_core::lock;
use oxcl_nccl_sys::Status;

use super::session::Open;
use super::{Event, Span, State};

/// Profiler plugins keep fixed room for the events of one chunk.
const MOST_EVENTS: usize = 8;
const START: c_int = 0;
const STOP: c_int = 1;
const UPDATE: c_int = 2;

struct Chunk {
    span: Span,
    events: Vec<Weak<Open>>,
}

static CHUNKS: Mutex<BTreeMap<usize, Chunk>> = Mutex::new(BTreeMap::new());
static NEXT: AtomicUsize = AtomicUsize::new(1);

thread_local! {
    /// The chunk that this thread is asking a link about.
    static CURRENT: Cell<usize> = const { Cell::new(0) };
}

/// A chunk, while a net plugin may start events in it.
pub(super) struct NetParent {
    number: usize,
    send: bool,
}

impl NetParent {
    pub fn new(span: Span, send: bool) -> Self {
        let number = NEXT.fetch_add(1, Relaxed);
        lock(&CHUNKS).insert(number, Chunk { span, events: Vec::new() });
        Self { number, send }
    }

    pub fn enter(parent: Option<&Self>) {
        CURRENT.set(parent.map_or(0, |parent| parent.number));
    }
}

/// A chunk that is sent lasts until its events have stopped. Receives are posted ahead, perhaps for a later
/// call, so a chunk that has been received stops them.
impl Drop for NetParent {
    fn drop(&mut self) {
        if CURRENT.get() == self.number {
            CURRENT.set(0);
        }
        let chunk = lock(&CHUNKS).remove(&self.number);
        if let Some(chunk) = chunk.filter(|_| !self.send) {
            chunk.events.iter().filter_map(Weak::upgrade).for_each(|event| Span(event).stop());
        }
    }
}

/// What to pass to a net plugin's `isend` and `irecv` as `phandle`. It may be kept for any time.
#[inline]
pub fn net_parent() -> *mut c_void {
    std::ptr::without_provenance_mut(CURRENT.get())
}

fn start(parent: usize, id: i64, data: usize) -> Option<Span> {
    let mut chunks = lock(&CHUNKS);
    let chunk = chunks.get_mut(&parent).filter(|chunk| chunk.events.len() < MOST_EVENTS)?;
    chunk.span.child(Event::Net { id, data }).inspect(|event| chunk.events.push(Arc::downgrade(&event.0)))
}

/// NCCL's `ncclProfilerCallback_t`, for a net plugin's `init`.
///
/// # Safety
/// `handle` is null or valid. Unless `action` starts an event, it holds what a start left there, and that event
/// has not been stopped. `data` is what the profiler expects for `id`.
pub unsafe extern "C" fn net_callback(
    handle: *mut *mut c_void,
    action: c_int,
    parent: *mut c_void,
    id: i64,
    data: *mut c_void,
) -> Status {
    // SAFETY: the caller vouches for it.
    let Some(handle) = (unsafe { handle.as_mut() }) else { return Status::INVALID_ARGUMENT };
    if action == START {
        let event = start(parent.addr(), id, data.expose_provenance());
        *handle = event.map_or(std::ptr::null_mut(), |event| Box::into_raw(Box::new(event)).cast());
    } else if !handle.is_null() {
        let event = handle.cast::<Span>();
        if action != STOP {
            // SAFETY: a start made this box, and only a stop frees it.
            unsafe { &*event }.state(State::NetUpdate(data.expose_provenance()));
        }
        if action != UPDATE {
            *handle = std::ptr::null_mut();
            // SAFETY: as above.
            drop(unsafe { Box::from_raw(event) });
        }
    }
    Status::SUCCESS
}
