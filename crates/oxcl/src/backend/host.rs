//! The `native` backend on host memory.

use std::sync::Arc;

use oxcl_engine::host::HostExecutor;
use oxcl_engine::{Completion, Work};

use super::Runner;
use crate::{Backend, Cause, Memory};

impl Runner for HostExecutor {
    fn name(&self) -> Backend {
        Backend::Native
    }

    #[inline]
    unsafe fn run(
        &mut self,
        work: &Work<'_>,
        _: Memory,
        _: &mut Option<Arc<Completion>>,
    ) -> Result<(), Cause> {
        // SAFETY: only host buffers are routed here, and the caller vouches for them.
        unsafe { HostExecutor::run(self, work) }
    }
}
