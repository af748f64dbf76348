//! Version 10 of NCCL's net plugin interface, and the structures of device unpack.
//!
//! Fields have NCCL's names in Rust's spelling. `docs/plugins.md` has the rules of use.

#![allow(missing_docs)]

mod functions;

use std::ffi::{c_char, c_int, c_void};
use std::ptr;

pub use self::functions::{Functions, VERSIONS};
use crate::Status;
use crate::plugin::Logger;

/// The version of [`Table`].
pub const VERSION: u32 = 10;
/// The requests that a connection must take at once.
pub const MOST_REQUESTS: usize = 32;
/// The devices that one virtual device may fuse.
pub const MOST_FUSED: usize = 4;

/// Kinds of memory: bits of [`Properties::ptr_support`], and the `type` of a registration.
pub const PTR_HOST: c_int = 1;
pub const PTR_CUDA: c_int = 2;
pub const PTR_DMABUF: c_int = 4;

/// The values of [`Properties::net_device_type`].
pub const DEVICE_HOST: c_int = 0;
pub const DEVICE_UNPACK: c_int = 1;

/// In `irecv`'s request beforehand, it lets `test` report the end before the data has come.
pub const OPTIONAL_COMPLETION: Object = ptr::without_provenance_mut(1);

/// What a listener tells the rank that will connect to it.
pub type Handle = [u8; 128];

/// A listener, connection, registration or request of the plugin's.
pub type Object = *mut c_void;

/// `ncclProfilerCallback_t`: the event, an action, the request's profiler handle, the plugin's id and its data.
pub type ProfilerCallback = unsafe extern "C" fn(*mut Object, c_int, Object, i64, *mut c_void) -> Status;

/// `ncclNet_v10_t`. Any function may be null, though only four are allowed to be.
#[repr(C)]
#[derive(Debug, Clone, Copy)]
#[allow(clippy::type_complexity)]
pub struct Table {
    pub name: *const c_char,
    pub init: Option<unsafe extern "C" fn(Option<Logger>, Option<ProfilerCallback>) -> Status>,
    pub devices: Option<unsafe extern "C" fn(*mut c_int) -> Status>,
    pub get_properties: Option<unsafe extern "C" fn(c_int, *mut Properties) -> Status>,
    pub listen: Option<unsafe extern "C" fn(c_int, *mut Handle, *mut Object) -> Status>,
    pub connect: Option<
        unsafe extern "C" fn(
            c_int,
            *mut CommConfig,
            *mut Handle,
            *mut Object,
            *mut *mut DeviceHandle,
        ) -> Status,
    >,
    pub accept: Option<unsafe extern "C" fn(Object, *mut Object, *mut *mut DeviceHandle) -> Status>,
    pub reg_mr: Option<unsafe extern "C" fn(Object, *mut u8, usize, c_int, *mut Object) -> Status>,
    pub reg_mr_dma_buf:
        Option<unsafe extern "C" fn(Object, *mut u8, usize, c_int, u64, c_int, *mut Object) -> Status>,
    pub dereg_mr: Option<unsafe extern "C" fn(Object, Object) -> Status>,
    pub isend:
        Option<unsafe extern "C" fn(Object, *mut u8, usize, c_int, Object, Object, *mut Object) -> Status>,
    pub irecv: Option<
        unsafe extern "C" fn(
            Object,
            c_int,
            *mut *mut u8,
            *mut usize,
            *mut c_int,
            *mut Object,
            *mut Object,
            *mut Object,
        ) -> Status,
    >,
    pub iflush: Option<
        unsafe extern "C" fn(Object, c_int, *mut *mut u8, *mut c_int, *mut Object, *mut Object) -> Status,
    >,
    pub test: Option<unsafe extern "C" fn(Object, *mut c_int, *mut c_int) -> Status>,
    pub close_send: Option<unsafe extern "C" fn(Object) -> Status>,
    pub close_recv: Option<unsafe extern "C" fn(Object) -> Status>,
    pub close_listen: Option<unsafe extern "C" fn(Object) -> Status>,
    pub get_device_mr: Option<unsafe extern "C" fn(Object, Object, *mut Object) -> Status>,
    pub irecv_consumed: Option<unsafe extern "C" fn(Object, c_int, Object) -> Status>,
    pub make_v_device: Option<unsafe extern "C" fn(*mut c_int, *mut Fused) -> Status>,
}

// SAFETY: the name is a constant string, and the rest are functions.
unsafe impl Sync for Table {}

/// What a plugin exports as `ncclNetPlugin_v10`. NCCLX reads one more function there, so a null follows.
#[repr(C)]
#[derive(Debug)]
pub struct Exported(pub Table, pub Option<unsafe extern "C" fn()>);

/// `ncclNetVDeviceProps_v10_t`
#[repr(C)]
#[derive(Debug, Clone, Copy, Default)]
pub struct Fused {
    pub ndevs: c_int,
    pub devs: [c_int; MOST_FUSED],
}

/// `ncclNetProperties_v10_t`
#[repr(C)]
#[derive(Debug, Clone, Copy, Default)]
pub struct Properties {
    pub name: *const c_char,
    pub pci_path: *const c_char,
    pub guid: u64,
    pub ptr_support: c_int,
    pub reg_is_global: c_int,
    pub force_flush: c_int,
    /// In Mbit/s.
    pub speed: c_int,
    pub port: c_int,
    pub latency: f32,
    pub max_comms: c_int,
    pub max_recvs: c_int,
    pub net_device_type: c_int,
    pub net_device_version: c_int,
    pub v_props: Fused,
    pub max_p2p_bytes: usize,
    pub max_coll_bytes: usize,
}

/// `ncclNetCommConfig_v10_t`
#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct CommConfig {
    /// -1 if none is asked for.
    pub traffic_class: c_int,
}

/// `ncclNetDeviceHandle_v10_t`
#[repr(C)]
#[derive(Debug, Clone, Copy, Default)]
pub struct DeviceHandle {
    pub net_device_type: c_int,
    pub net_device_version: c_int,
    /// For unpack, an [`unpack::Handle`] that the GPU can read.
    pub handle: *mut c_void,
    pub size: usize,
    pub needs_proxy_progress: c_int,
}

/// `ncclProfilerNetSockDescr_v1_t`: the event that a plugin over sockets gives the profiler.
#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct SocketEvent {
    /// Always 1. It is a byte in C, where padding follows.
    pub kind: [u8; 8],
    pub fd: c_int,
    /// 0 for a send, 1 for a receive.
    pub op: c_int,
    pub length: usize,
}

impl SocketEvent {
    /// The plugin id that goes with it.
    pub const ID: i64 = 2 << 16 | 1;
}

/// How a plugin tells the GPU where the pages of a receive have landed.
pub mod unpack {
    /// The only [`Properties::net_device_version`](super::Properties) that there is.
    pub const VERSION: std::ffi::c_int = 7;
    /// The rows of a [`Queue`].
    pub const DEPTH: usize = 16;
    /// The longest receive.
    pub const SLICE_BYTES: usize = 4 << 20;
    pub const PAGE_BYTES: usize = 4096;
    /// The pages of one row.
    pub const SLICE_PAGES: usize = 2 * SLICE_BYTES / PAGE_BYTES;

    /// `loadMeta`
    #[repr(C, align(16))]
    #[derive(Debug, Clone, Copy)]
    pub struct Page {
        pub src_off: u32,
        pub len: u32,
        pub dst_off: u64,
    }

    /// `netUnpackMeta`
    #[repr(C)]
    #[derive(Debug)]
    pub struct Queue {
        pub mem: [[Page; SLICE_PAGES]; DEPTH],
        pub cnt: [u64; DEPTH],
    }

    /// `unpackNetDeviceHandle`
    #[repr(C)]
    #[derive(Debug, Clone, Copy, Default)]
    pub struct Handle {
        pub meta: *mut Queue,
        pub bounce_buf: *mut u8,
        /// Raised for each receive, and then taken modulo [`DEPTH`] as its row.
        pub head: u64,
    }
}

#[cfg(all(test, target_pointer_width = "64"))]
mod tests {
    use std::mem::offset_of;

    use super::*;

    macro_rules! layout {
        ($name:ty, $size:literal: $($field:ident $offset:literal)+) => {
            assert_eq!((size_of::<$name>(), [$(offset_of!($name, $field)),+]), ($size, [$($offset),+]));
        };
    }

    /// The figures are those that a C compiler gives for NCCL 2.27's headers.
    #[test]
    fn layouts_are_nccl_s() {
        layout!(Table, 160: name 0 init 8 devices 16 get_properties 24 listen 32 connect 40 accept 48 reg_mr 56
            reg_mr_dma_buf 64 dereg_mr 72 isend 80 irecv 88 iflush 96 test 104 close_send 112 close_recv 120
            close_listen 128 get_device_mr 136 irecv_consumed 144 make_v_device 152);
        layout!(Properties, 104: name 0 pci_path 8 guid 16 ptr_support 24 reg_is_global 28 force_flush 32
            speed 36 port 40 latency 44 max_comms 48 max_recvs 52 net_device_type 56 net_device_version 60
            v_props 64 max_p2p_bytes 88 max_coll_bytes 96);
        layout!(Fused, 20: ndevs 0 devs 4);
        layout!(DeviceHandle, 32: net_device_type 0 net_device_version 4 handle 8 size 16 needs_proxy_progress 24);
        layout!(SocketEvent, 24: kind 0 fd 8 op 12 length 16);
        layout!(unpack::Page, 16: src_off 0 len 4 dst_off 8);
        layout!(unpack::Queue, 524416: mem 0 cnt 524288);
        layout!(unpack::Handle, 24: meta 0 bounce_buf 8 head 16);
        assert_eq!(
            (size_of::<Exported>(), size_of::<CommConfig>(), align_of::<unpack::Page>()),
            (168, 4, 16)
        );
    }
}
