//! How a thread's floats round, trap and underflow. It is left alone where the target has no such mode.

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use std::arch::asm;

/// The bits that treat denormals as zero, those of the standard mode, and those that only record past exceptions.
const FLUSH: usize = if cfg!(target_arch = "x86_64") { 0x8040 } else { 1 << 24 };
const STANDARD: usize = if cfg!(target_arch = "x86_64") { 0x1f80 } else { 0 };
const FLAGS: usize = if cfg!(target_arch = "x86_64") { 0x3f } else { 0 };

/// Holds this thread in a mode while it lives.
pub struct FloatMode {
    saved: Option<usize>,
}

impl FloatMode {
    /// Rounding to nearest, with denormals and without traps.
    pub fn standard() -> Self {
        Self::switch(|_| STANDARD)
    }

    /// Treats denormal floats as zero: some cores take a hundred times longer over them.
    pub fn flushing_denormals() -> Self {
        Self::switch(|mode| mode | FLUSH)
    }

    fn switch(change: impl FnOnce(usize) -> usize) -> Self {
        let saved = float_mode();
        let wanted = change(saved);
        let differs = (saved ^ wanted) & !FLAGS != 0;
        if differs {
            set_float_mode(wanted);
        }
        Self { saved: differs.then_some(saved) }
    }
}

impl Drop for FloatMode {
    fn drop(&mut self) {
        self.saved.into_iter().for_each(set_float_mode);
    }
}

#[cfg(target_arch = "x86_64")]
fn float_mode() -> usize {
    let mut mode = 0u32;
    // SAFETY: writes the four bytes of `mode`.
    unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut mode, options(nostack, preserves_flags)) };
    mode as usize
}

#[cfg(target_arch = "x86_64")]
fn set_float_mode(mode: usize) {
    // SAFETY: it is the standard mode, that mode without denormals, on which no kernel relies, or the caller's own again.
    unsafe { asm!("ldmxcsr [{}]", in(reg) &(mode as u32), options(nostack)) };
}

#[cfg(target_arch = "aarch64")]
fn float_mode() -> usize {
    let mode;
    // SAFETY: reads a register.
    unsafe { asm!("mrs {}, fpcr", out(reg) mode, options(nostack, preserves_flags)) };
    mode
}

#[cfg(target_arch = "aarch64")]
fn set_float_mode(mode: usize) {
    // SAFETY: it is the standard mode, that mode without denormals, on which no kernel relies, or the caller's own again.
    unsafe { asm!("msr fpcr, {}", in(reg) mode, options(nostack)) };
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
fn float_mode() -> usize {
    0
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
fn set_float_mode(_: usize) {}
