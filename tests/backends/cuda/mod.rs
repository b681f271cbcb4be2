//! What only the CUDA back end has: its paths and precisions, its planning, and its handling of buffers.

mod kernels;
mod networks;
mod offline;
mod runs;
