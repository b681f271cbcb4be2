//! MXNet's own functions, under its names and signatures. The headers in `include/mxnet/` describe them.

mod arrays;
mod create;
#[cfg(not(small))]
mod executors;
#[cfg(not(small))]
mod iterators;
mod lending;
mod lists;
#[cfg(not(small))]
mod operators;
mod predict;
mod process;
#[cfg(not(small))]
mod symbols;
