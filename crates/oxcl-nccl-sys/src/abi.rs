//! What it takes to run NVIDIA's NCCL beneath the stand-in, which has the same names.

mod config;
#[cfg(all(target_os = "linux", target_pointer_width = "64"))]
mod rebind;

pub use config::OwnedConfig;
#[cfg(all(target_os = "linux", target_pointer_width = "64"))]
pub use rebind::bind_to_itself;

/// The symbol that only the stand-in exports.
pub const MARKER: &str = "oxclStandIn";

/// There is no stand-in here, so there is nothing to do.
#[cfg(not(all(target_os = "linux", target_pointer_width = "64")))]
pub fn bind_to_itself(_: *const std::ffi::c_void) -> Result<(), String> {
    Ok(())
}
