//! The CPU back end. `docs/cpu.md` explains its kernels.

mod constants;
pub mod irregular;
pub mod kernel;
pub mod map;
pub mod simd;
pub mod threads;

pub use constants::evaluate_constant;
pub use threads::available_threads;
