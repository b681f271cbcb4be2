//! The tool as a user runs it, on the digits network.

mod files;
#[cfg(feature = "onnx")]
mod shapes;
#[cfg(feature = "onnx")]
#[allow(dead_code, reason = "the library's tests use the rest")]
#[path = "../../../tests/onnx/writer.rs"]
mod writer;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};

const MODELS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../models/digits");

struct Outcome {
    status: i32,
    stdout: String,
    stderr: String,
}

impl Outcome {
    fn lines(&self) -> Vec<Value> {
        self.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}

/// Runs in a folder; `DIGITS` stands for the symbol and `WEIGHTS` for its weights.
fn mxpred(folder: &Path, arguments: &str) -> Outcome {
    let arguments = arguments.split(' ').map(|word| match word {
        "DIGITS" => format!("{MODELS}/digits-symbol.json"),
        "WEIGHTS" => format!("{MODELS}/digits-0000.params"),
        _ => word.to_owned(),
    });
    let output = Command::new(env!("CARGO_BIN_EXE_mxpred")).current_dir(folder).args(arguments).output().unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    Outcome { status: output.status.code().unwrap(), stdout, stderr }
}

fn scratch(name: &str) -> PathBuf {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    let _ = fs::remove_dir_all(&folder);
    fs::create_dir_all(&folder).unwrap();
    folder
}

/// The first held-out images: each digit and its pixels.
fn digits() -> Vec<(u8, Vec<u8>)> {
    let text = fs::read_to_string(format!("{MODELS}/held-out.txt")).unwrap();
    let numbers = text.lines().take(4).map(|line| line.split(' ').map(|n| n.parse().unwrap()).collect::<Vec<u8>>());
    numbers.map(|numbers| (numbers[0], numbers[1..].to_vec())).collect()
}

#[test]
fn inspect_gives_ports_once_shapes_are_known() {
    let folder = scratch("inspect");
    let bare = &mxpred(&folder, "inspect DIGITS --json").lines()[0];
    assert_eq!((&bare["inputs"][0]["name"], &bare["operators"]["FullyConnected"]), (&json!("data"), &json!(3)));
    assert!(bare["error"].as_str().unwrap().contains("data"));
    let shaped = mxpred(&folder, "inspect DIGITS --shape 2,64");
    assert!(shaped.stdout.contains("probabilities_output: float32 [2, 10]"), "{}", shaped.stdout);
}

#[test]
fn inspect_marks_unsupported_operators_and_defuses_their_names() {
    let folder = scratch("unsupported");
    let symbol = fs::read_to_string(format!("{MODELS}/digits-symbol.json")).unwrap();
    fs::write(folder.join("odd.json"), symbol.replace("\"softmax\"", "\"Odd\\u001b[2J\"")).unwrap();
    let outcome = mxpred(&folder, "inspect odd.json --weights WEIGHTS");
    assert!(outcome.stdout.contains("[2J  UNSUPPORTED") && !outcome.stdout.contains('\x1b'), "{}", outcome.stdout);
}

#[test]
fn inspect_lists_an_unsupported_attribute_value() {
    let folder = scratch("attribute");
    let symbol = fs::read_to_string(format!("{MODELS}/digits-symbol.json")).unwrap();
    fs::write(folder.join("odd.json"), symbol.replace("\"relu\"", "\"wiggle\"")).unwrap();
    let outcome = mxpred(&folder, "inspect odd.json --weights WEIGHTS --shape 1,64 --json");
    assert_ne!(outcome.lines()[0]["unsupported"], json!([]), "{}", outcome.stdout);
}

#[test]
fn run_classifies_a_folder_and_goes_on_past_a_damaged_file() {
    let folder = scratch("folder");
    for (number, (_, pixels)) in digits().into_iter().enumerate() {
        let image = image::GrayImage::from_raw(8, 8, pixels.iter().map(|ink| ink * 15).collect()).unwrap();
        image.save(folder.join(format!("{number}.{}", ["png", "jpg"][number % 2]))).unwrap();
    }
    fs::write(folder.join("1b.png"), "not an image").unwrap();
    fs::write(folder.join("labels.txt"), (0..10).map(|digit| format!("digit {digit}\r\n")).collect::<String>())
        .unwrap();
    let outcome = mxpred(&folder, "run DIGITS . --shape 1,1,8,8 --std 15 --labels labels.txt --json");
    let answers: Vec<Value> = outcome.lines().iter().map(|line| line["top"][0][0]["label"].clone()).collect();
    assert_eq!(answers, digits().iter().map(|(digit, _)| json!(format!("digit {digit}"))).collect::<Vec<_>>());
    assert!(outcome.status == 1 && outcome.stderr.contains("1b.png"), "{}", outcome.stderr);
}

fn npy(descr: &str, shape: &str, values: &[u8]) -> Vec<u8> {
    let header = format!("{{'descr': '{descr}', 'fortran_order': False, 'shape': {shape}, }}\n");
    [b"\x93NUMPY\x01\x00", &[header.len() as u8, 0][..], header.as_bytes(), values].concat()
}

fn write_npy(path: &Path, descr: &str, shape: &str, values: &[u8]) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, npy(descr, shape, values)).unwrap();
}

/// Writes `NAME.json`, a symbol of one operator on these inputs, with its empty weights.
fn write_model(folder: &Path, name: &str, operator: &str, inputs: &[&str]) {
    let mut nodes: Vec<Value> = inputs.iter().map(|name| json!({"op": "null", "name": name})).collect();
    let operands: Vec<_> = (0..inputs.len()).map(|node| [node, 0]).collect();
    nodes.push(json!({"op": operator, "name": name, "inputs": operands}));
    let symbol = json!({"nodes": nodes, "heads": [[inputs.len(), 0]]});
    fs::write(folder.join(format!("{name}.json")), symbol.to_string()).unwrap();
    fs::write(folder.join(format!("{name}.params")), "").unwrap();
}

#[test]
fn run_takes_flat_integer_pixels_and_the_last_epoch_of_its_own_model() {
    let folder = scratch("integers");
    let (digit, pixels) = digits().remove(0);
    write_npy(&folder.join("in/x.npy"), "|u1", "(64,)", &pixels);
    fs::copy(format!("{MODELS}/digits-symbol.json"), folder.join("net1-symbol.json")).unwrap();
    fs::copy(format!("{MODELS}/digits-0000.params"), folder.join("net1-10000.params")).unwrap();
    for decoy in ["in/._x.npy", "net10.params", "net1-9999.params"] {
        fs::write(folder.join(decoy), "decoy").unwrap();
    }
    let outcome = mxpred(&folder, "run net1-symbol.json in --shape 1,64 --json");
    assert_eq!(outcome.status, 0, "{}", outcome.stderr);
    let best = &outcome.lines()[0]["top"][0][0];
    assert!(best["class"] == digit && best["score"].as_f64() > Some(0.5), "{best}");
}

#[test]
fn run_neither_invents_nor_drops_data() {
    let folder = scratch("sum");
    write_model(&folder, "sum", "elemwise_add", &["a", "b"]);
    for path in ["p/x.npy", "q/x.npy"].iter() {
        write_npy(&folder.join(path), "|u1", "(2,)", &[1, 2]);
    }
    let refusals = [
        ("p", "no file is given for b"),
        ("a=p b=q", "only one input"),
        ("p a=q/x.npy", "twice"),
        ("p q --zeros -o o", "overwrite"),
    ];
    for (arguments, words) in refusals {
        let outcome = mxpred(&folder, &format!("run sum.json {arguments}"));
        assert!(outcome.status == 1 && outcome.stderr.contains(words), "{arguments}: {}", outcome.stderr);
    }
    for (arguments, best) in [("p b=q/x.npy", 4.0), ("p --zeros", 2.0)] {
        assert_eq!(mxpred(&folder, &format!("run sum.json {arguments} --json")).lines()[0]["top"][0][0]["score"], best);
    }
}

#[test]
fn run_reads_and_writes_npy() {
    let folder = scratch("npy");
    let pixels = digits().into_iter().flat_map(|(_, pixels)| pixels).flat_map(|ink| f64::from(ink).to_le_bytes());
    write_npy(&folder.join("in.npy"), "<f8", "(4, 64)", &pixels.collect::<Vec<_>>());
    assert_eq!(mxpred(&folder, "run DIGITS data=in.npy --out results").status, 0);
    let written = fs::read(folder.join("results/in.npy.0.npy")).unwrap();
    for (row, (digit, _)) in written[written.len() - 160..].chunks(40).zip(digits()) {
        assert!(f32::from_le_bytes(row.as_chunks().0[digit as usize]) > 0.5);
    }
}

#[test]
fn bench_and_profile_report_every_part() {
    let folder = scratch("timing");
    let bench = &mxpred(&folder, "bench DIGITS --shape 8,64 --seconds 0.05 --in-flight 3 --json").lines()[0];
    assert!(
        bench["runs"].as_u64() >= Some(3) && bench["submit_ms"]["p99"].is_f64() && bench["compute_ms"]["p50"].is_f64()
    );
    assert!(mxpred(&folder, "profile DIGITS --shape 8,64 --trace trace.json").stdout.contains("fc2"));
    let trace: Value = serde_json::from_slice(&fs::read(folder.join("trace.json")).unwrap()).unwrap();
    assert!(trace["traceEvents"].to_string().contains("fc2"));
}

#[test]
fn bench_serves_clients_and_an_arrival_rate() {
    let folder = scratch("clients");
    let bench = |arguments: &str| mxpred(&folder, &format!("bench DIGITS --shape 1,64 --json {arguments}")).lines();
    assert_eq!(bench("--seconds 0.05 --clients 4")[0]["runs_per_batch"], 1.0);
    let merged = &bench("--seconds 0.3 --clients 4 --max-batch 4 --max-delay-us 100000")[0];
    assert!(merged["runs_per_batch"].as_f64() > Some(1.0) && merged["latency_ms"]["p99"].is_f64(), "{merged}");
    let paced = &bench("--seconds 0.2 --rate 100 --parallel-runs 2")[0];
    assert!((1..40).contains(&paced["runs"].as_u64().unwrap()) && paced["clients"] == 64, "{paced}");
}

#[test]
fn exit_codes_tell_mistakes_from_failures() {
    let folder = scratch("exit");
    assert_eq!(mxpred(&folder, "devices --json").lines()[0]["devices"][0]["device"], "cpu");
    let cases = [
        ("--help", 0),
        ("bench", 2),
        ("bench DIGITS --shape 1,x,y", 2),
        ("bench DIGITS --shape 1,64 --rate 0", 2),
        ("bench DIGITS --shape 1,64 --in-flight 2 --clients 2", 2),
        ("bench DIGITS --shape 1,65", 1),
        ("inspect absent.onnx", 1),
    ];
    for (arguments, status) in cases {
        assert_eq!(mxpred(&folder, arguments).status, status, "{arguments}");
    }
}
