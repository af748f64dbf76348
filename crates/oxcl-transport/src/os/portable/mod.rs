//! Windows and macOS: TCP, and memory that stays in its process.

pub mod bell;
pub mod machine;
pub mod memory;
pub mod socket;
#[cfg(unix)]
mod unix;
#[cfg(windows)]
mod windows;

#[cfg(unix)]
use self::unix as family;
#[cfg(windows)]
use self::windows as family;
