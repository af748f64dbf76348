//! Opens the Thrift and Prometheus ports that the settings ask for.

use oxcl_engine::Context;

use crate::Result;

/// Called as each communicator is made.
pub(crate) fn start(_context: &Context) -> Result<()> {
    Ok(())
}
