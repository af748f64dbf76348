//! The types of `nccl.h`, as of NCCL 2.28.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::{fmt, ptr};

/// `ncclComm_t`
pub type Comm = *mut c_void;

/// `cudaStream_t`
pub type CudaStream = *mut c_void;

/// `ncclUniqueId`. The functions that make a communicator take it by value.
#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct UniqueId(pub [u8; 128]);

macro_rules! codes {
    ($($(#[$doc:meta])* $name:ident { $($constant:ident = $code:literal $c_name:literal,)+ })+) => {$(
        $(#[$doc])*
        #[repr(transparent)]
        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        pub struct $name(pub c_int);

        impl $name {
            $(#[doc = concat!("`", $c_name, "`")] pub const $constant: Self = Self($code);)+

            /// Its name in C, if it has one.
            pub fn name(self) -> Option<&'static str> {
                match self.0 {
                    $($code => Some($c_name),)+
                    _ => None,
                }
            }
        }
    )+};
}

codes! {
    /// `ncclResult_t`
    #[must_use]
    Status {
        SUCCESS = 0 "ncclSuccess",
        UNHANDLED_CUDA_ERROR = 1 "ncclUnhandledCudaError",
        SYSTEM_ERROR = 2 "ncclSystemError",
        INTERNAL_ERROR = 3 "ncclInternalError",
        INVALID_ARGUMENT = 4 "ncclInvalidArgument",
        INVALID_USAGE = 5 "ncclInvalidUsage",
        REMOTE_ERROR = 6 "ncclRemoteError",
        IN_PROGRESS = 7 "ncclInProgress",
    }

    /// `ncclDataType_t`
    DataType {
        INT8 = 0 "ncclInt8",
        UINT8 = 1 "ncclUint8",
        INT32 = 2 "ncclInt32",
        UINT32 = 3 "ncclUint32",
        INT64 = 4 "ncclInt64",
        UINT64 = 5 "ncclUint64",
        FLOAT16 = 6 "ncclFloat16",
        FLOAT32 = 7 "ncclFloat32",
        FLOAT64 = 8 "ncclFloat64",
        BFLOAT16 = 9 "ncclBfloat16",
        FLOAT8_E4M3 = 10 "ncclFloat8e4m3",
        FLOAT8_E5M2 = 11 "ncclFloat8e5m2",
    }

    /// `ncclRedOp_t`. Higher values are handles from `ncclRedOpCreatePreMulSum`.
    RedOp {
        SUM = 0 "ncclSum",
        PROD = 1 "ncclProd",
        MAX = 2 "ncclMax",
        MIN = 3 "ncclMin",
        AVG = 4 "ncclAvg",
    }
}

/// A version code: 22809 is 2.28.9.
#[repr(transparent)]
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(pub c_int);

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Up to 2.8, the minor version had one digit.
        let major = if self.0 < 10000 { 1000 } else { 10000 };
        write!(f, "{}.{}.{}", self.0 / major, self.0 % major / 100, self.0 % 100)
    }
}

/// `ncclConfig_t`. Each option is [`Config::UNSET`] or null unless it is set.
#[repr(C)]
#[derive(Debug, Clone, Copy)]
#[allow(missing_docs)]
pub struct Config {
    pub size: usize,
    pub magic: c_uint,
    pub version: Version,
    pub blocking: c_int,
    pub cga_cluster_size: c_int,
    pub min_ctas: c_int,
    pub max_ctas: c_int,
    pub net_name: *const c_char,
    pub split_share: c_int,
    pub traffic_class: c_int,
    pub comm_name: *const c_char,
    pub collnet_enable: c_int,
    pub cta_policy: c_int,
    pub shrink_share: c_int,
    pub nvls_ctas: c_int,
    pub channels_per_net_peer: c_int,
    pub nvlink_centric_sched: c_int,
}

impl Config {
    /// `NCCL_CONFIG_UNDEF_INT`
    pub const UNSET: c_int = c_int::MIN;

    /// `NCCL_CONFIG_INITIALIZER`
    pub const INITIAL: Self = Self {
        size: size_of::<Self>(),
        magic: 0xcafe_beef,
        version: Version(22800),
        blocking: Self::UNSET,
        cga_cluster_size: Self::UNSET,
        min_ctas: Self::UNSET,
        max_ctas: Self::UNSET,
        net_name: ptr::null(),
        split_share: Self::UNSET,
        traffic_class: Self::UNSET,
        comm_name: ptr::null(),
        collnet_enable: Self::UNSET,
        cta_policy: Self::UNSET,
        shrink_share: Self::UNSET,
        nvls_ctas: Self::UNSET,
        channels_per_net_peer: Self::UNSET,
        nvlink_centric_sched: Self::UNSET,
    };
}

const _: () = assert!(size_of::<Config>() == 80 && std::mem::offset_of!(Config, comm_name) == 48);
