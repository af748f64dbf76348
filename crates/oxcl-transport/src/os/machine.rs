//! What machine this process is on: its identity, cores and addresses.

use std::net::IpAddr;
use std::os::unix::fs::MetadataExt;

use oxcl_core::{Error, Result};
use rustix::thread::{CpuSet, sched_getaffinity};
use serde::{Deserialize, Serialize};

/// The same for all processes under one running kernel, which therefore compete for its cores.
pub(crate) fn kernel_id() -> String {
    match std::fs::read_to_string("/proc/sys/kernel/random/boot_id") {
        Ok(id) => id.trim().to_owned(),
        Err(_) => rustix::system::uname().nodename().to_string_lossy().into_owned(),
    }
}

/// The same for all processes that share loopback and abstract Unix sockets.
pub(crate) fn network_id() -> String {
    // Virtual machines restored from one snapshot have equal boot ids, so the name counts too.
    let name = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let namespace = std::fs::metadata("/proc/self/ns/net").map_or(0, |file| file.ino());
    format!("{name}/{}/{namespace}", kernel_id())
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

/// The addresses that a peer could dial, with their interfaces' names.
pub(crate) fn interfaces() -> Result<Vec<(String, IpAddr)>> {
    let all =
        if_addrs::get_if_addrs().map_err(|error| Error::system("list the network interfaces", &error))?;
    // An IPv6 link-local address means nothing without a scope, which differs from host to host.
    let scoped = |ip| matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
    Ok(all.into_iter().filter(|each| !scoped(each.ip())).map(|each| (each.name.clone(), each.ip())).collect())
}
