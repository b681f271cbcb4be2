//! Turns any bytes into a damaged copy of a recorded case. The fuzzer of graph building uses this file too.

use std::fmt;
use std::sync::LazyLock;

use mxpred::runtime::Model;
use mxpred::{DType, Result};
use serde_json::{Value as Json, json};

pub const CLASSIC: &str = include_str!("recorded/classic.jsonl");
pub const NUMPY: &str = include_str!("recorded/numpy.jsonl");

#[rustfmt::skip]
const WORDS: [&str; 24] = [
    "0", "1", "2", "3", "-1", "-2", "-4", "5", "64", "None", "True", "False", "0.5", "nan", "inf", "-1e30", "int8", "bool",
    "float64", "65536", "2147483647", "-2147483648", "4294967296", "9223372036854775807",
];
/// How many of the words are small enough for no model to ask for much memory.
pub const SMALL_WORDS: usize = 19;

/// Choices that are all zeros once the bytes run out.
struct Choices<'a> {
    bytes: std::slice::Iter<'a, u8>,
    /// How many of the words to use.
    words: usize,
}

impl Choices<'_> {
    fn below(&mut self, count: usize) -> usize {
        let mut byte = || usize::from(self.bytes.next().copied().unwrap_or(0));
        (if count > 256 { byte() * 256 + byte() } else { byte() }) % count.max(1)
    }

    fn word(&mut self) -> &'static str {
        WORDS[self.below(self.words.min(WORDS.len()))]
    }

    fn attribute(&mut self) -> String {
        match self.below(8) {
            0..3 => self.word().into(),
            3 | 4 => format!("({0},{0})", self.word()),
            _ => format!("({})", (0..self.below(5)).map(|_| self.word()).collect::<Vec<_>>().join(",")),
        }
    }
}

/// A symbol, with the type and shape of each of its variables.
#[derive(Clone)]
pub struct Mutant {
    symbol: Json,
    inputs: Vec<(String, DType, Vec<usize>)>,
}

impl fmt::Display for Mutant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} on {:?}", self.symbol["nodes"], self.inputs)
    }
}

impl Mutant {
    /// The first two bytes pick a case, and the others change it, with attributes made of this many of the words.
    pub fn chosen_by(bytes: &[u8], words: usize) -> Self {
        static CASES: LazyLock<Vec<Mutant>> =
            LazyLock::new(|| CLASSIC.lines().chain(NUMPY.lines()).map(Mutant::of).collect());
        let mut choices = Choices { bytes: bytes.iter(), words };
        let mut mutant = CASES[choices.below(CASES.len())].clone();
        while choices.bytes.len() > 0 {
            mutant.mutate(&mut choices);
        }
        mutant
    }

    /// A line of the recordings, with its weights as further inputs.
    fn of(line: &str) -> Self {
        let case: Json = serde_json::from_str(line).unwrap();
        let variables = ["inputs", "weights"].into_iter().flat_map(|group| case[group].as_object().unwrap());
        let input = |(name, array): (&String, &Json)| {
            let dtype = DType::from_name(array[0].as_str().unwrap()).unwrap();
            (name.clone(), dtype, serde_json::from_value(array[1].clone()).unwrap())
        };
        Self { symbol: case["symbol"].clone(), inputs: variables.map(input).collect() }
    }

    fn mutate(&mut self, choices: &mut Choices) {
        let nodes = self.symbol["nodes"].as_array_mut().unwrap();
        let position = nodes.len() - 1 - choices.below(2) * choices.below(nodes.len());
        let node = &mut nodes[position];
        let input = choices.below(self.inputs.len());
        match (choices.below(12), self.inputs.get_mut(input)) {
            (0, Some((_, dtype, _))) => *dtype = DType::ALL[choices.below(DType::ALL.len())],
            (1, Some((_, _, shape))) => *shape = (0..choices.below(6)).map(|_| choices.below(5)).collect(),
            (2 | 3, Some((_, _, shape))) if !shape.is_empty() => {
                let axis = choices.below(shape.len());
                shape[axis] = choices.below(4);
            }
            (4, Some(_)) => drop(self.inputs.remove(input)),
            (5, _) => node["inputs"] = (0..choices.below(5)).map(|_| json!([choices.below(position), 0])).collect(),
            _ => {
                let operators = mxpred::import::mxnet::families().into_iter().flat_map(|(_, operators)| operators);
                let mut matching = operators.filter(|operator| operator.names().any(|name| node["op"] == name));
                let keys: Vec<&str> =
                    matching.next().map_or(vec!["__shape__"], |operator| operator.attributes().collect());
                if let Some(key) = keys.get(choices.below(keys.len())) {
                    node["attrs"][key] = choices.attribute().into();
                }
            }
        }
    }

    /// Lowers, optimises, compiles for the CPU, and runs on zeros.
    pub fn create_and_run(&self) -> Result<()> {
        let mut builder = Model::from_bytes(Some(self.symbol.to_string().as_bytes()), &[])?.predictor().threads(1);
        for (name, dtype, shape) in &self.inputs {
            builder = builder.input(name, shape).input_type(name, *dtype);
        }
        builder.build()?.forward()?.wait()
    }
}
