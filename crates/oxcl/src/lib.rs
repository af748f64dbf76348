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
//!
//! | For | See |
//! |---|---|
//! | Joining without a launcher | [`Builder`], [`UniqueId`], [`store`] |
//! | Buffers | [`Buffer`], [`Element`], [`Parts`], [`cuda`] |
//! | Sparse sums, and one-sided calls | [`SparseCall`], [`window`] |
//! | Failures, and going on after one | [`Error`], [`Cause`], [`Communicator::shrink`] |
//! | Seeing inside a job | [`trace`], [`training`] |
//! | Choosing how calls run | [`hints`], [`tuning`] |
//!
//! # Stability
//!
//! The public API is what these pages show. Hidden items and the `oxcl-*` crates may change in any release.
//! The only other crates in it are `half` 2, for [`f16`](struct@f16) and [`bf16`], `bytemuck` 1 and `serde` 1.

mod backend;
mod buffer;
mod builder;
mod call;
mod communicator;
pub mod cuda;
mod dispatch;
mod group;
pub mod hints;
#[doc(hidden)]
pub mod internal;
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
mod together;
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
/// What anything in oxcl can fail with.
///
/// ```
/// use oxcl::{Cause, Communicator, Error};
///
/// let comm = Communicator::from_env()?;
/// let refused = comm.broadcast(&mut [0u8], comm.world_size());
/// assert!(matches!(refused, Err(Error::InvalidArgument { .. })));
///
/// comm.abort("out of data");
/// let error = comm.barrier().unwrap_err();
/// assert!(matches!(error.cause(), Some(Cause::Aborted { reason, .. }) if reason == "out of data"));
/// # Ok::<(), oxcl::Error>(())
/// ```
pub use oxcl_core::Error;
/// A sum, or another way to make one value of many.
///
/// ```
/// use oxcl::{Communicator, ReduceOp};
///
/// let comm = Communicator::from_env()?;
/// let mut values = [3.0f32];
/// comm.all_reduce(&mut values, ReduceOp::Max)?;
/// comm.all_reduce(&mut values, ReduceOp::PreMulSum(0.5f32.into()))?;
/// assert_eq!(values, [1.5 * comm.world_size() as f32]);
/// # Ok::<(), oxcl::Error>(())
/// ```
pub use oxcl_core::ReduceOp;
pub use oxcl_core::{
    Algorithm, Backend, CallKind, Cause, DataType, Element, F8E4M3, F8E5M2, Fault, OpKind, Protocol, Result,
    Scalar, Side, Signature, Transport, UnknownName, bf16, f16,
};
pub use oxcl_engine::Status;
/// An id by which ranks meet, where the program has its own way to pass bytes around.
///
/// ```
/// use oxcl::{Communicator, UniqueId};
///
/// let bytes = UniqueId::generate_loopback()?.to_bytes();
/// // ... send the bytes to every rank ...
/// let comm = Communicator::builder().rank(0, 1).unique_id(UniqueId::from_bytes(&bytes)?).build()?;
/// comm.barrier()?;
/// # Ok::<(), oxcl::Error>(())
/// ```
pub use oxcl_store::UniqueId;
pub use oxcl_trace::CallRecord;
pub use pending::Pending;
pub use persistent::Persistent;
pub use sparse::{Rows, SparseCall};

/// The key-value store through which ranks find each other. It speaks PyTorch's TCPStore protocol.
///
/// ```
/// use std::time::Duration;
/// use oxcl::store::{ServerOptions, Store, StoreOptions, StoreServer, TcpStore};
///
/// let server = StoreServer::bind("127.0.0.1:0", ServerOptions::default())?;
/// let store = TcpStore::connect(&format!("127.0.0.1:{}", server.port()), StoreOptions::default())?;
/// store.set("epoch", b"3")?;
/// assert_eq!(store.get("epoch", Duration::from_secs(60))?, b"3");
/// assert_eq!(store.add("ready", 1)?, 1);
/// # Ok::<(), oxcl::Error>(())
/// ```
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

/// The release, the kind of build, and the instructions that it reduces with on this processor.
pub fn build_info() -> String {
    use std::env::consts::{ARCH, OS};
    let profile = if cfg!(debug_assertions) { "debug" } else { "release" };
    let instructions = oxcl_core::reduce::instruction_set();
    format!("oxcl {VERSION} ({profile} build for {ARCH} {OS}, reducing with {instructions})")
}
