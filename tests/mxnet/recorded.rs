//! Every operator against answers that `tools/mxnet_oracle/operators.py record` took from MXNet 1.9.1.

use std::collections::{BTreeMap, HashSet};

use mxpred::graph::{DType, Tensor};
use mxpred::import::mxnet::families;
use serde::Deserialize;
use serde_json::Value as Json;

use crate::harness::{Subject, assert_within, optimized};
use crate::mutation::{CLASSIC, NUMPY};
use crate::support::{lower, params, run};

/// Whole networks, from `tools/mxnet_oracle/quantized.py record`.
const QUANTIZED: &str = include_str!("recorded/quantized.jsonl");

/// The type, the shape, and the elements as words.
#[derive(Deserialize)]
struct Array(String, Vec<usize>, String);

impl Array {
    fn tensor(&self) -> Tensor {
        let values: Vec<f64> = self.2.split_whitespace().map(|word| word.parse().unwrap()).collect();
        Tensor::from_fn(DType::from_name(&self.0).unwrap(), &self.1, |index| values[index]).unwrap()
    }
}

#[derive(Deserialize)]
pub struct Case {
    seed: String,
    pub symbol: Json,
    inputs: BTreeMap<String, Array>,
    weights: BTreeMap<String, Array>,
    outputs: Vec<Array>,
}

impl Case {
    fn inputs(&self) -> Vec<(&str, Tensor)> {
        named(&self.inputs)
    }

    fn weights(&self) -> Vec<(&str, Tensor)> {
        named(&self.weights)
    }

    fn check(&self, subjects: &[Subject], tolerance: f64) {
        let inputs = self.inputs();
        let seed = &self.seed;
        let graph = lower(&self.symbol, &params(&self.weights()), &inputs);
        let graph = optimized(graph.unwrap_or_else(|error| panic!("{seed}: {error}")));
        // MXNet rounds to float16 at every step, and we only at the end.
        let has_halves = self.inputs.values().chain(&self.outputs).any(|array| array.0 == "float16");
        for subject in subjects {
            let outputs = run(subject, &graph, &inputs).unwrap_or_else(|error| panic!("{seed}: {error}"));
            assert_eq!(outputs.len(), self.outputs.len(), "{seed}");
            for (actual, expected) in outputs.iter().zip(self.outputs.iter().map(Array::tensor)) {
                assert_eq!((actual.dtype(), actual.shape()), (expected.dtype(), expected.shape()), "{seed}");
                let tolerance = if has_halves { 1e-2 } else { tolerance };
                assert_within(if actual.dtype().is_float() { tolerance } else { 0.0 }, actual, &expected, seed);
            }
        }
    }
}

fn named(arrays: &BTreeMap<String, Array>) -> Vec<(&str, Tensor)> {
    arrays.iter().map(|(name, array)| (&**name, array.tensor())).collect()
}

fn parse(lines: &str) -> impl Iterator<Item = Case> {
    lines.lines().map(|line| serde_json::from_str(line).unwrap())
}

pub fn cases() -> impl Iterator<Item = Case> {
    parse(CLASSIC).chain(parse(NUMPY))
}

fn classic_operators(subjects: &[Subject]) {
    for case in parse(CLASSIC) {
        case.check(subjects, 1e-4);
    }
}

fn numpy_operators(subjects: &[Subject]) {
    for case in parse(NUMPY) {
        case.check(subjects, 1e-4);
    }
}

/// A code that is rounded the other way moves every later layer's results by a step or two.
fn quantized_networks(subjects: &[Subject]) {
    for case in parse(QUANTIZED) {
        case.check(subjects, 3e-2);
    }
}

on_every_backend!(quantized_networks, classic_operators, numpy_operators);

#[test]
fn every_operator_has_a_case() {
    let nodes = cases().chain(parse(QUANTIZED)).flat_map(|case| case.symbol["nodes"].as_array().unwrap().clone());
    let recorded: HashSet<String> = nodes.map(|node| node["op"].as_str().unwrap().to_owned()).collect();
    // Subgraphs have tests of their own.
    let operators =
        families().into_iter().filter(|(title, _)| *title != "Control flow").flat_map(|(_, operators)| operators);
    let lacking = operators.filter(|operator| !operator.names().any(|name| recorded.contains(name)));
    assert_eq!(lacking.filter_map(|operator| operator.names().next()).collect::<Vec<_>>(), [""; 0]);
}

#[test]
fn no_name_is_in_the_table_twice() {
    let mut seen = HashSet::new();
    let names = families().into_iter().flat_map(|(_, operators)| operators).flat_map(|operator| operator.names());
    assert_eq!(names.filter(|name| !seen.insert(*name)).collect::<Vec<_>>(), [""; 0]);
}
