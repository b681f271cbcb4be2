//! Hints and modes of the core, which do nothing where the target has none.

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use std::arch::asm;

/// Asks for the cache line at `address`, which need not be valid, to be brought into the second-level cache.
#[inline(always)]
pub fn prefetch(address: *const f32) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        asm!("prfm pldl2keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    let _ = address;
}

/// While it lives, this thread treats denormal floats as zero: some cores take a hundred times longer over them.
pub struct FlushDenormals {
    saved: usize,
}

impl FlushDenormals {
    pub fn enable() -> Self {
        let flush = if cfg!(target_arch = "x86_64") { 0x8040 } else { 1 << 24 };
        let saved = float_mode();
        set_float_mode(saved | flush);
        Self { saved }
    }
}

impl Drop for FlushDenormals {
    fn drop(&mut self) {
        set_float_mode(self.saved);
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
    // SAFETY: the mode differs from the thread's own only in the handling of denormals, on which no kernel relies.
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
    // SAFETY: the mode differs from the thread's own only in the handling of denormals, on which no kernel relies.
    unsafe { asm!("msr fpcr, {}", in(reg) mode, options(nostack)) };
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
fn float_mode() -> usize {
    0
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
fn set_float_mode(_: usize) {}
