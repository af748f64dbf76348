//! A GPU and its primary context, which the CUDA runtime and PyTorch use too.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_int};
use std::marker::PhantomData;
use std::sync::{Mutex, OnceLock, PoisonError};
use std::{fmt, ptr};

use oxcl_core::{Error, Result};

use crate::driver::{Driver, Handle, cuda, unavailable};
use crate::module::Kernels;

const MULTIPROCESSOR_COUNT: c_int = 16;
const CAPABILITY_MAJOR: c_int = 75;
const CAPABILITY_MINOR: c_int = 76;
const RELAXED_CAPTURE: c_int = 2;
const SHARES_BY_DESCRIPTOR: c_int = 103;

/// A GPU. Once opened, it stays open for the life of the process.
pub struct Device {
    pub(crate) driver: &'static Driver,
    pub(crate) id: c_int,
    pub(crate) context: Handle,
    pub(crate) multiprocessors: u32,
    ordinal: usize,
    uuid: [u8; 16],
    kernels: OnceLock<Kernels>,
}

// SAFETY: the driver lets any thread use a context and its functions.
unsafe impl Send for Device {}
// SAFETY: as above.
unsafe impl Sync for Device {}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "GPU {}", self.ordinal)
    }
}

/// The driver's id and the UUID of the GPU with this ordinal.
fn identify(driver: &Driver, ordinal: usize) -> Result<(c_int, [u8; 16])> {
    let (mut id, mut uuid) = (0, [0; 16]);
    // SAFETY: both are valid places for the answers.
    unsafe {
        cuda!(driver, cuDeviceGet(&mut id, ordinal as c_int))?;
        cuda!(driver, cuDeviceGetUuid_v2(&mut uuid, id))?;
    }
    Ok((id, uuid))
}

fn attribute(driver: &Driver, id: c_int, attribute: c_int) -> Result<u32> {
    let mut value = 0;
    // SAFETY: `value` is a valid place for the answer.
    unsafe { cuda!(driver, cuDeviceGetAttribute(&mut value, attribute, id)) }?;
    Ok(value as u32)
}

impl Device {
    /// How many GPUs this process can see: at least one, or an error that says why none.
    pub fn count() -> Result<usize> {
        let (driver, mut count) = (Driver::get()?, 0);
        // SAFETY: `count` is a valid place for the answer.
        unsafe { cuda!(driver, cuDeviceGetCount(&mut count)) }?;
        if count > 0 { Ok(count as usize) } else { Err(unavailable("the driver finds no GPU")) }
    }

    /// The name and compute capability of a GPU, without opening it.
    pub fn describe(ordinal: usize) -> Result<String> {
        let driver = Driver::get()?;
        let (id, mut name) = (identify(driver, ordinal)?.0, [0u8; 128]);
        // SAFETY: the driver writes at most the length given.
        unsafe { cuda!(driver, cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as c_int, id)) }?;
        let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy();
        let [major, minor] = [CAPABILITY_MAJOR, CAPABILITY_MINOR].map(|which| attribute(driver, id, which));
        Ok(format!("{name}, compute capability {}.{}", major?, minor?))
    }

    /// The GPU with this ordinal.
    pub fn open(ordinal: usize) -> Result<&'static Self> {
        static KNOWN: [OnceLock<&Device>; 16] = [const { OnceLock::new() }; _];
        match KNOWN.get(ordinal) {
            Some(known) if known.get().is_some() => Ok(known.wait()),
            Some(known) => Self::open_slowly(ordinal).map(|device| *known.get_or_init(|| device)),
            None => Self::open_slowly(ordinal),
        }
    }

    fn open_slowly(ordinal: usize) -> Result<&'static Self> {
        static OPEN: Mutex<BTreeMap<usize, &'static Device>> = Mutex::new(BTreeMap::new());
        let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(device) = open.get(&ordinal) {
            return Ok(device);
        }
        let (driver, count) = (Driver::get()?, Self::count()?);
        if ordinal >= count {
            return Err(Error::invalid(format!("there is no GPU {ordinal}: this process sees {count}")));
        }
        let (id, uuid) = identify(driver, ordinal)?;
        let multiprocessors = attribute(driver, id, MULTIPROCESSOR_COUNT)?;
        let mut context = ptr::null_mut();
        // SAFETY: `context` is a valid place for the answer.
        unsafe { cuda!(driver, cuDevicePrimaryCtxRetain(&mut context, id)) }?;
        let device = Self { driver, id, context, multiprocessors, ordinal, uuid, kernels: OnceLock::new() };
        Ok(open.entry(ordinal).or_insert(Box::leak(Box::new(device))))
    }

    /// The GPU of the calling thread's current context, if it has one. Asking does not initialise CUDA.
    pub fn in_use() -> Result<Option<&'static Self>> {
        let (driver, mut ordinal) = (Driver::loaded()?, 0);
        // SAFETY: `ordinal` is a valid place for the answer.
        let status = unsafe { (driver.cuCtxGetDevice)(&mut ordinal) };
        (status == 0).then(|| Self::open(ordinal as usize)).transpose()
    }

    /// Its number in this process.
    pub fn ordinal(&self) -> usize {
        self.ordinal
    }

    /// Its name in every process.
    pub fn uuid(&self) -> [u8; 16] {
        self.uuid
    }

    /// The major number of its compute capability.
    pub fn generation(&self) -> u32 {
        attribute(self.driver, self.id, CAPABILITY_MAJOR).unwrap_or(0)
    }

    /// Whether its memory can be handed to other processes, as a [`Shareable`](crate::Shareable).
    pub fn can_share(&self) -> bool {
        self.has(SHARES_BY_DESCRIPTOR)
    }

    pub(crate) fn has(&self, ability: c_int) -> bool {
        attribute(self.driver, self.id, ability).is_ok_and(|supported| supported != 0)
    }

    /// Whether its kernels can read the memory of the GPU named `uuid`, which this process may not even see.
    pub fn can_read(&self, uuid: [u8; 16]) -> bool {
        let seen = (0..Self::count().unwrap_or(0)).filter_map(|ordinal| identify(self.driver, ordinal).ok());
        let reaches = |peer| {
            let mut can = 0;
            // SAFETY: `can` is a valid place for the answer.
            unsafe { (self.driver.cuDeviceCanAccessPeer)(&mut can, self.id, peer) == 0 && can != 0 }
        };
        uuid == self.uuid || seen.filter(|&(_, named)| named == uuid).any(|(peer, _)| reaches(peer))
    }

    /// Bytes that no process has taken.
    pub fn free_memory(&'static self) -> Result<usize> {
        let (_current, mut free, mut total) = (self.enter()?, 0, 0);
        // SAFETY: both are valid places for the answers.
        unsafe { cuda!(self.driver, cuMemGetInfo_v2(&mut free, &mut total)) }?;
        Ok(free)
    }

    /// Makes its context current on this thread, until the guard drops.
    #[inline]
    pub fn enter(&'static self) -> Result<Current> {
        let mut current = ptr::null_mut();
        // SAFETY: `current` is a valid place for the answer, and the context is retained for good.
        unsafe {
            cuda!(self.driver, cuCtxGetCurrent(&mut current))?;
            if current != self.context {
                cuda!(self.driver, cuCtxPushCurrent_v2(self.context))?;
            }
        }
        Ok(Current { device: self, pushed: current != self.context, thread: PhantomData })
    }

    /// Until the guard drops, this thread's calls do not spoil a graph that some thread is capturing.
    #[inline]
    pub fn relax(&self) -> Relaxed {
        let mut guard = Relaxed { driver: self.driver, mode: RELAXED_CAPTURE, thread: PhantomData };
        guard.exchange();
        guard
    }

    /// Loads every kernel. That may wait for all of the device's streams, so do it before any of them
    /// waits for this thread.
    pub fn load_kernels(&'static self) -> Result<()> {
        self.kernels().map(drop)
    }

    pub(crate) fn kernels(&'static self) -> Result<&'static Kernels> {
        static LOADING: Mutex<()> = Mutex::new(());
        if let Some(kernels) = self.kernels.get() {
            return Ok(kernels);
        }
        let _alone = LOADING.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(kernels) = self.kernels.get() {
            return Ok(kernels);
        }
        if self.generation() < 7 {
            let device = Self::describe(self.ordinal)?;
            return Err(unavailable(format!(
                "oxcl's kernels need compute capability 7.0, and this is {device}"
            )));
        }
        let kernels = Kernels::load(&self.enter()?)?;
        Ok(self.kernels.get_or_init(|| kernels))
    }
}

/// Proof that a device's context is current on this thread.
#[derive(Debug)]
pub struct Current {
    pub(crate) device: &'static Device,
    pushed: bool,
    thread: PhantomData<*const ()>,
}

impl Drop for Current {
    #[inline]
    fn drop(&mut self) {
        if self.pushed {
            // SAFETY: this pops what `enter` pushed on this thread.
            unsafe { (self.device.driver.cuCtxPopCurrent_v2)(&mut ptr::null_mut()) };
        }
    }
}

/// Puts a thread's capture mode back when it drops.
pub struct Relaxed {
    driver: &'static Driver,
    mode: c_int,
    thread: PhantomData<*const ()>,
}

impl Relaxed {
    #[inline]
    fn exchange(&mut self) {
        // SAFETY: the driver swaps the thread's mode with this one, which is valid.
        unsafe { (self.driver.cuThreadExchangeStreamCaptureMode)(&mut self.mode) };
    }
}

impl Drop for Relaxed {
    #[inline]
    fn drop(&mut self) {
        self.exchange();
    }
}
