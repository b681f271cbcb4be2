//! Predictors, their queues and their completions: the safe Rust API.
