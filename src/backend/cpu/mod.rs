//! The CPU back end. `docs/cpu.md` explains its kernels.

pub mod kernel;
pub mod simd;
pub mod threads;

pub use threads::available_threads;
