//! A second name for each of NCCL's own functions
//!
//! A tool that defines one of those itself, to watch a program, reaches the library by this name.

#![cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]

/// Each twin jumps to its function. `build.rs` has the linker bind that to ours, and not to the tool's.
macro_rules! twins {
    ($($section:ident: $($name:ident)+;)+) => {$($(
        const _: () = {
            #[unsafe(naked)]
            #[unsafe(export_name = concat!("p", stringify!($name)))]
            unsafe extern "C" fn twin() {
                std::arch::naked_asm!(
                    #[cfg(target_arch = "x86_64")]
                    "jmp {}",
                    #[cfg(target_arch = "aarch64")]
                    "b {}",
                    sym super::$section::$name,
                )
            }
        };
    )+)+};
}

twins! {
    general: ncclGetVersion ncclGetErrorString ncclGetLastError ncclResetDebugInit;
    communicators: ncclGetUniqueId ncclCommInitRank ncclCommInitRankConfig ncclCommInitRankScalable ncclCommInitAll
        ncclCommSplit ncclCommShrink ncclCommFinalize ncclCommDestroy ncclCommAbort ncclCommRevoke
        ncclCommGetAsyncError ncclCommCount ncclCommUserRank ncclCommCuDevice;
    collectives: ncclRedOpCreatePreMulSum ncclRedOpDestroy ncclAllReduce ncclReduce ncclReduceScatter ncclBroadcast
        ncclBcast ncclAllGather ncclAlltoAll ncclGather ncclScatter ncclSend ncclRecv;
    groups: ncclGroupStart ncclGroupEnd ncclGroupSimulateEnd;
    memory: ncclMemAlloc ncclMemFree ncclCommRegister ncclCommDeregister ncclCommWindowRegister
        ncclCommWindowDeregister;
    device_api: ncclDevCommCreate ncclDevCommDestroy;
}
