//! Places in a stream, and the time between two of them.

use std::ffi::c_uint;
use std::ptr;
use std::time::Duration;

use oxcl_core::Result;

use crate::driver::{Handle, NOT_READY, cuda};
use crate::{Device, Stream};

const TIMED: c_uint = 0;
const UNTIMED: c_uint = 2;

/// A place in a stream.
#[derive(Debug)]
pub struct Event {
    device: &'static Device,
    raw: Handle,
}

// SAFETY: the driver lets any thread use an event.
unsafe impl Send for Event {}
// SAFETY: as above.
unsafe impl Sync for Event {}

impl Event {
    /// The place after all the work that `stream` has now.
    pub fn after(stream: Stream) -> Result<Self> {
        Self::new(stream, UNTIMED)
    }

    /// As [`Event::after`], and the GPU notes when it gets there.
    pub fn timed(stream: Stream) -> Result<Self> {
        Self::new(stream, TIMED)
    }

    fn new(stream: Stream, flags: c_uint) -> Result<Self> {
        let (device, mut raw) = (stream.device(), ptr::null_mut());
        let _current = device.enter()?;
        // SAFETY: `raw` is a valid place for the answer.
        unsafe { cuda!(device.driver, cuEventCreate(&mut raw, flags)) }?;
        let event = Self { device, raw };
        event.move_to(stream).map(|()| event)
    }

    /// Makes it the place after all the work that `stream`, of the same GPU, has now.
    pub fn move_to(&self, stream: Stream) -> Result<()> {
        let _current = self.device.enter()?;
        // SAFETY: the event and the stream exist.
        unsafe { cuda!(self.device.driver, cuEventRecord(self.raw, stream.raw())) }
    }

    /// Makes the work that `stream` gets from now on wait for this place.
    pub fn precede(&self, stream: Stream) -> Result<()> {
        let _current = stream.device().enter()?;
        // SAFETY: the event and the stream exist.
        unsafe { cuda!(self.device.driver, cuStreamWaitEvent(stream.raw(), self.raw, 0)) }
    }

    /// Whether the stream has got there.
    pub fn is_reached(&self) -> Result<bool> {
        let _guards = (self.device.enter()?, self.device.relax());
        // SAFETY: the event exists.
        match unsafe { (self.device.driver.cuEventQuery)(self.raw) } {
            NOT_READY => Ok(false),
            status => self.device.driver.check("cuEventQuery", status).map(|()| true),
        }
    }

    /// The GPU's time from `earlier` to this. Both are timed, and have been reached.
    pub fn since(&self, earlier: &Self) -> Result<Duration> {
        let (_current, _relaxed, mut milliseconds) = (self.device.enter()?, self.device.relax(), 0.0);
        // SAFETY: both events exist, and `milliseconds` is a valid place for the answer.
        unsafe { cuda!(self.device.driver, cuEventElapsedTime(&mut milliseconds, earlier.raw, self.raw)) }?;
        Ok(Duration::try_from_secs_f64(f64::from(milliseconds) / 1e3).unwrap_or_default())
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        if let Ok(_current) = self.device.enter() {
            // SAFETY: the event is ours. The driver keeps it until the stream has got there.
            unsafe { (self.device.driver.cuEventDestroy_v2)(self.raw) };
        }
    }
}
