//! The C boundary: convert, guard, call.
