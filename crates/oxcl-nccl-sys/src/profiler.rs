//! Version 4 of NCCL's profiler plugins.

#![allow(missing_docs)]

use std::ffi::{c_char, c_int, c_void};

use crate::Status;
use crate::plugin::Logger;

/// The plugin's name for an event. Null means that it does not want the event.
pub type Handle = *mut c_void;

/// `ncclProfiler_v4_t`
#[repr(C)]
pub struct Table {
    pub name: *const c_char,
    pub init: Option<
        unsafe extern "C" fn(
            context: *mut *mut c_void,
            mask: *mut c_int,
            name: *const c_char,
            hash: u64,
            hosts: c_int,
            ranks: c_int,
            rank: c_int,
            logger: Logger,
        ) -> Status,
    >,
    pub start_event: Option<unsafe extern "C" fn(*mut c_void, *mut Handle, *mut Descriptor) -> Status>,
    pub stop_event: Option<unsafe extern "C" fn(Handle) -> Status>,
    pub record_event_state: Option<unsafe extern "C" fn(Handle, c_int, *mut Argument) -> Status>,
    pub finalize: Option<unsafe extern "C" fn(*mut c_void) -> Status>,
}

// SAFETY: a table is constant, and so is its name.
unsafe impl Sync for Table {}

/// The types of event, which are also the bits of the mask.
pub mod kind {
    pub const GROUP: u8 = 1;
    pub const COLL: u8 = 2;
    pub const P2P: u8 = 4;
    pub const PROXY_OP: u8 = 8;
    pub const PROXY_STEP: u8 = 16;
    pub const PROXY_CTRL: u8 = 32;
    pub const KERNEL_CH: u8 = 64;
    pub const NET_PLUGIN: u8 = 128;
}

/// `ncclProfilerEventState_v4_t`
pub mod state {
    use std::ffi::c_int;

    pub const SEND_GPU_WAIT: c_int = 8;
    pub const SEND_WAIT: c_int = 9;
    pub const RECV_WAIT: c_int = 10;
    pub const RECV_FLUSH_WAIT: c_int = 11;
    pub const RECV_GPU_WAIT: c_int = 12;
    pub const IDLE: c_int = 13;
    pub const ACTIVE: c_int = 14;
    pub const SLEEP: c_int = 15;
    pub const WAKEUP: c_int = 16;
    pub const APPEND: c_int = 17;
    pub const APPEND_END: c_int = 18;
    pub const IN_PROGRESS: c_int = 19;
    pub const SEND_PEER_WAIT: c_int = 20;
    pub const NET_PLUGIN_UPDATE: c_int = 21;
    pub const KERNEL_CH_STOP: c_int = 22;
}

/// `ncclProfilerEventDescr_v4_t`
#[repr(C)]
pub struct Descriptor {
    pub kind: u8,
    pub parent: Handle,
    pub rank: c_int,
    pub details: Details,
}

/// The part of a [`Descriptor`] that depends on its kind.
#[repr(C)]
pub union Details {
    pub bytes: [u8; 80],
    pub coll: Coll,
    pub p2p: P2p,
    pub proxy_op: ProxyOp,
    pub proxy_step: c_int,
    pub kernel_ch: KernelCh,
    pub net_plugin: NetPlugin,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Coll {
    pub seq: u64,
    pub func: *const c_char,
    pub input: *const c_void,
    pub output: *mut c_void,
    pub count: usize,
    pub root: c_int,
    pub datatype: *const c_char,
    pub channels: u8,
    pub warps: u8,
    pub algorithm: *const c_char,
    pub protocol: *const c_char,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct P2p {
    pub func: *const c_char,
    pub buffer: *mut c_void,
    pub datatype: *const c_char,
    pub count: usize,
    pub peer: c_int,
    pub channels: u8,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct ProxyOp {
    pub pid: c_int,
    pub channel: u8,
    pub peer: c_int,
    pub steps: c_int,
    pub chunk_bytes: c_int,
    pub is_send: c_int,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct KernelCh {
    pub channel: u8,
    pub timer: u64,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct NetPlugin {
    pub id: i64,
    pub data: *mut c_void,
}

/// `ncclProfilerEventStateArgs_v4_t`
#[repr(C)]
pub union Argument {
    pub bytes: usize,
    pub appended: c_int,
    pub data: *mut c_void,
    pub timer: u64,
}

#[cfg(target_pointer_width = "64")]
const _: () = {
    use std::mem::offset_of;
    assert!(size_of::<Table>() == 48 && size_of::<Descriptor>() == 104 && size_of::<Argument>() == 8);
    assert!(offset_of!(Descriptor, details) == 24 && offset_of!(Coll, algorithm) == 88 - 24);
    assert!(offset_of!(P2p, channels) == 60 - 24 && offset_of!(ProxyOp, is_send) == 44 - 24);
};
