//! Gloo's connections between all ranks of a group, and the calls that use them.

use std::ffi::{CStr, CString, c_char, c_void};
use std::fmt;
use std::mem::MaybeUninit;
use std::net::IpAddr;
use std::ptr::{null, null_mut};
use std::sync::Arc;
use std::time::Duration;

use oxcl_core::reduce::{Input, Reducer};

use crate::abi::{self, Complaint, Status};
use crate::{Gloo, Kind};

/// Why Gloo did not finish something. The mesh is of no more use afterwards.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Failure {
    /// The caller's [`Vigil`] or [`Directory`] said no.
    GaveUp,
    /// A connection broke, perhaps through a peer's fault.
    ConnectionLost(String),
    /// Any other exception.
    Other(String),
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::GaveUp => f.write_str("it was told to stop"),
            Self::ConnectionLost(text) | Self::Other(text) => f.write_str(text),
        }
    }
}

#[inline]
pub(crate) fn attempt(call: impl FnOnce(*mut Complaint) -> Status) -> Result<(), Failure> {
    let mut complaint = MaybeUninit::<Complaint>::zeroed();
    let status = call(complaint.as_mut_ptr());
    // SAFETY: any bytes are a complaint.
    let text = || unsafe { complaint.assume_init_ref() }.text();
    match status {
        abi::DONE => Ok(()),
        abi::GAVE_UP => Err(Failure::GaveUp),
        abi::CONNECTION_LOST => Err(Failure::ConnectionLost(text())),
        _ => Err(Failure::Other(text())),
    }
}

/// What Gloo sends its data over.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Network {
    /// TCP, listening on this address alone.
    Tcp(IpAddr),
    /// Port 1 of the first InfiniBand or RoCE device.
    Ibverbs,
}

/// Where the ranks leave their addresses for each other. They all set the same number of keys.
pub trait Directory {
    /// Sets a key, and waits until every other rank has set as many. False gives up.
    fn set(&mut self, key: &str, value: &[u8]) -> bool;

    /// What some rank has set.
    fn get(&self, key: &str) -> Option<&[u8]>;
}

/// Decides when a wait inside Gloo has to end. Gloo itself would wait for ever.
pub trait Vigil {
    /// Asked on the waiting thread after each [`Mesh::nudge`]. `fresh` is true the first time in each wait.
    /// The ranks that it waits for are among `awaited`.
    fn goes_on(&mut self, fresh: bool, awaited: &[u32]) -> bool;
}

/// One collective, as Gloo takes it.
#[derive(Clone, Copy)]
pub struct Collective<'a> {
    /// Which one.
    pub kind: Kind,
    /// Its root, if it has one.
    pub root: usize,
    /// The input. A broadcast has none.
    pub input: *const u8,
    /// The output. A reduce needs one on every rank.
    pub output: *mut u8,
    /// The size of the buffer, or of one rank's part. It is not 0, except in a barrier.
    pub bytes: usize,
    /// For a reduction, what combines two values, and their size.
    pub reducer: Option<(&'a Reducer, usize)>,
}

/// One rank's connections to all others.
pub struct Mesh {
    gloo: &'static Gloo,
    handle: *mut c_void,
}

// SAFETY: Gloo locks what its threads share, and so does the shim.
unsafe impl Send for Mesh {}
// SAFETY: as above.
unsafe impl Sync for Mesh {}

/// # Safety
/// These are the contents of a C++ vector, whose pointer may be null if it is empty.
unsafe fn borrow<'a, T>(data: *const T, len: usize) -> &'a [T] {
    // SAFETY: the caller's promise.
    if len == 0 { &[] } else { unsafe { std::slice::from_raw_parts(data, len) } }
}

unsafe extern "C" fn set<D: Directory>(
    to: *mut c_void,
    key: *const c_char,
    value: *const u8,
    len: usize,
) -> bool {
    // SAFETY: the shim passes back the directory that it was given, a C string, and `len` bytes.
    unsafe { (*to.cast::<D>()).set(&CStr::from_ptr(key).to_string_lossy(), borrow(value, len)) }
}

unsafe extern "C" fn get<D: Directory>(from: *mut c_void, key: *const c_char, len: *mut usize) -> *const u8 {
    // SAFETY: as in `set`. The shim copies the value at once.
    unsafe {
        let Some(value) = (*from.cast::<D>()).get(&CStr::from_ptr(key).to_string_lossy()) else {
            return null();
        };
        *len = value.len();
        value.as_ptr()
    }
}

unsafe extern "C" fn goes_on<V: Vigil>(
    vigil: *mut c_void,
    fresh: bool,
    awaited: *const u32,
    count: usize,
) -> bool {
    // SAFETY: the shim passes back the vigil that it was given, on the thread that gave it, and `count` ranks.
    unsafe { (*vigil.cast::<V>()).goes_on(fresh, borrow(awaited, count)) }
}

unsafe extern "C" fn combine(reducer: *const c_void, out: *mut u8, a: *const u8, b: *const u8, count: usize) {
    let inputs = [a, b].map(|data| Input { data, wide: false });
    // SAFETY: the shim passes back the reducer, and Gloo `count` elements at each place. `out` is `a` or apart.
    unsafe { (*reducer.cast::<Reducer>()).run(&inputs, out, count, true) }
}

fn lend<V: Vigil>(vigil: &mut V) -> abi::Vigil {
    abi::Vigil { goes_on: goes_on::<V>, state: std::ptr::from_mut(vigil).cast(), bytes_sent: 0 }
}

impl Mesh {
    /// Connects rank `rank` of `ranks` to the others. Only Gloo's own `timeout` can end its wait for them.
    pub fn connect<D: Directory>(
        gloo: &'static Gloo,
        [rank, ranks]: [usize; 2],
        network: Network,
        directory: &mut D,
        timeout: Duration,
    ) -> Result<Self, Failure> {
        let address = match network {
            Network::Tcp(address) => CString::new(address.to_string()).ok(),
            Network::Ibverbs => None,
        };
        let meeting = abi::Meeting {
            rank: rank as i32,
            ranks: ranks as i32,
            address: address.as_deref().map_or(null(), CStr::as_ptr),
            timeout_ms: (timeout.as_millis() as u64).max(1),
            store: std::ptr::from_mut(directory).cast(),
            set: set::<D>,
            get: get::<D>,
        };
        let mut handle = null_mut();
        // SAFETY: the shim uses the meeting and what it points to only until it returns.
        attempt(|complaint| unsafe { (gloo.functions.connect)(&meeting, &mut handle, complaint) })?;
        Ok(Self { gloo, handle })
    }

    /// Runs `call` to its end, and returns how many bytes this rank sent.
    ///
    /// # Safety
    /// The buffers are valid for the call, and nothing else uses them. Every rank makes the same call.
    #[inline]
    pub unsafe fn run(&self, call: &Collective<'_>, vigil: &mut impl Vigil) -> Result<u64, Failure> {
        let mut vigil = lend(vigil);
        // SAFETY: the caller's promise.
        unsafe { self.enter(call, &mut vigil) }.map(|()| vigil.bytes_sent)
    }

    /// Runs `call` on Gloo alone, with its own buffers and timeout, as the measure of what oxcl adds.
    ///
    /// # Safety
    /// As for [`Mesh::run`].
    pub unsafe fn run_bare(&self, call: &Collective<'_>) -> Result<(), Failure> {
        // SAFETY: the caller's promise.
        unsafe { self.enter(call, null_mut()) }
    }

    #[inline]
    unsafe fn enter(&self, call: &Collective<'_>, vigil: *mut abi::Vigil) -> Result<(), Failure> {
        let Collective { kind, root, input, output, bytes, reducer } = *call;
        let (state, width) = reducer.map_or((null(), 0), |(reducer, width)| (&raw const *reducer, width));
        let call =
            abi::Call { kind, root: root as i32, input, output, bytes, width, combine, state: state.cast() };
        // SAFETY: the caller vouches for the buffers. The shim refuses a reduction that has no width.
        attempt(|complaint| unsafe { (self.gloo.functions.run)(self.handle, &call, vigil, complaint) })
    }

    /// Starts a send to `peer`, or a receive from it. Those with equal `slot`s match in order.
    ///
    /// # Safety
    /// `peer` is another rank, and its end is as long. The bytes are Gloo's until the message is dropped.
    pub unsafe fn post(
        self: &Arc<Self>,
        is_send: bool,
        peer: usize,
        slot: u32,
        data: *mut u8,
        bytes: usize,
    ) -> Result<Message, Failure> {
        // The top byte sets them apart from the messages of Gloo's collectives.
        let (slot, mut handle) = (0x7f << 56 | u64::from(slot), null_mut());
        // SAFETY: the caller's promise.
        attempt(|complaint| unsafe {
            (self.gloo.functions.post)(
                self.handle,
                is_send,
                peer as i32,
                slot,
                data,
                bytes,
                &mut handle,
                complaint,
            )
        })?;
        Ok(Message { mesh: self.clone(), handle, is_send })
    }

    /// Has every wait ask its [`Vigil`] whether to go on.
    pub fn nudge(&self) {
        // SAFETY: the mesh exists, and any thread may do this.
        unsafe { (self.gloo.functions.nudge)(self.handle) }
    }

    /// Closes the connections after a failure. Gloo's thread would spin on data that no buffer waits for.
    pub fn sever(&self) {
        // SAFETY: as in `nudge`.
        unsafe { (self.gloo.functions.sever)(self.handle) }
    }
}

/// It waits for Gloo's own thread, and for no peer.
impl Drop for Mesh {
    fn drop(&mut self) {
        // SAFETY: nothing else has the handle, since every message holds the mesh.
        unsafe { (self.gloo.functions.destroy)(self.handle) }
    }
}

/// A send or receive under way. Dropping it takes its memory back from Gloo, at once.
pub struct Message {
    mesh: Arc<Mesh>,
    handle: *mut c_void,
    is_send: bool,
}

// SAFETY: any one thread may wait for a buffer of Gloo's, and free it.
unsafe impl Send for Message {}

impl Message {
    /// Waits until it has been sent or received whole.
    pub fn wait(self, vigil: &mut impl Vigil) -> Result<(), Failure> {
        let (wait, mut vigil) = (self.mesh.gloo.functions.wait, lend(vigil));
        // SAFETY: the message exists, and has not been waited for.
        attempt(|complaint| unsafe { wait(self.handle, self.is_send, &mut vigil, complaint) })
    }
}

impl Drop for Message {
    fn drop(&mut self) {
        // SAFETY: the message exists, and is not used again.
        unsafe { (self.mesh.gloo.functions.release)(self.handle) }
    }
}
