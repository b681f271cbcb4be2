//! The queue against a back end whose runs the test controls.

#[cfg(loom)]
mod interleavings;
mod mock;
mod rows;
#[cfg(not(loom))]
mod rules;
#[cfg(not(loom))]
mod serving;
