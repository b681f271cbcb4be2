//! Damaged models are refused or run, and never reach a panic. `fuzz/` searches further, and its findings are here.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use fastrand::Rng;
use mxpred::graph::{DType, Tensor};
use mxpred::{Error, ErrorCode, Result, import};

use crate::mutation::{Mutant, SMALL_WORDS};
use crate::recorded;
use crate::support::*;

/// Whether an error lays the blame on the model, and not on the library.
fn is_refusal(error: &Error) -> bool {
    use ErrorCode::*;
    matches!(error.code(), InvalidModel | InvalidArgument | Unsupported | LimitExceeded | RunFailed)
}

#[test]
fn operators_survive_any_attributes_shapes_and_types() {
    let count = std::env::var("MXPRED_TEST_MUTANTS").map_or(5000, |count| count.parse().unwrap());
    let mut rng = Rng::with_seed(1);
    let mut faults = Vec::new();
    let mut ran = 0;
    for _ in 0..count {
        let bytes: Vec<u8> = (0..rng.usize(6..20)).map(|_| rng.u8(..)).collect();
        let mutant = Mutant::chosen_by(&bytes, SMALL_WORDS);
        let result = std::panic::catch_unwind(|| mutant.create_and_run());
        match result.unwrap_or_else(|panic| Err(Error::from_panic(panic))) {
            Ok(()) => ran += 1,
            Err(error) if is_refusal(&error) => {}
            Err(error) => faults.push(format!("{error:?}: {mutant}")),
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
    // Mutants that are all refused early would never reach a kernel, and ones that all run would hold no damage.
    assert!((count / 5..count * 4 / 5).contains(&ran), "{ran} of {count} mutants ran");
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

/// Each array's key, type, shape and first bytes.
fn contents(file: &[u8]) -> Result<Vec<String>> {
    let arrays = import::read_arrays(file)?;
    // A sparse array with a damaged size can be gigabytes of untouched zeros.
    let start = |tensor: &Tensor| tensor.bytes()[..tensor.bytes().len().min(64)].to_vec();
    Ok(arrays.iter().map(|(key, tensor)| format!("{key:?} {tensor:?} {:?}", start(tensor))).collect())
}

/// A reader that skips a check gives the clean file's arrays for a damaged one.
#[test]
fn a_changed_byte_is_refused_or_changes_the_weights() {
    // The formats themselves leave these bytes unread: a reserved word, and the device that each array was saved from.
    let unread_bytes = [8 + 4 * 8, 8 + 8, 8 + 8, 0];
    for (file, unread_bytes) in sample_weights().into_iter().zip(unread_bytes) {
        let clean = contents(&file).unwrap();
        let mut unnoticed = BTreeSet::new();
        for position in 0..file.len() {
            for byte in [0, 1, 9, 0x80, 0xff].into_iter().filter(|&byte| byte != file[position]) {
                let mut damaged = file.clone();
                damaged[position] = byte;
                match contents(&damaged) {
                    Ok(arrays) if arrays == clean => _ = unnoticed.insert(position),
                    Ok(_) => {}
                    Err(error) => assert!(
                        is_refusal(&error) || error.code() == ErrorCode::OutOfMemory,
                        "byte {position} set to {byte}: {error:?}"
                    ),
                }
            }
        }
        assert_eq!(unnoticed.len(), unread_bytes, "changes at {unnoticed:?} go unnoticed in {clean:?}");
    }
}

#[test]
fn a_sparse_index_outside_its_array_is_refused() {
    let values = counting(DType::F32, &[3]);
    let damaged = [
        // Column 2 of the first row would be the second row's first element.
        crate::files::sparse(&[3, 2], &values, &[&[0, 1, 1, 3], &[2, 0, 1]]),
        crate::files::sparse(&[3, 2], &values, &[&[0, 1, 1, 2], &[1, 0, 1]]),
        crate::files::sparse(&[4], &values, &[&[0, 1, 4]]),
    ];
    for file in damaged {
        assert_refused(import::read_arrays(&file), ErrorCode::InvalidModel, &["sparse"]);
    }
}

#[test]
#[ignore = "writes the fuzzers' first inputs"]
fn write_the_fuzz_corpus() {
    let symbols = recorded::cases().map(|case| ("symbol", case.symbol.to_string().into_bytes()));
    let weights = sample_weights().map(|file| ("params", file));
    for (number, (target, bytes)) in weights.into_iter().chain(symbols).enumerate() {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("fuzz/corpus").join(target);
        fs::create_dir_all(&folder).unwrap();
        fs::write(folder.join(number.to_string()), bytes).unwrap();
    }
}
