//! What machine this process is on: its identity and cores.

use std::os::unix::fs::MetadataExt;

use rustix::thread::{CpuSet, sched_getaffinity};
use serde::{Deserialize, Serialize};

/// The same for all processes under one running kernel, which therefore compete for its cores.
pub(crate) fn kernel_id() -> String {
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
pub(crate) fn network_id() -> String {
    let namespace = std::fs::metadata("/proc/self/ns/net").map_or(0, |file| file.ino());
    format!("{}/{namespace}", kernel_id())
}

/// The processor time that a rank may use.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Cores {
    /// One bit for each core that it may run on.
    pub mask: Vec<u64>,
    /// How many cores' worth of time its cgroup gets, if that is fewer.
    pub quota: Option<usize>,
}

impl Cores {
    pub fn of_this_thread() -> Self {
        let usable = std::thread::available_parallelism().map_or(1, usize::from);
        let allowed: Vec<usize> = match sched_getaffinity(None) {
            Ok(set) => (0..CpuSet::MAX_CPU).filter(|&core| set.is_set(core)).collect(),
            Err(_) => (0..usable).collect(),
        };
        let mut mask = vec![0; allowed.last().map_or(0, |last| last / 64 + 1)];
        for core in &allowed {
            mask[core / 64] |= 1 << (core % 64);
        }
        Self { mask, quota: (usable < allowed.len()).then_some(usable) }
    }
}

pub(crate) fn page_size() -> u64 {
    rustix::param::page_size() as u64
}
