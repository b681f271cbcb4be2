//! MXNet's arrays, executors and imperative operators, as a layer over the runtime.
//!
//! An array is a cell that holds an immutable value: a tensor, or an output of a run that may still be queued. A run
//! takes the values as they stand, and writing an array gives it another. So nothing waits but a reader of elements.

mod array;
mod executor;
mod fills;
mod launcher;
mod operators;
mod store;

pub use array::{Array, Context};
pub use executor::Executor;
pub use operators::operators;
pub use store::settle_exposed;
