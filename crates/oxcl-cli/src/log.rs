//! Messages on stderr: the command's own, and the library's log.

pub use oxcl::trace::{print_log as install, say};
