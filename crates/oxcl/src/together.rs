//! Lets one thread drive several ranks, and go on while a rank waits, as NCCL's groups and non-blocking
//! communicators do. This is the logic behind the stand-in `libnccl.so.2`, and may change in any release.
//!
//! Ranks that wait for each other cannot share a thread, so each [`Member`] has a helper. A [`Batch`] gives
//! every member its share of the work, and the calling thread takes one share itself.

mod batch;
mod helper;
mod member;
mod raw;

pub use batch::Batch;
pub use member::{Child, Member};
pub use raw::{Place, RawCall};

/// How far something has come.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Progress {
    /// It has finished, or is queued on its stream.
    Done,
    /// It goes on in the background, until [`Member::poll`] says otherwise.
    UnderWay,
}
