//! Every call that this crate makes to the operating system.

mod departed;
mod machine;
mod memory;
mod poll;
mod socket;

pub(crate) use departed::Departed;
pub use machine::host_name;
pub(crate) use machine::{Cores, kernel_id, network_id, page_size};
pub use memory::Mapping;
pub use poll::Doorbell;
pub(crate) use poll::PollSet;
pub(crate) use socket::Address;
pub use socket::Socket;

/// Bytes that nobody can guess.
pub fn random<const N: usize>() -> oxcl_core::Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes)
        .map_err(|error| oxcl_core::Error::System { message: format!("cannot get random bytes: {error}") })?;
    Ok(bytes)
}
