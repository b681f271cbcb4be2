//! Graph building: a recorded case of any MXNet operator, with other attributes, shapes, types and inputs, is lowered,
//! optimised, compiled for the CPU and run.
//!
//! ```sh
//! RUSTC_BOOTSTRAP=1 cargo fuzz run operators -s none -- -max_len=64 -max_total_time=1200
//! ```
//!
//! With `SHOW=1` it prints the model that each input stands for.

#![no_main]

#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../../tests/mxnet/mutation.rs"]
mod mutation;

use mutation::Mutant;
use mxpred::ErrorCode;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mutant = Mutant::chosen_by(bytes, usize::MAX);
    if std::env::var_os("SHOW").is_some() {
        eprintln!("{mutant}");
    }
    if let Err(error) = mutant.create_and_run() {
        assert_ne!(error.code(), ErrorCode::Internal, "{error}");
    }
});
