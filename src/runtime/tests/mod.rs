//! The queue against a back end whose runs the test controls.

#[cfg(loom)]
mod interleavings;
mod mock;
#[cfg(not(loom))]
mod rules;
