//! The ways in which a file can hold its weights.

use std::fs;
use std::path::{Path, PathBuf};

use mxpred::ErrorCode::{InvalidArgument, InvalidModel, Io};
use mxpred::Result;
use mxpred::runtime::{Model, Tensor};

use crate::writer::{Message, Onnx, message, tensor, tensor_header, tensor_message};
use crate::{agree, assert_fails, assert_outputs, outputs, run};

fn showing(tag: u64, weight: Message) -> Onnx {
    Onnx::new(13).field(tag, weight).graph("y=Identity w")
}

#[test]
fn typed_lists_are_read() {
    let varints = |numbers: &[i64]| numbers.iter().fold(message(), |list, &number| list.varint(number as u64)).0;
    for (type_number, tag, content, expected) in [
        (1, 4, tensor("[1.5,-2.0]", 0).bytes().to_vec(), "[1.5,-2.0]"),
        (11, 10, tensor("f64(2)[1.5,-2]", 0).bytes().to_vec(), "f64(2)[1.5,-2]"),
        (7, 7, varints(&[-1, 1 << 40]), "[-1,1099511627776]"),
        (6, 5, varints(&[-7, 300]), "i32(2)[-7,300]"),
        (3, 5, varints(&[-128, 5]), "i8(2)[-128,5]"),
        (9, 5, varints(&[1, 0]), "bool(2)[1,0]"),
        (10, 5, varints(&[0x3c00, 0xc000]), "f16(2)[1,-2]"),
    ] {
        assert_outputs(outputs(&showing(5, tensor_header("w", type_number, &[2]).bytes(tag, &content))), expected);
        let too_few = showing(5, tensor_header("w", type_number, &[3]).bytes(tag, &content));
        assert_fails(outputs(&too_few), InvalidModel, &["tensor 'w'", "[3]"]);
    }
}

#[test]
fn a_list_may_be_unpacked_or_in_several_runs() {
    let header = |type_number| tensor_header("w", type_number, &[3]);
    let float = |x: f32| x.to_le_bytes();
    let double = |weight: Message, x: f64| weight.varint(10 << 3 | 1).then(x.to_le_bytes());
    for (weight, expected) in [
        (header(1).float(4, 1.5).float(4, -2.0).float(4, 3.0), "[1.5,-2.0,3.0]"),
        (header(1).bytes(4, float(1.5)).bytes(4, [float(-2.0), float(3.0)].concat()), "[1.5,-2.0,3.0]"),
        (header(1).float(4, 1.5).bytes(4, float(-2.0)).bytes(4, []).float(4, 3.0), "[1.5,-2.0,3.0]"),
        (double(double(header(11).bytes(10, 1.5_f64.to_le_bytes()), -2.0), 3.0), "f64(3)[1.5,-2,3]"),
        (header(7).int(7, -1).bytes(7, [5]).int(7, 1 << 40), "[-1,5,1099511627776]"),
        (header(6).bytes(5, [5]).bytes(5, [6]).int(5, -300), "i32(3)[5,6,-300]"),
    ] {
        assert_outputs(outputs(&showing(5, weight)), expected);
    }
    assert_fails(outputs(&showing(5, header(1).int(4, 1))), InvalidModel, &["wire type"]);
}

#[test]
fn names_that_are_not_utf8_stay_apart() {
    let weight = |name: &[u8], x: f32| message().int(2, 1).bytes(8, name).float(4, x);
    let node = message().each(1, [b"\xb5", b"\xb6"]).bytes(2, "d").bytes(3, b"\xff").bytes(4, "Sub");
    let model = Onnx::new(13).field(5, weight(b"\xb5", 5.0)).field(5, weight(b"\xb6", 2.0)).field(1, node);
    assert_outputs(outputs(&model.graph("y=Identity d")), "3.0");
}

#[test]
fn the_highest_of_two_default_opsets_binds() {
    for (first, second) in [(11, 13), (13, 11)] {
        let file = Onnx::new(first).graph("y=Softmax !f32(1,2,1)[0,0] axis=0").bytes();
        let file = Message(file).bytes(8, message().bytes(1, "ai.onnx").int(2, second));
        let predictor = Model::from_bytes(None, &file.0).unwrap().predictor().build().unwrap();
        assert_outputs(run(&predictor, &[]), "f32(1,2,1)[1,1]");
    }
}

#[test]
fn sparse_weights_are_made_dense() {
    let sparse = |indices| {
        let values = message().bytes(1, tensor_message("w", &tensor("[5.0,7.0]", 0)));
        showing(15, values.bytes(2, tensor_message("", &tensor(indices, 0))).int(3, 2).int(3, 2))
    };
    assert_outputs(outputs(&sparse("[1,2]")), "f32(2,2)[0,5,7,0]");
    assert_outputs(outputs(&sparse("i64(2,2)[0,1,1,0]")), "f32(2,2)[0,5,7,0]");
    assert_fails(outputs(&sparse("[1,4]")), InvalidModel, &["index 4"]);
}

/// A folder `model` with `weights/all.bin`, and beside that folder `outside.bin`.
struct Folders(PathBuf);

impl Folders {
    fn new(name: &str) -> Self {
        let root = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("onnx-{name}-{}", std::process::id()));
        fs::create_dir_all(root.join("model/weights")).unwrap();
        let numbers = tensor("[1.0,2.0,3.0]", 0);
        fs::write(root.join("model/weights/all.bin"), [numbers.bytes(), &[0], numbers.bytes()].concat()).unwrap();
        fs::write(root.join("outside.bin"), numbers.bytes()).unwrap();
        Self(root)
    }

    fn outputs(&self, model: &Onnx) -> Result<Vec<Tensor>> {
        let path = self.0.join("model/model.onnx");
        fs::write(&path, model.bytes()).unwrap();
        run(&Model::from_files(None, &path)?.predictor().build()?, &model.fed)
    }
}

impl Drop for Folders {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}

fn external(location: &str, more: &[(&str, &str)]) -> Onnx {
    let entries = [&[("location", location)], more].concat();
    let entries = entries.iter().map(|(key, value)| message().bytes(1, key).bytes(2, value));
    showing(5, tensor_header("w", 1, &[2]).each(13, entries).int(14, 1))
}

#[test]
fn a_model_is_read_from_its_path_with_its_external_data() {
    let folders = Folders::new("read");
    assert_outputs(folders.outputs(&Onnx::new(13).weight("w", "[2.0,3.0]").graph("y=Mul w f32(1)[2]")), "[4.0,6.0]");
    assert_outputs(folders.outputs(&external("weights/all.bin", &[])), "[1.0,2.0]");
    assert_outputs(folders.outputs(&external("weights/all.bin", &[("length", "0")])), "[1.0,2.0]");
    assert_outputs(folders.outputs(&external("./weights/all.bin", &[("offset", "17"), ("length", "8")])), "[2.0,3.0]");
}

#[test]
fn large_weights_are_read_at_any_alignment() {
    let folders = Folders::new("alignment");
    // One product packs floats and one their halves, and a gather reads them as they are.
    let nodes = "a=MatMul f32(2,300) exact; b=MatMul f32(2,300) wide; c=Gather wide i64(2)[299,7]; y=Sum a b c";
    let wide = Tensor::from_fn(mxpred::DType::F32, &[300, 256], |index| (index as f64).sin()).unwrap();
    for shift in 0..4 {
        let model = Onnx::new(13).weight(&"_".repeat(1 + shift), "0.0").weight("exact", "f32(300,256)");
        let model = model.field(5, tensor_message("wide", &wide)).graph(nodes);
        assert!(agree(&folders.outputs(&model).unwrap(), &outputs(&model).unwrap()), "moved by {shift}");
    }
}

#[test]
fn faults_in_external_data_are_explained() {
    let folders = Folders::new("faults");
    let file = "weights/all.bin";
    assert_fails(outputs(&external(file, &[])), InvalidArgument, &[file, "from its path"]);
    assert_fails(folders.outputs(&external("missing.bin", &[])), Io, &["tensor 'w'", "missing.bin"]);
    assert_fails(folders.outputs(&external("weights", &[])), InvalidModel, &["not a regular file"]);
    assert_fails(folders.outputs(&external(file, &[("offset", "20")])), InvalidModel, &["needs 8 bytes"]);
    assert_fails(folders.outputs(&external(file, &[("offset", "-4")])), InvalidModel, &["'-4'"]);
    assert_fails(folders.outputs(&external(file, &[("length", "12")])), InvalidModel, &["not 12"]);
}

#[test]
fn external_data_must_lie_within_the_folder() {
    let folders = Folders::new("confined");
    let outside = folders.0.join("outside.bin");
    let mut locations =
        vec!["../outside.bin", "weights/../../outside.bin", "../missing.bin", outside.to_str().unwrap()];
    #[cfg(unix)]
    {
        use std::os::unix::fs::symlink;
        symlink(&outside, folders.0.join("model/file")).unwrap();
        symlink("..", folders.0.join("model/folder")).unwrap();
        symlink("weights/all.bin", folders.0.join("model/inner")).unwrap();
        assert_outputs(folders.outputs(&external("inner", &[])), "[1.0,2.0]");
        locations.extend(["file", "folder/outside.bin"]);
    }
    for location in locations {
        assert_fails(
            folders.outputs(&external(location, &[])),
            InvalidModel,
            &[location, "outside the model's folder"],
        );
    }
}

#[test]
#[cfg(unix)]
fn a_linked_model_may_link_to_data_beside_its_target() {
    use std::os::unix::fs::symlink;
    let folders = Folders::new("linked");
    fs::create_dir(folders.0.join("blobs")).unwrap();
    fs::copy(folders.0.join("outside.bin"), folders.0.join("blobs/data")).unwrap();
    for (target, link) in [("../blobs/model", "model.onnx"), ("../blobs/data", "beside"), ("../outside.bin", "apart")] {
        symlink(target, folders.0.join("model").join(link)).unwrap();
    }
    assert_outputs(folders.outputs(&external("beside", &[])), "[1.0,2.0]");
    assert_fails(folders.outputs(&external("apart", &[])), InvalidModel, &["outside the model's folder"]);
}
