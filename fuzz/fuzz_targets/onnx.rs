//! Any bytes as an ONNX model: parsed, lowered, optimised, compiled for the CPU and run.
//!
//! ```sh
//! cargo test --test onnx -- --ignored write_the_fuzz_corpus
//! RUSTC_BOOTSTRAP=1 cargo fuzz run onnx -s none -- -max_len=4096 -max_total_time=1200
//! ```

#![no_main]

use mxpred::runtime::Model;
use mxpred::{ErrorCode, Result};

fn create_and_run(file: &[u8]) -> Result<()> {
    let model = Model::from_bytes(None, file)?;
    let mut builder = model.predictor().threads(1);
    for input in model.summary().inputs {
        let shape: Vec<usize> = input.shape.unwrap_or_default().iter().map(|size| size.unwrap_or(2)).collect();
        builder = builder.input(&input.name, &shape);
    }
    builder.build()?.forward()?.wait()
}

libfuzzer_sys::fuzz_target!(|file: &[u8]| {
    if let Err(error) = create_and_run(file) {
        assert_ne!(error.code(), ErrorCode::Internal, "{error}");
    }
});
