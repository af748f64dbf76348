//! The CUDA driver, loaded at run time, and oxcl's kernels.
//!
//! Nothing here knows of ranks or schedules. Nothing initialises CUDA until a [`Device`] is counted or
//! opened, and every call leaves the calling thread's current context as it found it.
//! This crate is internal to oxcl and may change in any release. Use the `oxcl` crate.

// The whole crate is the edge to the driver.
#![allow(unsafe_code)]

mod device;
mod driver;
mod event;
pub mod joint;
mod launch;
mod memory;
mod module;
pub mod placement;
mod scatter;
mod shareable;
mod stream;
mod unpack;

pub use device::{Current, Device, Relaxed};
pub use driver::version;
pub use event::Event;
pub use launch::{
    Call, Compute, Envelope, Input, Launcher, Status, THREADS, Target, Trouble, Width, not_a_number,
    spill_slots,
};
pub use memory::{Allocation, Pinned};
pub use scatter::{Pieces, Scatter};
pub use shareable::Shareable;
pub use stream::{OwnedStream, Stream, WordOps};
pub use unpack::{Slice, unpack, unpack_unless};
