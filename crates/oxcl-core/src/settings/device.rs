//! Settings for GPUs and NCCL.

use super::{parse, settings};
use crate::named::named_enum;

named_enum! {
    /// How the `native` backend moves device data between the ranks of one host.
    DevicePath {
        /// Kernels read the peers' device memory, or pinned host memory where the GPUs have no peer access.
        Kernels = "kernels",
        /// Kernels read pinned host memory, whatever the GPUs offer.
        Pinned = "pinned",
        /// The data is copied to the host and reduced there.
        Host = "host",
    }
}

fn device_memory(text: &str) -> Result<usize, String> {
    let allowed = |bytes: &usize| (64 << 10..=4 << 30).contains(bytes);
    Some(parse::bytes(text)?).filter(allowed).ok_or_else(|| "expected from 64K to 4G".to_owned())
}

/// NCCLX spells `auto` as -1.
fn launch_size<const MOST: usize>(text: &str) -> Result<Option<u32>, String> {
    let text = if text.trim() == "-1" { "auto" } else { text };
    Ok(parse::auto_or_number::<1, MOST>(text)?.map(|size| size as u32))
}

settings! { DEVICE:
    /// The path of `libnccl.so.2`. By default, the system's library paths and PyPI's wheels are searched.
    local NCCL_LIBRARY: Option<String> = parse::text, "nccl_library", ["OXCL_NCCL_LIBRARY"], "";
    /// How `native` moves device data inside a host: `kernels`, `pinned` or `host`. With `auto`, by kernels,
    /// except that small calls of processes that share a GPU go through the host.
    shared DEVICE_PATH: Option<DevicePath> = parse::auto_or, "device_path", ["OXCL_DEVICE_PATH"], "auto";
    /// The GPU memory that `native` works in, per rank and communicator. With less, large calls take more steps.
    shared DEVICE_MEMORY: usize = device_memory, "device_memory", ["OXCL_DEVICE_MEMORY"], "240M";
    /// CUDA blocks of the kernel that puts a sparse all-reduce's blocks in their places.
    local SPARSE_BLOCKS: Option<u32> = launch_size::<{ i32::MAX as usize }>, "sparse_blocks",
        ["OXCL_SPARSE_BLOCKS", "NCCL_ALL_REDUCE_SPARSE_BLOCK_NUM_THREAD_BLOCKS"], "auto";
    /// Threads in each of them, up to 1024.
    local SPARSE_THREADS: Option<u32> = launch_size::<1024>, "sparse_threads",
        ["OXCL_SPARSE_THREADS", "NCCL_ALL_REDUCE_SPARSE_BLOCK_THREAD_BLOCK_SIZE"], "auto";
}
