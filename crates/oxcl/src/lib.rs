//! Collective communication for distributed training: the processes of one job, its *ranks*, sum, share and
//! exchange buffers in host or GPU memory.
//!
//! ```
//! use oxcl::{Communicator, ReduceOp};
//!
//! let comm = Communicator::from_env()?;
//! let mut gradients = vec![1.0f32; 1024];
//! comm.all_reduce(&mut gradients[..], ReduceOp::Sum)?;
//! assert_eq!(gradients[0], comm.world_size() as f32);
//! # Ok::<(), oxcl::Error>(())
//! ```
//!
//! Start the ranks with `oxcl run -n 4 -- PROGRAM`, torchrun, mpirun or srun. Alone, a program is one rank.
//!
//! [`Communicator`] has a blocking method for each common call. Every call is also a [`Call`], which can be
//! [run](Communicator::run), [started](Communicator::start), [planned](Communicator::plan) for repeated use,
//! or put in a [`Group`].

mod backend;
mod buffer;
mod builder;
mod call;
mod communicator;
pub mod cuda;
mod dispatch;
mod group;
pub mod hints;
mod pending;
mod persistent;
mod planner;
mod queue;
mod shorthand;
mod subgroups;

pub use backend::availability;
pub use buffer::{Buffer, BufferMut, Memory, RawBuffer};
pub use builder::{Builder, Connecting};
pub use call::{Call, Parts};
pub use communicator::Communicator;
pub use group::Group;
pub use oxcl_core::{
    Algorithm, Backend, CallKind, Cause, DataType, Element, Error, F8E4M3, F8E5M2, Fault, OpKind, Protocol,
    ReduceOp, Result, Scalar, Side, Signature, Transport, UnknownName, bf16, f16,
};
pub use oxcl_engine::Status;
pub use oxcl_store::UniqueId;
pub use oxcl_trace::CallRecord;
pub use pending::Pending;
pub use persistent::Persistent;

/// The key-value store through which ranks find each other. It speaks PyTorch's TCPStore protocol.
pub mod store {
    pub use oxcl_store::{ServerOptions, Store, StoreOptions, StoreServer, TcpStore};
}

/// This release of oxcl.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");
