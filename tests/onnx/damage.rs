//! Files that are cut, altered or not ONNX at all.

use fastrand::Rng;
use mxpred::ErrorCode::{Internal, InvalidModel};
use mxpred::Result;
use mxpred::import::{self, Request};
use mxpred::runtime::Model;

use crate::assert_fails;
use crate::operators::cases;
use crate::writer::Onnx;

#[test]
fn every_cut_is_an_error() {
    let file = Onnx::new(13).weight("w", "f32(2,2)").graph("a=MatMul f32(1,2) w; y=Softmax a axis=1").bytes();
    for len in 1..file.len() {
        assert_fails(Model::from_bytes(None, &file[..len]), InvalidModel, &["ONNX"]);
    }
    assert_fails(Model::from_bytes(None, &file[..file.len() / 2]), InvalidModel, &["cut short", "at byte 2"]);
}

#[test]
fn other_files_are_named() {
    for (file, phrase) in [
        (&b""[..], "empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"<!DOCTYPE html><html></html>", "HTML"),
        (b"PK\x03\x04\x00\x00", "zip"),
        (b"models/resnet.onnx", "file path"),
        (b"\x12\x01\0\0\0\0\0\0", ".params"),
    ] {
        assert_fails(Model::from_bytes(None, file), InvalidModel, &[phrase]);
    }
}

/// Loading and lowering may fail, but not by a panic or a fault of the library's.
fn assert_handled(file: &[u8], description: &str) {
    let lower = || -> Result<_> { import::load(None, file)?.lower(&Request::default()) };
    let outcome = std::panic::catch_unwind(lower).unwrap_or_else(|_| panic!("a panic on {description}"));
    assert!(outcome.err().is_none_or(|error| error.code() != Internal), "an internal error on {description}");
}

#[test]
fn altered_bytes_are_handled() {
    let mut rng = Rng::with_seed(0);
    for (model, nodes, _) in cases() {
        for _ in 0..40 {
            let mut file = model.bytes();
            let position = rng.usize(..file.len());
            let byte = rng.u8(..12);
            // Raising the upper bytes of a size gives a valid model that takes gigabytes.
            if (1..0xff).contains(&std::mem::replace(&mut file[position], byte)) {
                assert_handled(&file, &format!("{nodes} with {byte} at {position}"));
            }
        }
    }
}

#[test]
fn extreme_integers_are_handled() {
    for line in include_str!("cases.txt").lines().filter(|line| !line.starts_with('#')) {
        let [opset, nodes, _] = line.split(" | ").collect::<Vec<_>>()[..] else { continue };
        let mut start = 0;
        for piece in nodes.split_inclusive([' ', ',', '=', '[', ']']) {
            let word = nodes[..start + 1].rsplit(' ').next().unwrap_or_default();
            let number = piece.trim_end_matches([' ', ',', ']']);
            if number.parse::<i64>().is_ok() && !word.contains('(') {
                for extreme in [0, -1, 1 << 41, i64::MAX, i64::MIN] {
                    let altered = format!("{}{extreme}{}", &nodes[..start], &nodes[start + number.len()..]);
                    assert_handled(&Onnx::new(opset.parse().unwrap()).graph(&altered).bytes(), &altered);
                }
            }
            start += piece.len();
        }
    }
}

#[test]
#[ignore = "writes the fuzzer's first inputs"]
fn write_the_fuzz_corpus() {
    let folder = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("fuzz/corpus/onnx");
    std::fs::create_dir_all(&folder).unwrap();
    for (index, (model, ..)) in cases().enumerate() {
        std::fs::write(folder.join(format!("case{index}")), model.bytes()).unwrap();
    }
}
