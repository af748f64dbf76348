//! What machine this process is on: its identity and cores.

use std::os::unix::fs::MetadataExt;

use rustix::thread::{CpuSet, sched_getaffinity};

/// The same for all processes under one running kernel, which therefore compete for its cores.
pub fn kernel_id() -> String {
    match std::fs::read_to_string("/proc/sys/kernel/random/boot_id") {
        Ok(id) => id.trim().to_owned(),
        Err(_) => host_name(),
    }
}

/// The name that this host has for itself.
pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// The same for all processes that share loopback and abstract Unix sockets.
pub fn network_id() -> String {
    let namespace = std::fs::metadata("/proc/self/ns/net").map_or(0, |file| file.ino());
    format!("{}/{namespace}", kernel_id())
}

/// The cores that this thread may run on.
pub fn allowed_cores() -> Option<Vec<usize>> {
    let set = sched_getaffinity(None).ok()?;
    Some((0..CpuSet::MAX_CPU).filter(|&core| set.is_set(core)).collect())
}

pub fn page_size() -> u64 {
    rustix::param::page_size() as u64
}
