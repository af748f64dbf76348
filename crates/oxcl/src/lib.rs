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
mod record;
mod repeats;
mod routing;
mod serving;
mod shorthand;
mod shrink;
mod sparse;
mod subgroups;
pub mod together;
pub mod trace;
pub mod tuning;
mod turn;
pub mod window;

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
pub use sparse::{Rows, SparseCall};

/// The key-value store through which ranks find each other. It speaks PyTorch's TCPStore protocol.
pub mod store {
    pub use oxcl_store::{ServerOptions, Store, StoreOptions, StoreServer, TcpStore};
}

/// What the program says about its training run. It is one per process, and appears in call records and errors.
///
/// ```
/// oxcl::training::set_job("char-model")?;
/// oxcl::training::set_step(7);
/// let comm = oxcl::Communicator::from_env()?;
/// comm.barrier()?;
/// assert_eq!(comm.recent_calls()[0].training.to_string(), r#"job "char-model", step 7"#);
/// # Ok::<(), oxcl::Error>(())
/// ```
pub mod training {
    pub use oxcl_trace::training::{Training, clear, current, set_field, set_job, set_step};
}

/// This release of oxcl.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");
