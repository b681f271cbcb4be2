//! A file a subcommand.

pub mod bench;
pub mod devices;
pub mod inspect;
pub mod profile;
pub mod run;
