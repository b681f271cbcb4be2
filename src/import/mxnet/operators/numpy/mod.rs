//! The operators that Gluon exports in NumPy mode, where they differ from the classic ones. The others are aliases.

pub mod elementwise;
pub mod linear;
pub mod reduce;
pub mod shape;
