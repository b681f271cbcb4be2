//! Graph to graph, a file a pass.

#![forbid(unsafe_code)]
