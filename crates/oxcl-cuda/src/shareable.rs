//! Device memory that processes hand to each other as a file descriptor.
//!
//! It lasts while any process maps it, so unlike memory shared by `cuIpcGetMemHandle`, it stays valid for
//! its readers when its maker dies.

use std::ffi::c_int;
use std::ptr;

use oxcl_core::Result;
use oxcl_core::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use crate::Device;
use crate::driver::{Access, AllocationProperties, Location, cuda};

const PINNED: c_int = 1;
const ON_DEVICE: c_int = 1;
const DESCRIPTOR: c_int = 1;
const READ_WRITE: c_int = 3;

/// A mapping of such memory. Dropping it may wait for all of the device's streams.
#[derive(Debug)]
pub struct Shareable {
    device: &'static Device,
    handle: u64,
    len: usize,
    address: u64,
}

fn location(device: &Device) -> Location {
    Location { kind: ON_DEVICE, id: device.id }
}

impl Shareable {
    /// At least `bytes` bytes with any contents. Unless [`Device::can_share`], they cannot be exported.
    pub fn new(device: &'static Device, bytes: usize) -> Result<Self> {
        let properties = AllocationProperties {
            kind: PINNED,
            handle_types: if device.can_share() { DESCRIPTOR } else { 0 },
            location: location(device),
            windows_and_flags: [0; 2],
        };
        let (_current, mut granule, mut handle) = (device.enter()?, 0, 0);
        // SAFETY: `granule` is a valid place for the answer.
        unsafe { cuda!(device.driver, cuMemGetAllocationGranularity(&mut granule, &properties, 0)) }?;
        let len = bytes.max(1).next_multiple_of(granule.max(1));
        // SAFETY: `handle` is a valid place for the answer.
        unsafe { cuda!(device.driver, cuMemCreate(&mut handle, len, &properties, 0)) }?;
        Self { device, handle, len, address: 0 }.mapped()
    }

    /// Maps what another process exported. The driver refuses a `len` above the exporter's.
    pub fn import(device: &'static Device, descriptor: BorrowedFd<'_>, len: usize) -> Result<Self> {
        let (_current, mut handle) = (device.enter()?, 0);
        let descriptor = ptr::without_provenance_mut(descriptor.as_raw_fd() as usize);
        // SAFETY: the driver takes the descriptor's number in place of a pointer, and does not close it.
        unsafe { cuda!(device.driver, cuMemImportFromShareableHandle(&mut handle, descriptor, DESCRIPTOR)) }?;
        Self { device, handle, len, address: 0 }.mapped()
    }

    fn mapped(mut self) -> Result<Self> {
        let (driver, access) =
            (self.device.driver, Access { location: location(self.device), flags: READ_WRITE });
        // SAFETY: the range is reserved here, for this handle alone. `drop` undoes as much as succeeded.
        unsafe {
            cuda!(driver, cuMemAddressReserve(&mut self.address, self.len, 0, 0, 0))?;
            cuda!(driver, cuMemMap(self.address, self.len, 0, self.handle, 0))?;
            cuda!(driver, cuMemSetAccess(self.address, self.len, &access, 1))?;
        }
        Ok(self)
    }

    /// A descriptor for [`Shareable::import`].
    pub fn export(&self) -> Result<OwnedFd> {
        let (_current, mut descriptor): (_, c_int) = (self.device.enter()?, -1);
        let place = (&raw mut descriptor).cast();
        // SAFETY: on success the driver has stored a new descriptor, which nothing else owns.
        unsafe {
            cuda!(self.device.driver, cuMemExportToShareableHandle(place, self.handle, DESCRIPTOR, 0))?;
            Ok(OwnedFd::from_raw_fd(descriptor))
        }
    }

    /// Its first byte.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// Its length in bytes.
    pub fn bytes(&self) -> usize {
        self.len
    }
}

impl Drop for Shareable {
    fn drop(&mut self) {
        let Ok(_current) = self.device.enter() else { return };
        let driver = self.device.driver;
        // SAFETY: the range and the handle are ours. Whoever queued work on them has seen it end.
        unsafe {
            if self.address != 0 {
                (driver.cuMemUnmap)(self.address, self.len);
                (driver.cuMemAddressFree)(self.address, self.len);
            }
            (driver.cuMemRelease)(self.handle);
        }
    }
}
