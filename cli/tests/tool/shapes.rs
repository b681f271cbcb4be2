//! ONNX models with open axes, with shapes that follow from the data, and with loops.

use std::fs;
use std::path::PathBuf;

use mxpred::DType::{F32, I64};
use serde_json::{Value, json};

use super::files::{assert_refused, write_npz};
use super::writer::Onnx;
use super::{mxpred, npy, scratch};

/// A folder with the model as `m.onnx`.
fn with_model(name: &str, model: Onnx) -> PathBuf {
    let folder = scratch(name);
    fs::write(folder.join("m.onnx"), model.bytes()).unwrap();
    folder
}

/// The positions of the elements that differ between two inputs.
fn differences() -> Onnx {
    Onnx::new(17).input("a", F32, "batch,length").input("b", F32, "batch,length").graph("d=Sub a b; y=NonZero d")
}

#[test]
fn open_axes_are_shown_and_set_by_name() {
    let folder = with_model("axes", differences());
    let open = mxpred(&folder, "inspect m.onnx");
    assert!(open.stdout.contains("a: float32 [batch, length]"), "{}{}", open.stdout, open.stderr);
    let input = &mxpred(&folder, "inspect m.onnx --size batch=4 --json").lines()[0]["inputs"][1];
    assert_eq!((&input["shape"], &input["axes"]), (&json!([4, null]), &json!(["batch", "length"])));
    let sized = &mxpred(&folder, "inspect m.onnx --size length=7 --json").lines()[0];
    assert_eq!((&sized["inputs"][1]["shape"], &sized["unsupported"]), (&json!([1, 7]), &json!([])));

    assert_refused(&folder, "bench m.onnx", "'a' has shape [batch, length]: give --size");
    assert_refused(&folder, "bench m.onnx --size width=3", "no axis 'width'; it has: batch, length");
    assert_eq!(mxpred(&folder, "bench m.onnx --size batch=2 --size length=3 --seconds 0.01").status, 0);
}

#[test]
fn each_file_brings_its_own_shapes() {
    let folder = with_model("differing", differences());
    let row = |values: &[u8]| npy("|u1", &format!("({},)", values.len()), values);
    write_npz(&folder.join("1.npz"), &[("a", row(&[1, 2, 3])), ("b", row(&[1, 0, 0]))]);
    write_npz(&folder.join("2.npz"), &[("a", row(&[5])), ("b", row(&[5]))]);
    write_npz(&folder.join("3.npz"), &[("a", row(&[7; 4])), ("b", row(&[0; 4]))]);
    write_npz(&folder.join("4.npz"), &[("a", row(&[0, 1, 1, 1, 1, 1]))]);
    write_npz(&folder.join("5.npz"), &[("a", row(&[0, 1]))]);
    let shapes = |arguments: &str| {
        let outcome = mxpred(&folder, &format!("run m.onnx {arguments} --out out --json"));
        Value::from_iter(outcome.lines().iter().map(|line| line["outputs"][0]["shape"].clone()))
    };
    // A file that lacks an input must not borrow the one of the file before.
    assert_eq!(shapes("1.npz 2.npz 3.npz 4.npz"), json!([[2, 2], [2, 0], [2, 4]]));
    assert_eq!(shapes("4.npz 5.npz --zeros"), json!([[2, 5], [2, 1]]));
    assert_refused(&folder, "run m.onnx 1.npz --size length=4", "with --size the input is [batch, 4]");
}

#[test]
fn a_profile_has_one_row_for_all_trips_of_a_loop() {
    let model = Onnx::new(17).body("body", "i,on,sum", "next=Tanh sum", "on,next");
    let model = model.input("trips", I64, "1").input("x", F32, "8").graph("y=Loop trips _ x body=$body");
    let folder = with_model("loop", model);
    let rows = |trips: u8| {
        fs::write(folder.join("trips.npy"), npy("|u1", "(1,)", &[trips])).unwrap();
        let outcome = mxpred(&folder, "profile m.onnx trips=trips.npy --runs 2 --json");
        outcome.lines()[0]["steps"].as_array().unwrap().len()
    };
    assert_eq!(rows(200), rows(3));
    assert!(rows(3) > rows(0));
}

#[test]
fn inspect_lists_a_known_operator_that_creation_refuses() {
    let model = Onnx::new(17).input("x", F32, "1,1,2,n").graph("y=DepthToSpace x blocksize=1 mode='XYZ'");
    let folder = with_model("refused", model);
    let report = &mxpred(&folder, "inspect m.onnx --json").lines()[0];
    assert!(report["error"].is_string() && report["unsupported"] != json!([]), "{report}");
}
