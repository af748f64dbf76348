//! What Microsoft's static C runtime adds to a program, for tests that are linked without it and run under Wine.

#![no_std]

use core::ffi::{c_char, c_int};
use core::ptr::null;

unsafe extern "C" {
    fn main(count: c_int, arguments: *const *const c_char) -> c_int;
    fn exit(code: c_int) -> !;
    fn _crt_atexit(handler: extern "C" fn()) -> c_int;
}

/// Rust asks Windows for the command line, so `main` needs none.
#[unsafe(no_mangle)]
unsafe extern "C" fn mainCRTStartup() -> ! {
    // SAFETY: the loader calls this once, with the C library ready.
    unsafe { exit(main(0, null())) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn atexit(handler: extern "C" fn()) -> c_int {
    // SAFETY: it only stores the handler.
    unsafe { _crt_atexit(handler) }
}

/// `IMAGE_TLS_DIRECTORY64`, from which the loader makes each thread's locals.
#[repr(C)]
struct ThreadLocals {
    template: [*const usize; 2],
    index: *mut u32,
    callbacks: *const usize,
    zeros_and_flags: [u32; 2],
}

// SAFETY: only the loader reads it.
unsafe impl Sync for ThreadLocals {}

// The linker sorts a section's parts by the name after the `$`, so these enclose the program's own.
#[unsafe(link_section = ".tls")]
static mut BEFORE_LOCALS: usize = 0;
#[unsafe(link_section = ".tls$~")]
static mut AFTER_LOCALS: usize = 0;
#[unsafe(link_section = ".CRT$XL")]
static BEFORE_CALLBACKS: usize = 0;
#[used]
#[unsafe(link_section = ".CRT$XL~")]
static AFTER_CALLBACKS: usize = 0;

#[unsafe(no_mangle)]
static mut _tls_index: u32 = 0;
#[unsafe(no_mangle)]
static _tls_used: ThreadLocals = ThreadLocals {
    template: [&raw const BEFORE_LOCALS, &raw const AFTER_LOCALS],
    index: &raw mut _tls_index,
    callbacks: (&raw const BEFORE_CALLBACKS).wrapping_add(1),
    zeros_and_flags: [0; 2],
};

// The compiler names these two, for floats and for panics, and nothing reads them.
#[unsafe(export_name = "_fltused")]
static USES_FLOATS: u32 = 0;
#[unsafe(export_name = "??_7type_info@@6B@")]
static TYPE_INFO_METHODS: usize = 0;
