//! The C boundary: convert, guard, call.
//!
//! Every entry point runs inside [`guard::guard`]. Handles are numbers that are looked up, never addresses, so any
//! value is safe to pass. Any other pointer must be null, which is refused, or valid as its function describes.

// The C names are fixed, and the one safety rule of all entry points stands above.
#![allow(non_snake_case, clippy::missing_safety_doc, clippy::too_many_arguments)]

mod arguments;
mod guard;
mod handles;
mod host;
mod ports;
mod predictor;

// What `mxnet/c_predict_api.h` and `mxnet/c_api.h` declare.
/// cbindgen:ignore
mod mxnet;

/// cbindgen:ignore
#[cfg(feature = "jni")]
mod java;

// What `mxpred.h` declares. The comments on these functions are those of the header.
mod arrays;
mod asynchronous;
mod creation;
mod introspection;
mod profiling;
mod requests;
mod serving;
mod zero_copy;
