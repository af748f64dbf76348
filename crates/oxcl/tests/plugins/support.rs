//! Jobs on the two plugins, which cargo builds beside the test's program.

use std::ffi::{CString, c_char};

use oxcl_testkit::Job;

pub fn library(name: &str) -> String {
    std::env::current_exe().unwrap().with_file_name(format!("liboxcl_net_{name}.so")).display().to_string()
}

/// Offers the job the example, on loopback.
pub fn example(job: Job) -> Job {
    job.env("NCCL_NET_PLUGIN", library("example")).env("NCCL_SOCKET_IFNAME", "lo")
}

/// Puts all of the job's traffic on the strict plugin.
pub fn strict(job: Job, mode: &str) -> Job {
    let job = example(job).env("NCCL_NET_PLUGIN", library("strict")).env("OXCL_TRANSPORT", "plugin");
    job.env("STRICT_INNER", library("example")).env("STRICT_MODE", mode)
}

pub fn unpacking(job: Job) -> Job {
    job.env("NCCL_NET_EXAMPLE_UNPACK", 1)
}

/// In a rank: how often the strict plugin has seen `what`.
pub fn count(what: &str) -> u64 {
    // SAFETY: the library is ours, and its function has this type.
    unsafe {
        let library = libloading::Library::new(library("strict")).unwrap();
        let count = library.get::<unsafe extern "C" fn(*const c_char) -> u64>("strict_count").unwrap();
        count(CString::new(what).unwrap().as_ptr())
    }
}

/// No two of its pages are alike.
pub fn pattern(len: usize, seed: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed as u64).fill(&mut bytes);
    bytes
}
