//! MXNet's own functions, under its names and signatures. The headers in `include/mxnet/` describe them.

mod arrays;
mod create;
mod executors;
mod iterators;
mod lending;
mod lists;
mod operators;
mod predict;
mod process;
mod symbols;
