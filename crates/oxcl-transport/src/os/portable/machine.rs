//! What machine this process is on. Its name is all that tells.

pub use super::family::host_name;

pub fn kernel_id() -> String {
    host_name()
}

pub fn network_id() -> String {
    host_name()
}

pub fn allowed_cores() -> Option<Vec<usize>> {
    None
}

/// The largest that these systems have.
pub const fn page_size() -> u64 {
    16 << 10
}
