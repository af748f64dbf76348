//! Calls a net plugin of any version in [`VERSIONS`] with the arguments of version 10.
//!
//! All versions keep their functions in one order, and later ones have more at the end.
//!
//! | Version | What it has over the one before |
//! |---|---|
//! | 7 | Device handles, `getDeviceMr`, `irecvConsumed`, and 32 requests in place of 8 |
//! | 8 | Registrations of 2 GiB and more, and `regIsGlobal` |
//! | 9 | Messages of any length, optional completion, `forceFlush` and `makeVDevice` |
//! | 10 | Traffic classes, and the profiler |

// Each function asks of its arguments what NCCL's interface does.
#![allow(clippy::missing_safety_doc, clippy::too_many_arguments)]

use std::ffi::{c_char, c_int};
use std::mem::offset_of;

use super::{
    CommConfig, DeviceHandle, Fused, Handle, MOST_REQUESTS, OPTIONAL_COMPLETION, Object, ProfilerCallback,
    Properties, Table,
};
use crate::Status;
use crate::plugin::{Logger, Plugin};

/// The versions that NCCL 2.27 takes.
pub const VERSIONS: [u32; 5] = [6, 7, 8, 9, 10];
/// The longest message before version 9.
const LONGEST: usize = 1 << 30;
/// The most buffers that NCCL puts in one receive.
const MOST_BUFFERS: usize = 32;

/// The properties before version 9. `GLOBAL` is 1 from version 8, and version 6 ends at `max_recvs`.
#[repr(C)]
struct OldProperties<const GLOBAL: usize> {
    name: *const c_char,
    pci_path: *const c_char,
    guid: u64,
    ptr_support: c_int,
    reg_is_global: [c_int; GLOBAL],
    speed: c_int,
    port: c_int,
    latency: f32,
    max_comms: c_int,
    max_recvs: c_int,
    net_device_type: c_int,
    net_device_version: c_int,
}

/// A net plugin's functions. Each gives `None` if the plugin lacks it.
#[derive(Debug, Clone)]
pub struct Functions(Plugin);

/// Calls a function whose parameters, in this plugin's version, have the types of these arguments.
macro_rules! call {
    ($self:ident.$name:ident($($argument:expr),*)) => {
        $self
            .read::<unsafe extern "C" fn($(call!(@infer $argument)),*) -> Status>(offset_of!(Table, $name))
            .map(|function| function($($argument),*))
    };
    (@infer $argument:expr) => { _ };
}

/// Declares the functions that have one type in every version that has them.
macro_rules! alike {
    ($($name:ident($($argument:ident: $type:ty),*);)+) => {$(
        pub unsafe fn $name(&self, $($argument: $type),*) -> Option<Status> {
            // SAFETY: that is its type, and the caller vouches for the arguments.
            unsafe { call!(self.$name($($argument),*)) }
        }
    )+};
}

impl Functions {
    /// # Safety
    /// `plugin` is a net plugin of one of the [`VERSIONS`].
    pub unsafe fn new(plugin: Plugin) -> Self {
        Self(plugin)
    }

    /// The function at this offset of a [`Table`]. It is read anew each time, since some plugins fill their table
    /// in `init`.
    unsafe fn read<F>(&self, offset: usize) -> Option<F> {
        let end = match self.0.version {
            ..=6 => offset_of!(Table, get_device_mr),
            7 | 8 => offset_of!(Table, make_v_device),
            _ => size_of::<Table>(),
        };
        // SAFETY: the place lies in the table, and the caller names the type of the function there.
        (offset < end).then(|| unsafe { self.0.address().byte_add(offset).cast::<Option<F>>().read() })?
    }

    fn has(&self, offset: usize) -> bool {
        // SAFETY: the function is not called.
        unsafe { self.read::<unsafe extern "C" fn()>(offset) }.is_some()
    }

    pub fn has_reg_mr_dma_buf(&self) -> bool {
        self.has(offset_of!(Table, reg_mr_dma_buf))
    }

    pub fn has_get_device_mr(&self) -> bool {
        self.has(offset_of!(Table, get_device_mr))
    }

    pub fn has_irecv_consumed(&self) -> bool {
        self.has(offset_of!(Table, irecv_consumed))
    }

    pub fn has_make_v_device(&self) -> bool {
        self.has(offset_of!(Table, make_v_device))
    }

    /// The requests that a connection takes at once.
    pub fn most_requests(&self) -> usize {
        if self.0.version <= 6 { 8 } else { MOST_REQUESTS }
    }

    /// Whether `accept` may wait for the peer. No version allows that, but Google's FastSocket does it.
    pub fn may_block_in_accept(&self) -> bool {
        self.0.version <= 6
    }

    alike! {
        devices(count: *mut c_int);
        listen(device: c_int, handle: *mut Handle, listener: *mut Object);
        reg_mr_dma_buf(
            comm: Object, data: *mut u8, bytes: usize, kind: c_int, offset: u64, fd: c_int, key: *mut Object
        );
        dereg_mr(comm: Object, key: Object);
        iflush(
            comm: Object, count: c_int, data: *mut *mut u8, lens: *mut c_int, keys: *mut Object,
            request: *mut Object
        );
        test(request: Object, done: *mut c_int, lens: *mut c_int);
        close_send(comm: Object);
        close_recv(comm: Object);
        close_listen(listener: Object);
        get_device_mr(comm: Object, key: Object, on_device: *mut Object);
        irecv_consumed(comm: Object, count: c_int, request: Object);
        make_v_device(device: *mut c_int, members: *mut Fused);
    }

    pub unsafe fn init(&self, logger: Logger, profiler: ProfilerCallback) -> Option<Status> {
        // SAFETY: each arm has the type of its versions, and the caller vouches for the arguments.
        unsafe {
            match self.0.version {
                ..=9 => call!(self.init(logger)),
                _ => call!(self.init(logger, profiler)),
            }
        }
    }

    pub unsafe fn get_properties(&self, device: c_int, out: &mut Properties) -> Option<Status> {
        // SAFETY: as in `init`.
        unsafe {
            match self.0.version {
                ..=7 => self.old_properties::<0>(device, out),
                8 => self.old_properties::<1>(device, out),
                _ => call!(self.get_properties(device, &raw mut *out)),
            }
        }
    }

    unsafe fn old_properties<const GLOBAL: usize>(
        &self,
        device: c_int,
        out: &mut Properties,
    ) -> Option<Status> {
        // SAFETY: zero is a value of each field.
        let mut old: OldProperties<GLOBAL> = unsafe { std::mem::zeroed() };
        // SAFETY: the caller has picked the layout of this version.
        let status = unsafe { call!(self.get_properties(device, &raw mut old)) };
        *out = Properties {
            name: old.name,
            pci_path: old.pci_path,
            guid: old.guid,
            ptr_support: old.ptr_support,
            reg_is_global: old.reg_is_global.first().copied().unwrap_or(0),
            force_flush: 0,
            speed: old.speed,
            port: old.port,
            latency: old.latency,
            max_comms: old.max_comms,
            max_recvs: old.max_recvs,
            net_device_type: old.net_device_type,
            net_device_version: old.net_device_version,
            v_props: Fused { ndevs: 1, devs: [device, 0, 0, 0] },
            max_p2p_bytes: LONGEST,
            max_coll_bytes: LONGEST,
        };
        status
    }

    pub unsafe fn connect(
        &self,
        device: c_int,
        config: *mut CommConfig,
        handle: *mut Handle,
        comm: *mut Object,
        gpu: *mut *mut DeviceHandle,
    ) -> Option<Status> {
        // SAFETY: as in `init`.
        unsafe {
            match self.0.version {
                ..=6 => call!(self.connect(device, handle, comm)),
                7..=9 => call!(self.connect(device, handle, comm, gpu)),
                _ => call!(self.connect(device, config, handle, comm, gpu)),
            }
        }
    }

    pub unsafe fn accept(
        &self,
        listener: Object,
        comm: *mut Object,
        gpu: *mut *mut DeviceHandle,
    ) -> Option<Status> {
        // SAFETY: as in `init`.
        unsafe {
            match self.0.version {
                ..=6 => call!(self.accept(listener, comm)),
                _ => call!(self.accept(listener, comm, gpu)),
            }
        }
    }

    pub unsafe fn reg_mr(
        &self,
        comm: Object,
        data: *mut u8,
        bytes: usize,
        kind: c_int,
        key: *mut Object,
    ) -> Option<Status> {
        // SAFETY: as in `init`.
        unsafe {
            match (self.0.version, c_int::try_from(bytes)) {
                (..=7, Ok(bytes)) => call!(self.reg_mr(comm, data, bytes, kind, key)),
                (..=7, Err(_)) => Some(Status::INVALID_ARGUMENT),
                _ => call!(self.reg_mr(comm, data, bytes, kind, key)),
            }
        }
    }

    /// `len` is at most the device's `max_p2p_bytes`.
    pub unsafe fn isend(
        &self,
        comm: Object,
        data: *mut u8,
        len: usize,
        tag: c_int,
        key: Object,
        parent: Object,
        request: *mut Object,
    ) -> Option<Status> {
        // SAFETY: as in `init`.
        unsafe {
            match self.0.version {
                ..=8 => call!(self.isend(comm, data, len as c_int, tag, key, request)),
                9 => call!(self.isend(comm, data, len, tag, key, request)),
                _ => call!(self.isend(comm, data, len, tag, key, parent, request)),
            }
        }
    }

    /// Each of `lens` is at most the device's `max_p2p_bytes`.
    pub unsafe fn irecv(
        &self,
        comm: Object,
        count: c_int,
        data: *mut *mut u8,
        lens: *mut usize,
        tags: *mut c_int,
        keys: *mut Object,
        parents: *mut Object,
        request: *mut Object,
    ) -> Option<Status> {
        // SAFETY: as in `init`.
        unsafe {
            match self.0.version {
                ..=8 => {
                    let mut short = [0; MOST_BUFFERS];
                    (0..count as usize).for_each(|at| short[at] = lens.add(at).read() as c_int);
                    if *request == OPTIONAL_COMPLETION {
                        *request = Object::default();
                    }
                    call!(self.irecv(comm, count, data, short.as_mut_ptr(), tags, keys, request))
                }
                9 => call!(self.irecv(comm, count, data, lens, tags, keys, request)),
                _ => call!(self.irecv(comm, count, data, lens, tags, keys, parents, request)),
            }
        }
    }
}
