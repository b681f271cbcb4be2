//! MXNet's own functions, under its names and signatures. The headers in `include/mxnet/` describe them.

mod arrays;
mod create;
mod predict;
mod process;
