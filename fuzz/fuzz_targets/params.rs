//! Any bytes as a `.params` or safetensors file.
//!
//! ```sh
//! cargo test --test mxnet -- --ignored write_the_fuzz_corpus
//! RUSTC_BOOTSTRAP=1 cargo fuzz run params -s none -- -max_len=4096 -max_total_time=1200
//! ```

#![no_main]

use mxpred::{ErrorCode, import};

libfuzzer_sys::fuzz_target!(|file: &[u8]| {
    match import::read_arrays(file) {
        Ok(arrays) => {
            arrays.iter().for_each(|(_, tensor)| assert_eq!(tensor.len(), tensor.shape().iter().product::<usize>()))
        }
        Err(error) => assert_ne!(error.code(), ErrorCode::Internal, "{error}"),
    }
});
