//! An NCCL profiler plugin that writes each communicator's events as a timeline for Perfetto.
//!
//! `NCCL_PROFILE_EVENT_MASK` chooses the events (all by default), and `NCCL_PROFILE_DUMP_FILE` is how the files'
//! names start. It works under NCCL as it does under oxcl.

#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ffi::{c_char, c_int, c_void};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{SystemTime, UNIX_EPOCH};

use oxcl_nccl_sys::Status;
use oxcl_nccl_sys::plugin::{Level, Logger, say, text};
use oxcl_nccl_sys::profiler::{Argument, Descriptor, Handle, Table, kind, state};
use serde_json::{Value, json};

/// Further events are passed over, so that a long job does not fill the memory.
const MOST_EVENTS: usize = 100_000;
/// NCCL's `NCCL_PROFILE` subsystem.
const SUBSYSTEM: u8 = 14;

/// The symbol that NCCL looks for.
#[unsafe(export_name = "ncclProfiler_v4")]
pub static PROFILER: Table = Table {
    name: c"Timeline".as_ptr(),
    init: Some(init),
    start_event: Some(start_event),
    stop_event: Some(stop_event),
    record_event_state: Some(record_event_state),
    finalize: Some(finalize),
};

struct Communicator {
    file: String,
    rank: c_int,
    logger: Logger,
}

struct Event {
    communicator: usize,
    name: String,
    category: &'static str,
    started_us: f64,
    stopped_us: Option<f64>,
    details: Value,
    states: Vec<Value>,
}

/// Contexts and handles are numbers, so a parent is still there when a child comes after it has stopped.
struct Book {
    last: usize,
    communicators: BTreeMap<usize, Communicator>,
    events: BTreeMap<usize, Event>,
}

fn book() -> MutexGuard<'static, Book> {
    static BOOK: Mutex<Book> =
        Mutex::new(Book { last: 0, communicators: BTreeMap::new(), events: BTreeMap::new() });
    BOOK.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Book {
    fn number(&mut self) -> *mut c_void {
        self.last += 1;
        std::ptr::without_provenance_mut(self.last)
    }
}

fn now_us() -> f64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos() as f64 / 1e3
}

#[allow(clippy::too_many_arguments)]
unsafe extern "C" fn init(
    context: *mut *mut c_void,
    mask: *mut c_int,
    name: *const c_char,
    hash: u64,
    hosts: c_int,
    ranks: c_int,
    rank: c_int,
    logger: Logger,
) -> Status {
    // SAFETY: the host gave this logger.
    let log = |level, message: &str| unsafe { say(logger, level, 1 << SUBSYSTEM, c"timeline", message) };
    let Ok(wanted) = std::env::var("NCCL_PROFILE_EVENT_MASK").map_or(Ok(255), |mask| mask.parse()) else {
        log(Level::WARN, "NCCL_PROFILE_EVENT_MASK must be a number");
        return Status::INVALID_ARGUMENT;
    };
    let prefix = std::env::var("NCCL_PROFILE_DUMP_FILE").unwrap_or_else(|_| "profile".to_owned());
    let mut book = book();
    let number = book.number();
    let file = format!("{prefix}_{hash:016x}_{rank}.json");
    book.communicators.insert(number.addr(), Communicator { file, rank, logger });
    // SAFETY: the host passes valid places, and a name that is null or a C string.
    let name = unsafe {
        (*context, *mask) = (number, wanted);
        text(name).unwrap_or_default()
    };
    log(Level::INFO, &format!("profiling {name:?}: rank {rank} of {ranks}, on {hosts} hosts"));
    Status::SUCCESS
}

/// An event's category, name and details.
///
/// # Safety
/// `event` is filled in for its kind.
unsafe fn describe(event: &Descriptor) -> (&'static str, Option<String>, Value) {
    // SAFETY: the kind says which part of the union is in use, and its strings are null or C strings.
    unsafe {
        match event.kind {
            kind::GROUP => ("Group", None, json!({})),
            kind::COLL => {
                let call = event.details.coll;
                let details = json!({
                    "seq": call.seq, "count": call.count, "datatype": text(call.datatype), "root": call.root,
                    "algorithm": text(call.algorithm), "protocol": text(call.protocol),
                    "channels": call.channels, "warps": call.warps,
                });
                ("Coll", text(call.func), details)
            }
            kind::P2P => {
                let call = event.details.p2p;
                let details =
                    json!({ "count": call.count, "datatype": text(call.datatype), "peer": call.peer });
                ("P2p", text(call.func), details)
            }
            kind::PROXY_OP => {
                let op = event.details.proxy_op;
                let details = json!({ "peer": op.peer, "steps": op.steps, "chunk": op.chunk_bytes, "send": op.is_send != 0 });
                ("ProxyOp", None, details)
            }
            kind::PROXY_STEP => ("ProxyStep", None, json!({ "step": event.details.proxy_step })),
            kind::PROXY_CTRL => ("ProxyCtrl", None, json!({})),
            kind::KERNEL_CH => ("KernelCh", None, json!({ "timer": event.details.kernel_ch.timer })),
            kind::NET_PLUGIN => ("NetPlugin", None, json!({ "plugin": event.details.net_plugin.id })),
            _ => ("Unknown", None, json!({})),
        }
    }
}

unsafe extern "C" fn start_event(
    context: *mut c_void,
    handle: *mut Handle,
    event: *mut Descriptor,
) -> Status {
    // SAFETY: the host passes a valid place, and a descriptor that is filled in.
    let (handle, parent, (category, name, mut details)) =
        unsafe { (&mut *handle, (*event).parent, describe(&*event)) };
    let mut book = book();
    *handle = std::ptr::null_mut();
    if book.events.len() < MOST_EVENTS {
        *handle = book.number();
        (details["id"], details["parent"]) = (handle.addr().into(), parent.addr().into());
        let (communicator, name) = (context.addr(), name.unwrap_or_else(|| category.to_owned()));
        let (started_us, stopped_us, states) = (now_us(), None, Vec::new());
        let event = Event { communicator, name, category, started_us, stopped_us, details, states };
        book.events.insert(handle.addr(), event);
    }
    Status::SUCCESS
}

unsafe extern "C" fn stop_event(handle: Handle) -> Status {
    book().events.entry(handle.addr()).and_modify(|event| event.stopped_us = Some(now_us()));
    Status::SUCCESS
}

unsafe extern "C" fn record_event_state(handle: Handle, code: c_int, argument: *mut Argument) -> Status {
    // SAFETY: the argument is null or valid, and the state says which part of it is in use.
    let value = unsafe {
        argument.as_ref().and_then(|argument| match code {
            state::SEND_WAIT | state::RECV_FLUSH_WAIT => Some(argument.bytes as u64),
            state::APPEND_END => Some(argument.appended as u64),
            state::KERNEL_CH_STOP => Some(argument.timer),
            _ => None,
        })
    };
    let note = |event: &mut Event| {
        event.states.push(json!({ "state": code, "after_us": now_us() - event.started_us, "value": value }));
    };
    book().events.entry(handle.addr()).and_modify(note);
    Status::SUCCESS
}

unsafe extern "C" fn finalize(context: *mut c_void) -> Status {
    let mut book = book();
    let Some(Communicator { file, rank, logger }) = book.communicators.remove(&context.addr()) else {
        return Status::INVALID_ARGUMENT;
    };
    let own = book.events.extract_if(.., |_, event| event.communicator == context.addr());
    // Events overlap without nesting, so each is a pair of asynchronous marks.
    let marks = own.flat_map(|(id, Event { name, category, started_us, stopped_us, mut details, states, .. })| {
        details["states"] = states.into();
        let mark = |phase, time, details| {
            json!({ "ph": phase, "ts": time, "name": name, "cat": category, "id": id, "pid": rank, "args": details })
        };
        [Some(mark("b", started_us, details)), stopped_us.map(|time| mark("e", time, json!({})))]
    });
    let Err(error) = std::fs::write(&file, Value::from_iter(marks.flatten()).to_string()) else {
        return Status::SUCCESS;
    };
    // SAFETY: `init` was given this logger.
    unsafe {
        say(logger, Level::WARN, 1 << SUBSYSTEM, c"timeline", &format!("cannot write {file}: {error}"))
    };
    Status::SYSTEM_ERROR
}
