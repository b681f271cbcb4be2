//! Any bytes as a symbol: measured, parsed, and lowered with a shape for each input.
//!
//! ```sh
//! cargo test --test mxnet -- --ignored write_the_fuzz_corpus
//! RUSTC_BOOTSTRAP=1 cargo fuzz run symbol -s none -- -max_len=4096 -max_total_time=1200
//! ```

#![no_main]

use mxpred::import::{self, Request};
use mxpred::{ErrorCode, Result};

fn lower(text: &[u8]) -> Result<()> {
    let model = import::load(Some(text), &[])?;
    let shape = &[2, 4, 3, 3][..text.len() % 5];
    let inputs = model.summary().inputs.into_iter().filter(|input| input.name.len() < 4 || input.name.contains('_'));
    let shapes = inputs.map(|input| (input.name, shape.to_vec())).collect();
    model.lower(&Request { shapes, every_layer: text.len() % 2 == 0, ..Request::default() }).map(drop)
}

libfuzzer_sys::fuzz_target!(|text: &[u8]| {
    let mut bytes = text.iter();
    assert!(import::symbol_len(|| bytes.next().copied().unwrap_or(0)) <= text.len());
    if let Err(error) = lower(text) {
        assert_ne!(error.code(), ErrorCode::Internal, "{error}");
    }
});
