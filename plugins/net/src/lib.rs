//! An NCCL net plugin over TCP, for oxcl and for NCCL itself. See `docs/plugins.md`.
//!
//! This file is the C interface. The plugin has no thread: bytes move while its host calls `test`.
//! The host keeps NCCL's rules, which is what makes each pointer here valid.

#![allow(unsafe_code, clippy::too_many_arguments)]

mod connect;
mod devices;
mod host;
mod receive;
mod send;
mod unpack;

use std::ffi::c_int;
use std::io;
use std::sync::{Mutex, MutexGuard, PoisonError};

use oxcl_cuda::Device;
use oxcl_nccl_sys::Status;
use oxcl_nccl_sys::net::{self, CommConfig, DeviceHandle, Fused, Handle, Object, Properties};
use oxcl_nccl_sys::plugin::Logger;

use self::connect::Listener;
use self::host::status;
use self::receive::{Receiver, Target};
use self::send::Sender;

/// The one symbol that a host looks for.
#[unsafe(export_name = "ncclNetPlugin_v10")]
pub static PLUGIN: net::Exported = net::Exported(
    net::Table {
        name: c"Example".as_ptr(),
        init: Some(init),
        devices: Some(count_devices),
        get_properties: Some(get_properties),
        listen: Some(listen),
        connect: Some(connect),
        accept: Some(accept),
        reg_mr: Some(register),
        reg_mr_dma_buf: None,
        dereg_mr: Some(deregister),
        isend: Some(isend),
        irecv: Some(irecv),
        iflush: Some(iflush),
        test: Some(test),
        close_send: Some(close::<Mutex<Connection>>),
        close_recv: Some(close::<Mutex<Connection>>),
        close_listen: Some(close::<Listener>),
        get_device_mr: None,
        irecv_consumed: Some(irecv_consumed),
        make_v_device: Some(make_v_device),
    },
    None,
);

/// In front of each message: its length and its tag.
const PREFIX: usize = 8;

enum Connection {
    Send(Sender),
    Receive(Receiver),
}

/// What a request points at. `test` is given nothing else, so it leads to the connection.
struct Ticket(Box<Object>);

impl Ticket {
    fn request(&self) -> Object {
        (&raw const *self.0).cast_mut().cast()
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn misuse(what: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, what)
}

/// `None` where a socket's call would block.
fn attempt<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) => {
            Ok(None)
        }
        outcome => outcome.map(Some),
    }
}

fn give<T>(object: T) -> Object {
    Box::into_raw(Box::new(object)).cast()
}

unsafe fn borrow<'a>(connection: Object) -> MutexGuard<'a, Connection> {
    // SAFETY: `connect` or `accept` made it, and it is not closed.
    lock(unsafe { &*connection.cast() })
}

unsafe extern "C" fn close<T>(object: Object) -> Status {
    if !object.is_null() {
        // SAFETY: `give` made it from a `T`, and the host closes it once.
        drop(unsafe { Box::<T>::from_raw(object.cast()) });
    }
    Status::SUCCESS
}

extern "C" fn init(logger: Option<Logger>, profiler: Option<net::ProfilerCallback>) -> Status {
    host::remember(logger, profiler);
    status(devices::discover)
}

unsafe extern "C" fn count_devices(count: *mut c_int) -> Status {
    // SAFETY: it is the host's place for the answer.
    unsafe { count.write(devices::count()) };
    Status::SUCCESS
}

unsafe extern "C" fn get_properties(device: c_int, out: *mut Properties) -> Status {
    // SAFETY: it is the host's place for the answer.
    status(|| devices::properties(device).map(|properties| unsafe { out.write(properties) }))
}

unsafe extern "C" fn make_v_device(out: *mut c_int, members: *mut Fused) -> Status {
    // SAFETY: both are the host's.
    status(|| unsafe { devices::fuse(*members).map(|device| out.write(device)) })
}

unsafe extern "C" fn listen(device: c_int, handle: *mut Handle, out: *mut Object) -> Status {
    status(|| {
        // SAFETY: both are the host's places for the answers.
        unsafe { out.write(give(Listener::new(devices::address(device)?, &mut *handle)?)) };
        Ok(())
    })
}

unsafe extern "C" fn connect(
    _device: c_int,
    config: *mut CommConfig,
    handle: *mut Handle,
    out: *mut Object,
    _: *mut *mut DeviceHandle,
) -> Status {
    // SAFETY: all are the host's, and it passes the same handle each time.
    status(|| unsafe {
        let class = config.as_ref().and_then(|config| u32::try_from(config.traffic_class).ok());
        let sender = connect::dial(&mut *handle, class)?.map(Sender::new);
        out.write(sender.map_or(Object::default(), |sender| give(Mutex::new(Connection::Send(sender)))));
        Ok(())
    })
}

unsafe extern "C" fn accept(listener: Object, out: *mut Object, gpu: *mut *mut DeviceHandle) -> Status {
    // SAFETY: `listen` made the listener. A host that wants a device handle brings the memory for it.
    status(|| unsafe {
        out.write(Object::default());
        let Some(socket) = (*listener.cast::<Listener>()).accept()? else { return Ok(()) };
        let wanted = gpu.as_ref().and_then(|gpu| gpu.as_mut()).filter(|_| devices::unpacks());
        let receiver = Receiver::new(socket, wanted.map(unpack::Landing::new));
        out.write(give(Mutex::new(Connection::Receive(receiver))));
        Ok(())
    })
}

/// A socket needs no registration, so the handle only says which GPU has the memory, if one does.
unsafe extern "C" fn register(
    connection: Object,
    data: *mut u8,
    _: usize,
    kind: c_int,
    out: *mut Object,
) -> Status {
    // SAFETY: the connection is open, and `out` is the host's place for the answer.
    status(|| unsafe {
        out.write(Object::default());
        if kind == net::PTR_HOST {
            return Ok(());
        }
        if !devices::unpacks() {
            return Err(misuse("only host memory can be registered"));
        }
        let gpu = Device::holding(data as u64).map_err(io::Error::other)?;
        let gpu = gpu.ok_or_else(|| misuse("the memory is not on a GPU"))?;
        if let Connection::Receive(Receiver { landing: Some(landing), .. }) = &mut *borrow(connection) {
            landing.pin(gpu)?;
        }
        out.write(std::ptr::from_ref(gpu).cast_mut().cast());
        Ok(())
    })
}

extern "C" fn deregister(_connection: Object, _registration: Object) -> Status {
    Status::SUCCESS
}

unsafe extern "C" fn isend(
    connection: Object,
    data: *mut u8,
    len: usize,
    tag: c_int,
    registration: Object,
    parent: Object,
    out: *mut Object,
) -> Status {
    // SAFETY: the connection is open, `register` made the handle, and the data stays until the request ends.
    status(|| unsafe {
        let Connection::Send(sender) = &mut *borrow(connection) else { return Err(misuse("not a sender")) };
        let (ticket, gpu) = (Ticket(Box::new(connection)), registration.cast::<Device>().as_ref());
        out.write(sender.post(ticket, data, len, tag, gpu, parent)?);
        Ok(())
    })
}

/// Receives always complete in full, which is right also where the host says that they need not.
unsafe extern "C" fn irecv(
    connection: Object,
    count: c_int,
    data: *mut *mut u8,
    lens: *mut usize,
    tags: *mut c_int,
    registrations: *mut Object,
    parents: *mut Object,
    out: *mut Object,
) -> Status {
    // SAFETY: the connection is open, each array has `count` entries, and the buffers stay until the end.
    status(|| unsafe {
        let Connection::Receive(receiver) = &mut *borrow(connection) else {
            return Err(misuse("not a receiver"));
        };
        let targets = (0..count.max(0) as usize).map(|at| Target {
            data: *data.add(at),
            room: *lens.add(at),
            tag: *tags.add(at),
            on_device: !(*registrations.add(at)).is_null(),
            got: None,
        });
        let parent = parents.as_ref().copied().unwrap_or_default();
        out.write(receiver.post(Ticket(Box::new(connection)), targets.collect(), parent)?);
        Ok(())
    })
}

/// The CPU has written everything by the time that a receive ends.
unsafe extern "C" fn iflush(
    _connection: Object,
    _count: c_int,
    _data: *mut *mut u8,
    _lens: *mut c_int,
    _registrations: *mut Object,
    out: *mut Object,
) -> Status {
    // SAFETY: it is the host's place for the answer.
    unsafe { out.write(Object::default()) };
    Status::SUCCESS
}

unsafe extern "C" fn test(request: Object, done: *mut c_int, lens: *mut c_int) -> Status {
    // SAFETY: the request is an open ticket's, and `lens` is null or has room for each of its buffers.
    status(|| unsafe {
        done.write(0);
        let report = |at, len: usize| {
            done.write(1);
            if !lens.is_null() {
                lens.add(at).write(len as c_int);
            }
        };
        match &mut *borrow(*request.cast::<Object>()) {
            Connection::Send(sender) => sender.test(request, report),
            Connection::Receive(receiver) => receiver.test(request, report),
        }
    })
}

unsafe extern "C" fn irecv_consumed(connection: Object, _count: c_int, request: Object) -> Status {
    // SAFETY: the connection is open.
    status(|| match &mut *unsafe { borrow(connection) } {
        Connection::Receive(receiver) => receiver.consume(request),
        Connection::Send(_) => Err(misuse("not a receiver")),
    })
}
