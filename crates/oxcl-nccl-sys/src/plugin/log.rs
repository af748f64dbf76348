//! The logger that plugins are given, which forwards to `tracing`.
//!
//! It is C-variadic, and stable Rust cannot define such a function. So on x86-64 and AArch64 Linux a few
//! instructions do the work of `va_start`. Elsewhere a message is logged with its `%` fields unfilled.

use std::cell::Cell;
use std::ffi::{CStr, CString, c_char, c_int, c_ulong};

/// `ncclDebugLogger_t`: level, subsystem flags, file, line, and then as `printf`.
pub type Logger = unsafe extern "C" fn(Level, c_ulong, *const c_char, c_int, *const c_char, ...);

/// The arguments of a [`Logger`] before the `...`.
type Fixed = unsafe extern "C" fn(Level, c_ulong, *const c_char, c_int, *const c_char);

/// `ncclDebugLogLevel`
#[repr(transparent)]
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Level(pub c_int);

#[allow(missing_docs)]
impl Level {
    pub const VERSION: Self = Self(1);
    pub const WARN: Self = Self(2);
    pub const INFO: Self = Self(3);
    pub const ABORT: Self = Self(4);
    pub const TRACE: Self = Self(5);
}

thread_local! {
    static WARNING: Cell<Option<String>> = const { Cell::new(None) };
}

/// The logger to pass to a plugin's `init`.
pub fn logger() -> Logger {
    // SAFETY: in every C ABI, the fixed arguments of a variadic call are where a plain call has them.
    unsafe { std::mem::transmute::<Fixed, Logger>(variadic::entry) }
}

/// For a plugin written in Rust: logs `message` through its host's `logger`, under NCCL's subsystem `flags`.
///
/// # Safety
/// `logger` is the one that the plugin's `init` was given.
pub unsafe fn say(logger: Logger, level: Level, flags: c_ulong, source: &CStr, message: &str) {
    let message = CString::new(message.replace('\0', " ")).unwrap_or_default();
    // SAFETY: the format takes the one C string that follows it.
    unsafe { logger(level, flags, source.as_ptr(), 0, c"%s".as_ptr(), message.as_ptr()) }
}

/// The last warning that was logged on this thread since the last call.
#[inline]
pub(super) fn take_warning() -> Option<String> {
    WARNING.try_with(Cell::take).ok().flatten()
}

/// `message` is only made if someone wants it, since plugins trace their every call.
fn emit(level: Level, message: impl Fn() -> String) {
    let message = || message().trim_end().to_owned();
    match level {
        Level::WARN | Level::ABORT => {
            let message = message();
            oxcl_core::warn!(target: "oxcl::plugin", "{message}");
            let _ = WARNING.try_with(|warning| warning.set(Some(message)));
        }
        Level::VERSION | Level::INFO => oxcl_core::info!(target: "oxcl::plugin", "{}", message()),
        _ => oxcl_core::trace!(target: "oxcl::plugin", "{}", message()),
    }
}

#[cfg(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64")))]
mod variadic {
    use std::arch::naked_asm;

    use super::*;

    /// A `va_list`, which takes 24 bytes on x86-64 and 32 on AArch64. Both pass it by address.
    type Arguments = [usize; 4];

    unsafe extern "C" {
        fn vsnprintf(out: *mut c_char, room: usize, format: *const c_char, list: *mut Arguments) -> c_int;
    }

    /// The frame holds the list at 0 and the register save area at 32: six integers, then eight vectors.
    #[cfg(target_arch = "x86_64")]
    #[unsafe(naked)]
    pub(super) unsafe extern "C" fn entry(
        _: Level,
        _: c_ulong,
        _: *const c_char,
        _: c_int,
        _: *const c_char,
    ) {
        naked_asm!(
            ".cfi_startproc",
            "sub rsp, 216",
            ".cfi_adjust_cfa_offset 216",
            "mov [rsp + 72], r9",
            ".irp n, 0, 1, 2, 3, 4, 5, 6, 7",
            "movaps [rsp + 80 + 16 * \\n], xmm\\n",
            ".endr",
            "mov dword ptr [rsp], 40",     // gp_offset: five integers are taken
            "mov dword ptr [rsp + 4], 48", // fp_offset
            "lea rax, [rsp + 224]",
            "mov [rsp + 8], rax", // overflow_arg_area
            "lea rax, [rsp + 32]",
            "mov [rsp + 16], rax", // reg_save_area
            "mov r9, rsp",
            "call {}",
            "add rsp, 216",
            ".cfi_adjust_cfa_offset -216",
            "ret",
            ".cfi_endproc",
            sym format,
        )
    }

    /// The frame holds the list at 16, the three free integer registers below 80, and eight vectors above.
    #[cfg(target_arch = "aarch64")]
    #[unsafe(naked)]
    pub(super) unsafe extern "C" fn entry(
        _: Level,
        _: c_ulong,
        _: *const c_char,
        _: c_int,
        _: *const c_char,
    ) {
        naked_asm!(
            "stp x29, x30, [sp, #-208]!",
            "mov x29, sp",
            "str x5, [sp, #56]",
            "stp x6, x7, [sp, #64]",
            "stp q0, q1, [sp, #80]",
            "stp q2, q3, [sp, #112]",
            "stp q4, q5, [sp, #144]",
            "stp q6, q7, [sp, #176]",
            "add x9, sp, #208",
            "add x10, sp, #80",
            "stp x9, x10, [sp, #16]", // __stack, __gr_top
            "str x9, [sp, #32]",      // __vr_top
            "mov w9, #-24",
            "mov w10, #-128",
            "stp w9, w10, [sp, #40]", // __gr_offs, __vr_offs
            "add x5, sp, #16",
            "bl {}",
            "ldp x29, x30, [sp], #208",
            "ret",
            sym format,
        )
    }

    unsafe extern "C" fn format(
        level: Level,
        _flags: c_ulong,
        _file: *const c_char,
        _line: c_int,
        format: *const c_char,
        list: &Arguments,
    ) {
        if format.is_null() {
            return;
        }
        emit(level, || {
            let (mut out, mut list) = ([0u8; 2048], *list);
            // SAFETY: the plugin's arguments match its format, and `vsnprintf` stays within `out`.
            unsafe { vsnprintf(out.as_mut_ptr().cast(), out.len(), format, &mut list) };
            CStr::from_bytes_until_nul(&out).unwrap_or_default().to_string_lossy().into_owned()
        });
    }

    #[test]
    fn arguments_in_registers_and_on_the_stack_are_formatted() {
        let format = c"%s %d %ld %s %zu | %g %g %g %g %g %g %g %g %g %g | %x\n";
        let (source, f) = (c"test".as_ptr(), |n: u8| f64::from(n) + 0.5);
        #[rustfmt::skip]
        // SAFETY: the arguments match the format.
        unsafe {
            logger()(
                Level::WARN, 1, source, 1, format.as_ptr(), c"a".as_ptr(), -2, 1i64 << 40, c"b".as_ptr(), 5usize,
                f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7), f(8), f(9), 255,
            )
        };
        let expected = "a -2 1099511627776 b 5 | 0.5 1.5 2.5 3.5 4.5 5.5 6.5 7.5 8.5 9.5 | ff";
        assert_eq!(take_warning().as_deref(), Some(expected));
        // SAFETY: it is a logger.
        unsafe { say(logger(), Level::WARN, 1, c"test", "100%s") };
        assert_eq!(take_warning().as_deref(), Some("100%s"));
    }
}

#[cfg(not(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64"))))]
mod variadic {
    use super::*;

    pub(super) unsafe extern "C" fn entry(
        level: Level,
        _flags: c_ulong,
        _file: *const c_char,
        _line: c_int,
        format: *const c_char,
    ) {
        // SAFETY: a format is a C string.
        emit(level, || unsafe { crate::plugin::text(format) }.unwrap_or_default());
    }
}
