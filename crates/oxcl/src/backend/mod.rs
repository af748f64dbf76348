//! The engines that a call can be routed to, behind one trait.

#![allow(unsafe_code)]

pub(crate) mod device;
pub(crate) mod gloo;
pub(crate) mod host;
mod nccl;

use std::sync::Arc;

use oxcl_core::settings::{Config, Hints};
use oxcl_engine::{Completion, Work};

use crate::{Backend, Cause, Memory, Result};

/// Something that runs collectives. A communicator calls it for one collective at a time, in order.
pub(crate) trait Runner: Send {
    /// Which backend it is.
    fn name(&self) -> Backend;

    /// Runs `work`: to its end in host memory, or until it is queued on its stream.
    ///
    /// A runner that returns before the work is done takes `done`, and finishes it later, also on failure.
    ///
    /// # Safety
    /// The buffers of `work` lie in `memory`, and are as [`RawBuffer::new`](crate::RawBuffer::new) requires.
    unsafe fn run(
        &mut self,
        work: &Work<'_>,
        memory: Memory,
        done: &mut Option<Arc<Completion>>,
    ) -> Result<(), Cause>;
}

/// What `backend` would run on in this process, in words, or why it cannot be used.
///
/// ```
/// assert!(oxcl::availability(oxcl::Backend::Native).is_ok());
/// ```
pub fn availability(backend: Backend) -> Result<String> {
    probe(backend, &Config::capture(&Hints::default())?)
}

pub(crate) fn probe(backend: Backend, config: &Config) -> Result<String> {
    match backend {
        Backend::Nccl => device::nccl_availability(config),
        Backend::Gloo => gloo::availability(config),
        _ => {
            let links = match oxcl_transport::HAS_SHARED_MEMORY {
                true => "shared memory and TCP",
                false => "TCP (shared memory needs Linux)",
            };
            Ok(format!("{links}, reducing with {}", oxcl_core::reduce::instruction_set()))
        }
    }
}
