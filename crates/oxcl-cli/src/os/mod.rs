//! Every call that the command makes to the operating system, beyond what `std` offers.

#![allow(unsafe_code)]

#[cfg(target_os = "linux")]
mod loader;
#[cfg(unix)]
mod unix;
#[cfg(windows)]
mod windows;

use std::io;
use std::process::Command;

#[cfg(target_os = "linux")]
pub use loader::{library_has, own_file};
#[cfg(unix)]
pub use unix::{Group, Signal, describe};
#[cfg(windows)]
pub use windows::{Group, Signal, describe};

/// Binds the program to one of the cores that this process may use, counting around them.
#[cfg(target_os = "linux")]
pub fn pin(command: &mut Command, index: usize) -> io::Result<()> {
    use std::os::unix::process::CommandExt;

    const SIZE: usize = size_of::<libc::cpu_set_t>();
    // SAFETY: zeros are an empty set, both sets have `SIZE` bytes, and the hook makes one system call.
    unsafe {
        let (mut allowed, mut chosen): (libc::cpu_set_t, libc::cpu_set_t) = std::mem::zeroed();
        unix::checked(libc::sched_getaffinity(0, SIZE, &mut allowed))?;
        let cores: Vec<_> = (0..8 * SIZE).filter(|&core| libc::CPU_ISSET(core, &allowed)).collect();
        libc::CPU_SET(cores[index % cores.len()], &mut chosen);
        command.pre_exec(move || unix::checked(libc::sched_setaffinity(0, SIZE, &chosen)).map(drop));
    }
    Ok(())
}

#[cfg(not(target_os = "linux"))]
pub fn pin(_: &mut Command, _: usize) -> io::Result<()> {
    Err(io::Error::new(io::ErrorKind::Unsupported, "--pin needs Linux"))
}

/// Replaces this process with the program, and returns only if that fails.
#[cfg(unix)]
pub fn become_program(mut command: Command) -> io::Error {
    std::os::unix::process::CommandExt::exec(&mut command)
}

#[cfg(not(unix))]
pub fn become_program(_: Command) -> io::Error {
    io::ErrorKind::Unsupported.into()
}

/// The most memory that this process has had resident, shared mappings included. Only Linux tells.
pub fn peak_resident_bytes() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let field = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?;
    Some(field.split_whitespace().next()?.parse::<u64>().ok()? << 10)
}
