//! Any bytes as a `.npy` file of the tool's: what is accepted must survive being written and read again.

#![no_main]

#[path = "../../cli/src/data/npy.rs"]
mod npy;

libfuzzer_sys::fuzz_target!(|file: &[u8]| {
    if let Ok(tensor) = npy::decode(file) {
        let again = npy::decode(&npy::encode(&tensor)).unwrap();
        assert_eq!((again.dtype(), again.shape(), again.bytes()), (tensor.dtype(), tensor.shape(), tensor.bytes()));
    }
});
