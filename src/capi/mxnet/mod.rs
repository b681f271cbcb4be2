//! MXNet's own functions, under its names and signatures. The headers in `include/mxnet/` describe them.

mod arrays;
mod create;
#[cfg(not(feature = "small"))]
mod executors;
#[cfg(not(feature = "small"))]
mod iterators;
mod lending;
mod lists;
#[cfg(not(feature = "small"))]
mod operators;
mod predict;
mod process;
#[cfg(not(feature = "small"))]
mod symbols;
