//! Files that are cut, altered or not ONNX at all.

use fastrand::Rng;
use mxpred::ErrorCode::{Internal, InvalidModel};
use mxpred::Result;
use mxpred::runtime::{Device, Model, Port, Tensor};

use crate::operators::cases;
use crate::writer::Onnx;
use crate::{agree, assert_fails, run};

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

/// The outputs for patterned inputs, of whatever shapes the file now states.
fn answer(file: &[u8], device: Device) -> Result<Vec<Tensor>> {
    let predictor = Model::from_bytes(None, file)?.predictor().device(device).threads(1).build()?;
    let pattern = |port: &Port| Ok((port.name.clone(), Tensor::from_fn(port.dtype, &port.shape, |at| at as i64 % 2)?));
    run(&predictor, &predictor.inputs().iter().map(pattern).collect::<Result<Vec<_>>>()?)
}

/// A file may be refused, but not for a fault of the library's. One that is taken must run, and the CPU's kernels must
/// give what the reference does. Tells whether it ran.
fn assert_handled(file: &[u8], description: &str) -> bool {
    let [reference, cpu] = [Device::Reference, Device::Cpu].map(|device| {
        let outcome = std::panic::catch_unwind(|| answer(file, device));
        outcome.unwrap_or_else(|_| panic!("a panic on {description}"))
    });
    match (reference, cpu) {
        (Ok(reference), Ok(cpu)) => {
            assert!(agree(&cpu, &reference), "the CPU and the reference differ on {description}");
            true
        }
        (Err(reference), Err(cpu)) if reference.code() == cpu.code() && cpu.code() != Internal => false,
        (reference, cpu) => panic!("{description} gives {reference:?} and, on the CPU, {cpu:?}"),
    }
}

#[test]
fn altered_bytes_are_handled() {
    let mut rng = Rng::with_seed(0);
    let mut ran = Vec::new();
    for (model, nodes, _) in cases() {
        for _ in 0..20 {
            let mut file = model.bytes();
            let position = rng.usize(..file.len());
            let byte = rng.u8(..12);
            // Raising the upper bytes of a size gives a valid model that takes gigabytes.
            if (1..0xff).contains(&std::mem::replace(&mut file[position], byte)) {
                ran.push(assert_handled(&file, &format!("{nodes} with {byte} at {position}")));
            }
        }
    }
    let count = ran.iter().filter(|&&ran| ran).count();
    assert!((ran.len() / 20..ran.len() / 2).contains(&count), "{count} of {} altered files ran", ran.len());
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
