//! The driver's function table. Status codes stay integers, so a newer driver's codes do no harm.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ptr;
use std::sync::OnceLock;

use libloading::Library;
use oxcl_core::{Error, Result};

/// A context, module, function, stream or event.
pub(crate) type Handle = *mut c_void;

pub(crate) const NOT_READY: c_int = 600;
const OLDEST_VERSION: c_int = 12000;

/// `CUmemLocation`
#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct Location {
    pub kind: c_int,
    pub id: c_int,
}

/// `CUmemAllocationProp`
#[repr(C)]
pub(crate) struct AllocationProperties {
    pub kind: c_int,
    pub handle_types: c_int,
    pub location: Location,
    pub windows_and_flags: [u64; 2],
}

/// `CUmemAccessDesc`
#[repr(C)]
pub(crate) struct Access {
    pub location: Location,
    pub flags: c_int,
}

/// `CUstreamBatchMemOpParams`, as a wait for or a write of 64 bits.
#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub(crate) struct WordOp {
    pub operation: c_int,
    pub address: u64,
    pub value: u64,
    pub flags_and_padding: [u64; 3],
}

/// One side of a `CUDA_MEMCPY2D`.
#[repr(C)]
pub(crate) struct Rows {
    pub origin: [usize; 2],
    pub memory_type: c_int,
    pub host: usize,
    pub address: u64,
    pub array: usize,
    pub pitch: usize,
}

/// `CUDA_MEMCPY2D`
#[repr(C)]
pub(crate) struct RowCopy {
    pub from: Rows,
    pub into: Rows,
    pub width: usize,
    pub height: usize,
}

macro_rules! functions {
    ($($name:ident($($argument:ty),*);)+) => {
        #[allow(non_snake_case)]
        pub(crate) struct Driver {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> c_int,)+
        }

        impl Driver {
            fn bind(library: &'static Library) -> Result<Self, String> {
                Ok(Self {$(
                    // SAFETY: the type is that of the symbol in cuda.h, and the library is never closed.
                    $name: *unsafe { library.get(stringify!($name)) }.map_err(|_| {
                        format!("the driver lacks {}; oxcl needs CUDA 12.0 or later", stringify!($name))
                    })?,
                )+})
            }
        }
    };
}

functions! {
    cuInit(c_uint);
    cuDriverGetVersion(*mut c_int);
    cuGetErrorString(c_int, *mut *const c_char);
    cuDeviceGetCount(*mut c_int);
    cuDeviceGet(*mut c_int, c_int);
    cuDeviceGetName(*mut c_char, c_int, c_int);
    cuDeviceGetUuid_v2(*mut [u8; 16], c_int);
    cuDeviceGetAttribute(*mut c_int, c_int, c_int);
    cuDeviceCanAccessPeer(*mut c_int, c_int, c_int);
    cuDevicePrimaryCtxRetain(*mut Handle, c_int);
    cuCtxGetCurrent(*mut Handle);
    cuThreadExchangeStreamCaptureMode(*mut c_int);
    cuCtxGetDevice(*mut c_int);
    cuCtxPushCurrent_v2(Handle);
    cuCtxPopCurrent_v2(*mut Handle);
    cuModuleLoadData(*mut Handle, *const c_void);
    cuModuleGetFunction(*mut Handle, Handle, *const c_char);
    cuFuncGetAttribute(*mut c_int, c_int, Handle);
    cuLaunchKernel(Handle, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, Handle, *mut *mut c_void, *mut *mut c_void);
    cuStreamCreateWithPriority(*mut Handle, c_uint, c_int);
    cuStreamDestroy_v2(Handle);
    cuStreamGetCtx(Handle, *mut Handle);
    cuStreamGetFlags(Handle, *mut c_uint);
    cuStreamGetId(Handle, *mut u64);
    cuStreamIsCapturing(Handle, *mut c_int);
    cuStreamQuery(Handle);
    cuStreamSynchronize(Handle);
    cuStreamWaitEvent(Handle, Handle, c_uint);
    cuStreamBatchMemOp_v2(Handle, c_uint, *mut WordOp, c_uint);
    cuEventCreate(*mut Handle, c_uint);
    cuEventRecord(Handle, Handle);
    cuEventQuery(Handle);
    cuEventElapsedTime(*mut f32, Handle, Handle);
    cuEventDestroy_v2(Handle);
    cuPointerGetAttributes(c_uint, *const c_int, *const *mut u64, u64);
    cuMemGetInfo_v2(*mut usize, *mut usize);
    cuMemAllocAsync(*mut u64, usize, Handle);
    cuMemFreeAsync(u64, Handle);
    cuMemsetD8Async(u64, u8, usize, Handle);
    cuMemcpyAsync(u64, u64, usize, Handle);
    cuMemcpy2DAsync_v2(*const RowCopy, Handle);
    cuMemHostRegister_v2(*mut c_void, usize, c_uint);
    cuMemHostUnregister(*mut c_void);
    cuMemHostGetDevicePointer_v2(*mut u64, *mut c_void, c_uint);
    cuMemGetAllocationGranularity(*mut usize, *const AllocationProperties, c_int);
    cuMemCreate(*mut u64, usize, *const AllocationProperties, u64);
    cuMemRelease(u64);
    cuMemExportToShareableHandle(*mut c_void, u64, c_int, u64);
    cuMemGetHandleForAddressRange(*mut c_void, u64, usize, c_int, u64);
    cuMemImportFromShareableHandle(*mut u64, *mut c_void, c_int);
    cuMemAddressReserve(*mut u64, usize, usize, u64, u64);
    cuMemAddressFree(u64, usize);
    cuMemMap(u64, usize, usize, u64, u64);
    cuMemUnmap(u64, usize);
    cuMemSetAccess(u64, usize, *const Access, usize);
}

/// Calls a function of the table, and turns its status into a result. The caller supplies the `unsafe`.
macro_rules! cuda {
    ($driver:expr, $name:ident($($argument:expr),*)) => {
        $driver.check(stringify!($name), ($driver.$name)($($argument),*))
    };
}
pub(crate) use cuda;

pub(crate) fn unavailable(reason: impl Into<String>) -> Error {
    Error::Unavailable { what: "CUDA".to_owned(), reason: reason.into() }
}

impl Driver {
    /// The table, with CUDA not necessarily initialised.
    pub fn loaded() -> Result<&'static Self> {
        static DRIVER: OnceLock<Result<Driver, String>> = OnceLock::new();
        let load = || {
            if !cfg!(target_os = "linux") {
                return Err("oxcl drives GPUs on Linux only".to_owned());
            }
            // SAFETY: the driver's initialisers are sound to run at any time.
            let library = unsafe { Library::new("libcuda.so.1") }.map_err(|error| {
                let detail = std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string);
                format!("no NVIDIA driver was found ({detail})")
            })?;
            Self::bind(Box::leak(Box::new(library)))
        };
        DRIVER.get_or_init(load).as_ref().map_err(unavailable)
    }

    /// The table, with CUDA initialised.
    pub fn get() -> Result<&'static Self> {
        static READY: OnceLock<&Driver> = OnceLock::new();
        if let Some(driver) = READY.get() {
            return Ok(driver);
        }
        let driver = Self::loaded()?;
        version()?;
        // SAFETY: it takes no pointers, and may be repeated.
        unsafe { cuda!(driver, cuInit(0)) }.map_err(|error| unavailable(error.to_string()))?;
        Ok(READY.get_or_init(|| driver))
    }

    #[inline]
    pub fn check(&self, function: &str, status: c_int) -> Result<()> {
        if status == 0 { Ok(()) } else { Err(self.error(function, status)) }
    }

    #[cold]
    fn error(&self, function: &str, status: c_int) -> Error {
        let mut text = ptr::null();
        // SAFETY: the driver stores null or a pointer to a static C string.
        let text = unsafe {
            (self.cuGetErrorString)(status, &mut text);
            if text.is_null() { c"unknown error" } else { CStr::from_ptr(text) }
        };
        let text = text.to_string_lossy();
        Error::System { message: format!("{function} failed: {text} (CUDA error {status})") }
    }
}

/// The newest CUDA version that the driver supports, as major and minor. This does not initialise CUDA.
pub fn version() -> Result<(u32, u32)> {
    let driver = Driver::loaded()?;
    let mut code = 0;
    // SAFETY: `code` is a valid place for the answer.
    unsafe { cuda!(driver, cuDriverGetVersion(&mut code)) }
        .map_err(|error| unavailable(error.to_string()))?;
    let (major, minor) = (code as u32 / 1000, code as u32 % 1000 / 10);
    if code < OLDEST_VERSION {
        return Err(unavailable(format!("the driver is for CUDA {major}.{minor}; oxcl needs 12.0 or later")));
    }
    Ok((major, minor))
}
