//! The thread's floating-point control register, which callers such as PyTorch may have changed.

/// While this lives, the thread rounds to nearest, keeps subnormals and traps on nothing.
///
/// The compiler does not know that arithmetic depends on the mode. Kernels stay on the right side of the
/// switch because they read and write memory, which the switch is declared to touch.
pub(super) struct StandardMode {
    callers: register::Value,
}

impl StandardMode {
    #[inline]
    pub fn enter() -> Self {
        let callers = register::read();
        if !is_standard(callers) {
            register::write(register::STANDARD);
        }
        Self { callers }
    }
}

impl Drop for StandardMode {
    #[inline]
    fn drop(&mut self) {
        if !is_standard(self.callers) {
            register::write(self.callers);
        }
    }
}

#[inline]
fn is_standard(mode: register::Value) -> bool {
    mode & register::CONTROL == register::STANDARD
}

#[cfg(target_arch = "x86_64")]
pub(super) mod register {
    use std::arch::asm;

    pub type Value = u32;
    /// All of MXCSR but the flags that record past exceptions.
    pub const CONTROL: Value = 0xFFC0;
    pub const STANDARD: Value = 0x1F80;

    #[inline]
    pub fn read() -> Value {
        let mut value = 0;
        // SAFETY: this stores four bytes to `value`.
        unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut value, options(nostack, preserves_flags)) };
        value
    }

    #[inline]
    pub fn write(value: Value) {
        // SAFETY: the value is the mode that Rust assumes, or the one that the thread came with.
        unsafe { asm!("ldmxcsr [{}]", in(reg) &raw const value, options(nostack)) };
    }
}

#[cfg(target_arch = "aarch64")]
pub(super) mod register {
    use std::arch::asm;

    pub type Value = u64;
    /// FPCR holds no status flags.
    pub const CONTROL: Value = !0;
    pub const STANDARD: Value = 0;

    #[inline]
    pub fn read() -> Value {
        let value;
        // SAFETY: reading FPCR has no effect.
        unsafe { asm!("mrs {}, fpcr", out(reg) value, options(nomem, nostack, preserves_flags)) };
        value
    }

    #[inline]
    pub fn write(value: Value) {
        // SAFETY: the value is the mode that Rust assumes, or the one that the thread came with.
        unsafe { asm!("msr fpcr, {}", in(reg) value, options(nostack)) };
    }
}

/// On other CPUs the caller's mode is left alone.
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
pub(super) mod register {
    pub type Value = u32;
    pub const CONTROL: Value = !0;
    pub const STANDARD: Value = 0;

    pub fn read() -> Value {
        STANDARD
    }

    pub fn write(_: Value) {}
}
