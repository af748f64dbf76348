//! The kernels, each against a plain reference on the host.

#![allow(unsafe_code)]

mod steps;
mod unpack;

use std::sync::Arc;

use oxcl_cuda::{Allocation, Device, OwnedStream};

/// The same bytes on the host and on the device.
struct Mirror {
    host: Vec<u8>,
    device: Allocation,
}

impl Mirror {
    fn new(stream: &Arc<OwnedStream>, host: Vec<u8>) -> Self {
        let device = Allocation::new(stream.clone(), host.len()).unwrap();
        // SAFETY: both hold `host.len()` bytes, and the copy ends before `host` moves.
        unsafe { stream.copy(device.address(), host.as_ptr() as u64, host.len()) }.unwrap();
        stream.synchronize().unwrap();
        Self { host, device }
    }

    /// Compares the first `len` bytes, so that a write out of bounds shows too.
    fn compare(&self, len: usize, case: &str) {
        let (stream, mut got) = (self.device.stream(), vec![0u8; len]);
        // SAFETY: both hold `len` bytes, and the copy ends before `got` is read.
        unsafe { stream.copy(got.as_mut_ptr() as u64, self.device.address(), len) }.unwrap();
        stream.synchronize().unwrap();
        if let Some(at) = (0..len).find(|&at| got[at] != self.host[at]) {
            let near = at.saturating_sub(8)..len.min(at + 8);
            panic!("{case}: at byte {at}, got {:02x?}, not {:02x?}", &got[near.clone()], &self.host[near]);
        }
    }
}

fn stream() -> Arc<OwnedStream> {
    Arc::new(OwnedStream::new(Device::open(0).unwrap()).unwrap())
}
