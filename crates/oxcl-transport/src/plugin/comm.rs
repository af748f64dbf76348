//! A plugin's listeners, connections and requests, each closed by its drop.

use std::ffi::c_int;
use std::ptr::{self, NonNull};

use oxcl_core::{Error, lock};
use oxcl_nccl_sys::net::{self, CommConfig, DeviceHandle, Object, unpack};
use oxcl_nccl_sys::plugin;
use oxcl_trace::profile::net_parent;

use super::Terms;
use super::load::{Nic, call};
use super::registry::{Key, Registry};
use crate::LinkError;

/// The most buffers that we put in one receive.
pub(super) const MOST_GROUPED: usize = 8;

type Lengths = [Option<usize>; MOST_GROUPED];

impl From<plugin::Error> for LinkError {
    fn from(error: plugin::Error) -> Self {
        Error::System { message: error.to_string() }.into()
    }
}

/// Plugins keep structs in a handle, and their progress between two tries at connecting.
#[repr(C, align(16))]
pub(super) struct Handle(pub net::Handle);

/// An open request. The plugin forgets it once [`Comm::test`] has reported its end.
#[derive(Debug, Clone, Copy)]
pub(super) struct Request(NonNull<std::ffi::c_void>);

// SAFETY: NCCL too uses a connection's objects from several threads, one at a time.
unsafe impl Send for Request {}

/// Registered bytes, and the tag by which a send finds its buffer in a receive.
#[derive(Debug, Clone, Copy)]
pub(super) struct Part {
    pub address: u64,
    pub len: usize,
    pub tag: c_int,
    pub key: Key,
}

pub(super) struct Listener {
    nic: Nic,
    raw: Object,
    /// Where a plugin that unpacks describes the connection's queue.
    gpu: Option<Box<DeviceHandle>>,
}

// SAFETY: as for `Request`.
unsafe impl Send for Listener {}

impl Listener {
    pub fn new(nic: Nic) -> Result<(Self, Handle), LinkError> {
        let (mut handle, mut raw) = (Handle([0; 128]), Object::default());
        // SAFETY: both are valid places for the answers.
        unsafe { call!(nic.net, listen(nic.number, &mut handle.0, &mut raw)) }?;
        if raw.is_null() {
            return Err(nic.net.plugin.failing("listen gave no listener").into());
        }
        let (net_device_type, net_device_version) = (net::DEVICE_UNPACK, unpack::VERSION);
        let gpu = DeviceHandle { net_device_type, net_device_version, ..DeviceHandle::default() };
        Ok((Self { nic, raw, gpu: nic.unpacks.then(|| Box::new(gpu)) }, handle))
    }

    pub fn accept(&mut self) -> Result<Option<Comm>, LinkError> {
        let (mut raw, mut gpu) =
            (Object::default(), self.gpu.as_deref_mut().map_or(ptr::null_mut(), ptr::from_mut));
        // SAFETY: the listener is open, and the others are valid places for the answers.
        unsafe { call!(self.nic.net, accept(self.raw, &mut raw, &mut gpu)) }?;
        // The plugin may have filled in our device handle, or pointed to one of its own.
        let comm = || Comm {
            nic: self.nic,
            raw,
            sends: false,
            registry: Registry::default(),
            gpu,
            _ours: self.gpu.take(),
        };
        Ok((!raw.is_null()).then(comm))
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        // SAFETY: the listener is open.
        _ = unsafe { call!(self.nic.net, close_listen(self.raw)) };
    }
}

/// One end of a one-way connection. After its drop, the plugin touches no buffer of an unfinished request.
pub(super) struct Comm {
    pub nic: Nic,
    pub raw: Object,
    sends: bool,
    pub registry: Registry,
    gpu: *mut DeviceHandle,
    _ours: Option<Box<DeviceHandle>>,
}

// SAFETY: as for `Request`.
unsafe impl Send for Comm {}

fn column<T: Default>(parts: &[Part], field: impl Fn(&Part) -> T) -> [T; MOST_GROUPED] {
    assert!(parts.len() <= MOST_GROUPED);
    std::array::from_fn(|at| parts.get(at).map(&field).unwrap_or_default())
}

impl Comm {
    /// One try at connecting. Each try must have the same `handle`.
    pub fn connect(terms: &Terms, handle: &mut Handle) -> Result<Option<Self>, LinkError> {
        let mut config = CommConfig { traffic_class: terms.traffic_class.map_or(-1, |class| class as c_int) };
        let (nic, mut raw, mut gpu) = (terms.nic, Object::default(), ptr::null_mut());
        // SAFETY: the handle is from a rank of this job with the same plugin; the rest are valid places.
        unsafe { call!(nic.net, connect(nic.number, &mut config, &mut handle.0, &mut raw, &mut gpu)) }?;
        Ok((!raw.is_null()).then(|| Self {
            nic,
            raw,
            sends: true,
            registry: Registry::default(),
            gpu,
            _ours: None,
        }))
    }

    /// The address of the connection's [`unpack::Handle`], if the plugin gave one.
    pub fn unpack_handle(&self) -> Option<u64> {
        // SAFETY: the device handle is null, or lives as long as the connection.
        unsafe { self.gpu.as_ref() }.map(|gpu| gpu.handle as u64).filter(|&address| address != 0)
    }

    /// `None` if the plugin wants to be asked again.
    ///
    /// # Safety
    /// The bytes stay valid and unchanged until the request ends or the connection drops.
    pub unsafe fn send(&mut self, part: Part) -> Result<Option<Request>, LinkError> {
        let (Part { address, len, tag, key }, mut request) = (part, Object::default());
        let _turn = lock(&self.nic.net.turn);
        // SAFETY: the caller's promise.
        unsafe {
            call!(
                self.nic.net,
                isend(self.raw, address as *mut u8, len, tag, key.0, net_parent(), &mut request)
            )
        }?;
        Ok(NonNull::new(request).map(Request))
    }

    /// One receive for all of `parts`. If the bytes `show_their_arrival`, the request may end before they come.
    ///
    /// # Safety
    /// The bytes are the plugin's to write until they have come or the connection drops.
    pub unsafe fn receive(
        &mut self,
        parts: &[Part],
        show_their_arrival: bool,
    ) -> Result<Option<Request>, LinkError> {
        let mut request = if show_their_arrival { net::OPTIONAL_COMPLETION } else { Object::default() };
        let (mut data, mut lens) =
            (column(parts, |part| part.address as *mut u8), column(parts, |part| part.len));
        let (mut tags, mut keys) = (column(parts, |part| part.tag), column(parts, |part| part.key.0));
        let (mut parents, count) = ([net_parent(); MOST_GROUPED], parts.len() as c_int);
        let (data, lens, tags) = (data.as_mut_ptr(), lens.as_mut_ptr(), tags.as_mut_ptr());
        let (keys, parents) = (keys.as_mut_ptr(), parents.as_mut_ptr());
        let _turn = lock(&self.nic.net.turn);
        // SAFETY: each array has `count` entries, and the caller vouches for the buffers.
        unsafe {
            call!(self.nic.net, irecv(self.raw, count, data, lens, tags, keys, parents, &mut request))
        }?;
        // A plugin that has no room may leave the request as it was.
        Ok(NonNull::new(request).filter(|_| request != net::OPTIONAL_COMPLETION).map(Request))
    }

    /// Has what was received into `parts` made visible to the GPU. `None` if it already is.
    pub fn flush(&mut self, parts: &[Part]) -> Result<Option<Request>, LinkError> {
        let (mut data, mut keys) =
            (column(parts, |part| part.address as *mut u8), column(parts, |part| part.key.0));
        let (mut lens, mut request) = (column(parts, |part| part.len as c_int), Object::default());
        let (count, data, lens) = (parts.len() as c_int, data.as_mut_ptr(), lens.as_mut_ptr());
        let _turn = lock(&self.nic.net.turn);
        // SAFETY: each array has `count` entries, which describe registered memory.
        unsafe { call!(self.nic.net, iflush(self.raw, count, data, lens, keys.as_mut_ptr(), &mut request)) }?;
        Ok(NonNull::new(request).map(Request))
    }

    /// The length of each of the request's messages, if it has ended. Some plugins do not say, as NCCL never asks.
    ///
    /// # Safety
    /// The request is this connection's, and has not been seen to end.
    pub unsafe fn test(&mut self, request: Request) -> Result<Option<Lengths>, LinkError> {
        let (mut done, mut lens) = (0, [-1; MOST_GROUPED]);
        let _turn = lock(&self.nic.net.turn);
        // SAFETY: the caller's promise, and no request has more buffers than `lens` has room for.
        unsafe { call!(self.nic.net, test(request.0.as_ptr(), &mut done, lens.as_mut_ptr())) }?;
        Ok((done != 0).then(|| lens.map(|len| len.try_into().ok())))
    }

    /// Says that nothing will read what the plugin holds for a receive of `count` buffers.
    ///
    /// # Safety
    /// The receive is this connection's and has ended, and this is said once.
    pub unsafe fn consume(&mut self, request: Request, count: usize) -> Result<(), LinkError> {
        if self.nic.net.functions.has_irecv_consumed() {
            let _turn = lock(&self.nic.net.turn);
            // SAFETY: the caller's promise.
            unsafe { call!(self.nic.net, irecv_consumed(self.raw, count as c_int, request.0.as_ptr())) }?;
        }
        Ok(())
    }

    /// Closes it, unless that was tried before. False if the plugin refuses, as some do while requests are open.
    pub fn close(&mut self) -> bool {
        self.registry = Registry::default();
        let (net, raw) = (self.nic.net, std::mem::take(&mut self.raw));
        // SAFETY: the connection is open, and is forgotten here.
        raw.is_null()
            || unsafe { if self.sends { call!(net, close_send(raw)) } else { call!(net, close_recv(raw)) } }
                .is_ok()
    }
}

impl Drop for Comm {
    fn drop(&mut self) {
        self.close();
    }
}
