//! Linux: shared memory, and local sockets that hand it over.

pub mod bell;
pub mod machine;
pub mod memory;
pub mod socket;
