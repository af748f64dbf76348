//! Routes calls on device memory.

use std::sync::Arc;

use oxcl_core::settings::Config;
use oxcl_engine::p2p::{PointToPoint, Transfer};
use oxcl_engine::wait::Patience;
use oxcl_engine::{Completion, Context, Work};

use super::Runner;
use crate::builder::Origin;
use crate::call::Request;
use crate::{Backend, Cause, Error, Result};

fn missing() -> Error {
    Error::Unavailable {
        what: "the GPU".into(),
        reason: "this build cannot run calls on device memory".into(),
    }
}

pub(super) fn nccl_availability(_: &Config) -> Result<String> {
    Err(missing())
}

/// The device side of one communicator. It touches no GPU until the first call on device memory.
pub(crate) struct Devices;

impl Devices {
    pub fn new(_: Arc<Context>, origin: Origin) -> Self {
        drop(origin.store);
        Self
    }

    /// Refuses a device call that this rank cannot make, before it is numbered. Any thread may ask.
    pub fn check(_: &Context, _: &Origin, _: &Request<'_>) -> Result<()> {
        Err(missing())
    }

    /// The runner for `work`, after any set-up that it needs. `wanted` is the backend that the user named.
    pub fn route(&mut self, _: &Work<'_>, _wanted: Option<Backend>) -> Result<&mut dyn Runner, Cause> {
        Err(Cause::broken(0, missing()))
    }

    /// Waits for all device work that has been queued.
    pub fn drain(&mut self, _: Patience) -> Result<(), Cause> {
        Ok(())
    }

    /// Starts a send or receive of device memory in the order of `stream`, and finishes `done`.
    pub unsafe fn transfer(
        _: &Arc<PointToPoint>,
        _: &Origin,
        _: Transfer,
        _stream: usize,
        done: Arc<Completion>,
    ) {
        done.finish(Err(missing()));
    }
}
