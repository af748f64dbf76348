//! A net plugin for tests, which wraps the one at `STRICT_INNER` and is as awkward as the interface allows.
//!
//! It has two ports on one card, connects only at the third try, turns down every third request, and ends
//! receives early where it may. It aborts the process if its host breaks a rule, and counts what the host
//! uses. `STRICT_MODE` adds one of these:
//!
//! | Mode | Effect |
//! |---|---|
//! | `gpu` | Takes device memory and DMA-BUFs. What it receives reaches the GPU only in a flush |
//! | `stray-source`, `stray-target` | Moves the first page of each unpack row out of its buffer |
//! | `no-leases` | Refuses to register memory for direct transfers |
//! | `slow` | Holds back the end of each full slice that it sends |
//! | `few-connections` | Allows 4 connections |
//! | `keeps-open` | Refuses to close a connection that has requests open |
//! | `never-connect` | Asks for ever to be tried again |
//! | `fail-init`, `fail-connect`, `fail-isend` | That function logs a warning and fails |
//!
//! The host keeps NCCL's rules, which is what makes each pointer here valid.

#![allow(unsafe_code, unsafe_op_in_unsafe_fn, clippy::too_many_arguments)]

mod requests;

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_int};
use std::ops::Range;
use std::sync::{LazyLock, Mutex, MutexGuard, OnceLock};

use oxcl_cuda::Device;
use oxcl_cuda::placement::{Extent, is_on_device};
use oxcl_nccl_sys::Status;
use oxcl_nccl_sys::net::{self, CommConfig, DeviceHandle, Fused, Handle, Object, Properties, Table, unpack};
use oxcl_nccl_sys::plugin::{Kind, Level, Logger, Plugin};

/// What a host looks for.
#[unsafe(export_name = "ncclNetPlugin_v10")]
pub static PLUGIN: Table = Table {
    name: c"Strict".as_ptr(),
    init: Some(init),
    devices: Some(devices),
    get_properties: Some(get_properties),
    listen: Some(listen),
    connect: Some(connect),
    accept: Some(accept),
    reg_mr: Some(register),
    reg_mr_dma_buf: Some(register_dma_buf),
    dereg_mr: Some(deregister),
    isend: Some(requests::isend),
    irecv: Some(requests::irecv),
    iflush: Some(requests::iflush),
    test: Some(requests::test),
    close_send: Some(close::<true>),
    close_recv: Some(close::<false>),
    close_listen: Some(close_listen),
    get_device_mr: Some(get_device_mr),
    irecv_consumed: Some(requests::irecv_consumed),
    make_v_device: Some(make_v_device),
};

const MOST_GROUPED: usize = 4;
/// So short that a transfer of a few MiB meets the limit on requests.
const LONGEST: usize = 64 << 10;

static MODE: LazyLock<String> = LazyLock::new(|| std::env::var("STRICT_MODE").unwrap_or_default());
static LOGGER: OnceLock<Logger> = OnceLock::new();
static INNER: LazyLock<&'static Table> = LazyLock::new(|| {
    let plugin = Plugin::load(Kind::Net, std::env::var("STRICT_INNER").ok().as_deref(), &[net::VERSION]);
    // SAFETY: it was loaded for this version.
    unsafe { plugin.unwrap().table() }
});

struct Registration {
    connection: Object,
    range: Range<usize>,
    inner: Object,
    /// The driver's number for the allocation, if it is device memory.
    allocation: Option<u64>,
    /// Whether it is device memory that this plugin, and not the inner one, deals with.
    shadowed: bool,
}

#[derive(Default)]
struct State {
    counts: BTreeMap<String, u64>,
    /// Registrations and requests are numbers, and none is used twice.
    numbers: usize,
    registrations: BTreeMap<Object, Registration>,
    requests: BTreeMap<Object, requests::Request>,
    /// For each listener, the tries at accepting.
    listeners: BTreeMap<Object, u32>,
    queues: BTreeMap<Object, unpack::Handle>,
}

// SAFETY: its pointers are used only under the lock.
unsafe impl Send for State {}

fn state() -> MutexGuard<'static, State> {
    static STATE: LazyLock<Mutex<State>> = LazyLock::new(Mutex::default);
    STATE.lock().unwrap()
}

impl State {
    fn count(&mut self, what: impl Into<String>) -> u64 {
        let count = self.counts.entry(what.into()).or_default();
        *count += 1;
        *count
    }

    fn number(&mut self) -> Object {
        self.numbers += 8;
        self.numbers as Object
    }
}

/// How often the host has done `what`.
///
/// # Safety
/// `what` is a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn strict_count(what: *const c_char) -> u64 {
    state().counts.get(&*CStr::from_ptr(what).to_string_lossy()).copied().unwrap_or(0)
}

unsafe fn fails(function: &CStr) -> bool {
    let fails = MODE.strip_prefix("fail-") == function.to_str().ok();
    if fails {
        let format = c"%s found cable %d unplugged".as_ptr();
        LOGGER.get().unwrap()(Level::WARN, 0x10, c"strict".as_ptr(), 1, format, function.as_ptr(), 7);
    }
    fails
}

fn has_context() -> bool {
    Device::in_use().is_ok_and(|gpu| gpu.is_some())
}

unsafe extern "C" fn init(logger: Option<Logger>, profiler: Option<net::ProfilerCallback>) -> Status {
    assert!(LOGGER.set(logger.unwrap()).is_ok() && profiler.is_some(), "init runs once, with both callbacks");
    if fails(c"init") { Status::SYSTEM_ERROR } else { INNER.init.unwrap()(logger, profiler) }
}

unsafe extern "C" fn devices(count: *mut c_int) -> Status {
    *count = 2;
    Status::SUCCESS
}

unsafe extern "C" fn get_properties(device: c_int, out: *mut Properties) -> Status {
    let (status, out) = (INNER.get_properties.unwrap()(0, out), &mut *out);
    out.pci_path = [c"/pci/0000:3b:00.0", c"/pci/0000:3b:00.1", c""][device as usize].as_ptr();
    if out.net_device_type == net::DEVICE_HOST {
        (out.max_recvs, out.max_p2p_bytes) = (MOST_GROUPED as c_int, LONGEST);
    }
    if *MODE == "few-connections" {
        out.max_comms = 4;
    }
    if *MODE == "gpu" {
        out.ptr_support |= net::PTR_CUDA | net::PTR_DMABUF;
    }
    status
}

unsafe extern "C" fn make_v_device(out: *mut c_int, members: *mut Fused) -> Status {
    let Fused { ndevs, devs } = *members;
    state().count(format!("fused {:?}", &devs[..ndevs as usize]));
    *out = 2;
    Status::SUCCESS
}

unsafe extern "C" fn listen(device: c_int, handle: *mut Handle, out: *mut Object) -> Status {
    let (mut state, status) = (state(), INNER.listen.unwrap()(0, handle, out));
    assert!(handle.addr().is_multiple_of(8), "a handle must be aligned");
    state.count(format!("listened on device {device}"));
    state.listeners.insert(*out, 0);
    status
}

unsafe extern "C" fn connect(
    device: c_int,
    config: *mut CommConfig,
    handle: *mut Handle,
    out: *mut Object,
    gpu: *mut *mut DeviceHandle,
) -> Status {
    if fails(c"connect") {
        return Status::SYSTEM_ERROR;
    }
    // The tries are counted in the handle, so a host that passes a fresh copy never connects.
    let tries = &mut (*handle)[127];
    *tries = tries.saturating_add(1);
    if *tries < 3 || *MODE == "never-connect" {
        *out = Object::default();
        return Status::SUCCESS;
    }
    state().count(format!("connected from device {device} in class {}", (*config).traffic_class));
    INNER.connect.unwrap()(0, config, handle, out, gpu)
}

unsafe extern "C" fn accept(listener: Object, out: *mut Object, gpu: *mut *mut DeviceHandle) -> Status {
    let mut state = state();
    let tries = state.listeners.get_mut(&listener).expect("accept needs an open listener");
    (*tries, *out) = (*tries + 1, Object::default());
    let status = if *tries < 3 { Status::SUCCESS } else { INNER.accept.unwrap()(listener, out, gpu) };
    if !(*out).is_null() && has_context() {
        state.count("accepted in a context");
    }
    if let Some(gpu) = (*gpu).as_ref().filter(|_| !(*out).is_null()) {
        state.queues.insert(*out, *gpu.handle.cast());
    }
    status
}

unsafe extern "C" fn close_listen(listener: Object) -> Status {
    let mut state = state();
    state.listeners.remove(&listener).expect("a listener is closed once");
    state.count("closed listeners");
    INNER.close_listen.unwrap()(listener)
}

unsafe extern "C" fn register(
    connection: Object,
    data: *mut u8,
    bytes: usize,
    kind: c_int,
    out: *mut Object,
) -> Status {
    let (mut state, mut inner) = (state(), Object::default());
    let on_device = kind == net::PTR_CUDA;
    // The ends of a DMA-BUF may lie outside the buffer.
    let middle = data.addr() + bytes / 2;
    assert_eq!(on_device, is_on_device(middle as u64), "the kind of memory is wrong");
    assert!(!on_device || has_context(), "device memory is registered in its context");
    let allocation = Extent::around(middle as u64).filter(|_| on_device).map(|extent| extent.id);
    let is_stale = |known: &Registration| {
        known.range.contains(&middle) && known.allocation.is_some_and(|id| Some(id) != allocation)
    };
    assert!(!state.registrations.values().any(is_stale), "freed memory is still registered at this address");
    if *MODE == "no-leases" && state.registrations.values().any(|known| known.connection == connection) {
        state.count("refused registrations");
        return Status::SYSTEM_ERROR;
    }
    let shadowed = on_device && *MODE == "gpu";
    let status = INNER.reg_mr.unwrap()(
        connection,
        data,
        bytes,
        if shadowed { net::PTR_HOST } else { kind },
        &mut inner,
    );
    state.count(if on_device { "device registrations" } else { "host registrations" });
    *out = state.number();
    state.registrations.insert(
        *out,
        Registration { connection, range: data.addr()..data.addr() + bytes, inner, allocation, shadowed },
    );
    status
}

unsafe extern "C" fn register_dma_buf(
    connection: Object,
    data: *mut u8,
    bytes: usize,
    kind: c_int,
    offset: u64,
    descriptor: c_int,
    out: *mut Object,
) -> Status {
    assert!(*MODE == "gpu" && kind == net::PTR_CUDA, "DMA-BUF was not offered for this");
    assert!((data.addr() | bytes).is_multiple_of(4096) && offset == 0, "a DMA-BUF is whole pages");
    assert!(std::fs::read_link(format!("/proc/self/fd/{descriptor}")).is_ok(), "the DMA-BUF is not open");
    state().count("DMA-BUFs");
    register(connection, data, bytes, kind, out)
}

unsafe extern "C" fn get_device_mr(connection: Object, registration: Object, out: *mut Object) -> Status {
    let mut state = state();
    assert!(state.queues.contains_key(&connection), "the connection has no side on the GPU");
    assert_eq!(state.registrations[&registration].connection, connection);
    state.count("device handles");
    *out = registration;
    Status::SUCCESS
}

unsafe extern "C" fn deregister(connection: Object, registration: Object) -> Status {
    let mut state = state();
    let known = state.registrations.remove(&registration).expect("memory is deregistered once");
    assert_eq!(known.connection, connection, "a registration belongs to its connection");
    state.count("deregistrations");
    INNER.dereg_mr.unwrap()(connection, known.inner)
}

unsafe extern "C" fn close<const SENDS: bool>(connection: Object) -> Status {
    let mut state = state();
    assert!(
        state.registrations.values().all(|known| known.connection != connection),
        "memory is still registered"
    );
    if *MODE == "keeps-open" && state.requests.values().any(|request| request.connection == connection) {
        state.count("connections kept open");
        return Status::INTERNAL_ERROR;
    }
    state.count("closed connections");
    let status =
        if SENDS { INNER.close_send.unwrap()(connection) } else { INNER.close_recv.unwrap()(connection) };
    state.requests.retain(|_, request| request.connection != connection);
    status
}
