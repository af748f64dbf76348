//! What oxcl's own C library, Python package, tests and benchmarks need. It may change in any release.

use oxcl_nccl_sys::{Comm, Nccl, Status};

pub use crate::together::{Batch, Child, Member, Place, Progress, RawCall};
use crate::window::Window;
use crate::{Builder, Call, Communicator, Result};

/// Numbers the collectives from `seq` on, to test what happens after billions of calls.
pub fn first_seq(mut builder: Builder, seq: u64) -> Builder {
    builder.first_seq = seq;
    builder
}

/// Lets `call` use NCCL's own communicator, between two calls. `None` if NCCL has not been set up.
pub fn with_nccl(
    comm: &Communicator,
    what: &str,
    call: impl FnOnce(&Nccl, Comm) -> Status,
) -> Result<Option<Status>> {
    comm.with_nccl(what, call)
}

/// Looks up how to run `call`, `times` times over, for the benchmark of that.
pub fn choose_repeatedly<B>(comm: &Communicator, mut call: Call<B>, times: usize) -> Result<()> {
    let dispatcher = &comm.dispatcher;
    let request = dispatcher.check(&call.spec, (call.locate)(&mut call.buffers))?;
    let mut turn = dispatcher.turn(&call.spec.options);
    for _ in 0..times {
        std::hint::black_box(turn.runners.routes.get(&dispatcher.planner, std::hint::black_box(&request)));
    }
    Ok(())
}

/// The same window with the type of an allocated one. Freeing it drops its buffer.
pub fn erase<B>(window: Window<B>) -> Window {
    window.erase()
}
