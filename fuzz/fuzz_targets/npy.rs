//! Any header and elements in a `.npy` file of the tool's: what is accepted must survive being written and read again.

#![no_main]

#[path = "../../cli/src/data/npy.rs"]
mod npy;

use mxpred::DType;

libfuzzer_sys::fuzz_target!(|input: (u8, &[u8])| {
    let (choice, contents) = input;
    let dtype = DType::ALL[usize::from(choice) % DType::ALL.len()];
    let header_len = contents.iter().position(|&byte| byte == b'\n').map_or(0, |at| at + 1) as u16;
    let file = [&b"\x93NUMPY\x01\x00"[..], &header_len.to_le_bytes(), contents].concat();
    if let Ok(tensor) = npy::decode(&file, dtype) {
        let again = npy::decode(&npy::encode(&tensor).unwrap(), dtype).unwrap();
        assert_eq!((again.shape(), again.bytes()), (tensor.shape(), tensor.bytes()));
    }
});
