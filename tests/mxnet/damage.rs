//! Damaged models are refused or run, and never reach a panic. `fuzz/` searches further, and its findings are here.

use std::fs;
use std::path::Path;

use fastrand::Rng;
use mxpred::graph::DType;
use mxpred::{ErrorCode, Result, import};

use crate::mutation::{Mutant, SMALL_WORDS};
use crate::recorded;
use crate::support::*;

fn is_fault<T>(result: &Result<T>) -> bool {
    result.as_ref().is_err_and(|error| error.code() == ErrorCode::Internal)
}

#[test]
fn operators_survive_any_attributes_shapes_and_types() {
    let mut rng = Rng::with_seed(1);
    let mut faults = Vec::new();
    for _ in 0..std::env::var("MXPRED_TEST_MUTANTS").map_or(5000, |count| count.parse().unwrap()) {
        let bytes: Vec<u8> = (0..rng.usize(6..20)).map(|_| rng.u8(..)).collect();
        let mutant = Mutant::chosen_by(&bytes, SMALL_WORDS);
        let result = std::panic::catch_unwind(|| mutant.create_and_run());
        let result = result.unwrap_or_else(|panic| Err(mxpred::Error::from_panic(panic)));
        if is_fault(&result) {
            faults.push(format!("{result:?}: {mutant}"));
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

fn sample_weights() -> [Vec<u8>; 4] {
    let matrix = counting(DType::F16, &[2, 2]);
    let values = counting(DType::F32, &[3]);
    [
        list_bytes(&[0, 1, 2, 3].map(|version| array_bytes(&matrix, version)), &["a", "arg:b", "aux:c", "d"]),
        crate::files::sparse(&[3, 2], &values, &[&[0, 1, 1, 3], &[1, 0, 1]]),
        crate::files::sparse(&[4], &values, &[&[0, 1, 3]]),
        crate::files::safetensors("w", "BF16", &[2, 2], matrix.bytes()),
    ]
}

#[test]
fn weights_survive_any_byte_being_changed() {
    for file in sample_weights() {
        for (position, byte) in (0..file.len()).flat_map(|position| [0, 1, 9, 0x80, 0xff].map(|byte| (position, byte)))
        {
            let mut damaged = file.clone();
            damaged[position] = byte;
            assert!(!is_fault(&import::read_arrays(&damaged)), "byte {position} set to {byte}");
        }
    }
}

#[test]
#[ignore = "writes the fuzzers' first inputs"]
fn write_the_fuzz_corpus() {
    let symbols = recorded::cases().map(|case| ("symbol", case.symbol.to_string().into_bytes()));
    for (number, (target, bytes)) in
        sample_weights().map(|file| ("params", file)).into_iter().chain(symbols).enumerate()
    {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("fuzz/corpus").join(target);
        fs::create_dir_all(&folder).unwrap();
        fs::write(folder.join(number.to_string()), bytes).unwrap();
    }
}
