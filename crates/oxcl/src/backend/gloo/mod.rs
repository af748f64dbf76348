//! The `gloo` backend.

#![allow(dead_code)]

use std::sync::Arc;

use oxcl_core::settings::Config;
use oxcl_engine::{Completion, Context, Work};

use super::Runner;
use crate::builder::Origin;
use crate::{Backend, Cause, Error, Memory, Result, Signature};

/// Which Gloo this process would use, or why it has none.
pub(crate) fn availability(_: &Config) -> Result<String> {
    Err(Error::Unavailable { what: "Gloo".to_owned(), reason: "this build has no shim".to_owned() })
}

/// Whether Gloo has this call.
pub(crate) fn covers(_: &Signature) -> bool {
    true
}

/// One communicator's collectives by Gloo. It connects inside the first of them.
pub(crate) struct GlooBackend {
    context: Arc<Context>,
    origin: Origin,
}

impl GlooBackend {
    pub fn new(context: Arc<Context>, origin: Origin) -> Self {
        Self { context, origin }
    }
}

impl Runner for GlooBackend {
    fn name(&self) -> Backend {
        Backend::Gloo
    }

    unsafe fn run(&mut self, _: &Work<'_>, _: Memory, _: &mut Option<Arc<Completion>>) -> Result<(), Cause> {
        availability(&self.context.config)
            .map(drop)
            .map_err(|error| Cause::broken(self.context.rank(), error))
    }
}
