//! Convolutions of codes with one filter a channel.

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
pub mod columns;
pub mod floats;
