//! What only the CUDA back end has: its paths and precisions, its planning, and its handling of buffers.

mod attention;
mod kernels;
mod narrow_networks;
mod networks;
mod offline;
mod runs;
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
mod setups;
mod steps;
