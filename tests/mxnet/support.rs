//! Writes symbols and weights, and lowers them.

use mxpred::graph::{DType, Graph, Output, Port, Tensor};
use mxpred::import::{self, Request};
use mxpred::{Error, ErrorCode, Result};
use serde_json::{Map, Value as Json, json};

use crate::harness::Subject;

/// A symbol from lines such as `fc = FullyConnected(data, fc_weight) num_hidden=3 no_bias=True`. An input is `name`
/// or `name:output`, and a new name becomes a variable. `name = null() key=value` declares one with attributes.
pub fn symbol(lines: &str, heads: &[&str]) -> Json {
    let mut nodes: Vec<Json> = Vec::new();
    let entry = |nodes: &mut Vec<Json>, reference: &str| {
        let (name, output) = reference.split_once(':').unwrap_or((reference, "0"));
        let position = nodes.iter().rposition(|node| node["name"] == name).unwrap_or_else(|| {
            nodes.push(json!({"op": "null", "name": name, "inputs": []}));
            nodes.len() - 1
        });
        json!([position, output.parse::<usize>().unwrap(), 0])
    };
    for line in lines.lines().map(str::trim).filter(|line| !line.is_empty()) {
        let (name, rest) = line.split_once(" = ").unwrap();
        let (operator, rest) = rest.split_once('(').unwrap();
        let (inputs, rest) = rest.split_once(')').unwrap();
        let inputs: Vec<Json> = inputs.split_terminator(", ").map(|input| entry(&mut nodes, input)).collect();
        let pairs = rest.split_whitespace().map(|pair| pair.split_once('=').unwrap());
        let attributes: Map<_, _> = pairs.map(|(key, value)| (key.into(), value.into())).collect();
        nodes.push(json!({"op": operator, "name": name, "attrs": attributes, "inputs": inputs}));
    }
    let mut heads: Vec<Json> = heads.iter().map(|head| entry(&mut nodes, head)).collect();
    if heads.is_empty() {
        heads.push(json!([nodes.len() - 1, 0, 0]));
    }
    let variables: Vec<usize> = (0..nodes.len()).filter(|&position| nodes[position]["op"] == "null").collect();
    json!({"nodes": nodes, "arg_nodes": variables, "heads": heads, "attrs": {"mxnet_version": ["int", 10901]}})
}

pub fn floats(shape: &[usize], values: &[f32]) -> Tensor {
    Tensor::from_slice(shape, values).unwrap()
}

/// `1, 2, 3, ..`
pub fn counting(dtype: DType, shape: &[usize]) -> Tensor {
    Tensor::from_fn(dtype, shape, |index| index as i64 + 1).unwrap()
}

/// The rank and the 64-bit sizes.
pub fn shape_bytes(shape: &[usize]) -> Vec<u8> {
    (shape.len() as u32)
        .to_le_bytes()
        .into_iter()
        .chain(shape.iter().flat_map(|&size| (size as u64).to_le_bytes()))
        .collect()
}

pub fn words(words: &[u32]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

/// One dense array of a `.params` file; version 0 is the layout before V1.
pub fn array_bytes(tensor: &Tensor, version: u32) -> Vec<u8> {
    let shape = tensor.shape();
    let header = match version {
        0 => words(&[shape.len()].iter().chain(shape).map(|&size| size as u32).collect::<Vec<_>>()),
        1 => [words(&[0xF993_FAC8]), shape_bytes(shape)].concat(),
        _ => [words(&[0xF993_FAC7 + version, 0]), shape_bytes(shape)].concat(),
    };
    [&header, &words(&[1, 0, tensor.dtype().flag() as u32]), tensor.bytes()].concat()
}

pub fn list_bytes(arrays: &[Vec<u8>], keys: &[&str]) -> Vec<u8> {
    let count = |count: usize| (count as u64).to_le_bytes().to_vec();
    let names = keys.iter().flat_map(|key| [count(key.len()), key.as_bytes().to_vec()]).flatten().collect();
    [count(0x112), count(0), count(arrays.len()), arrays.concat(), count(keys.len()), names].concat()
}

pub fn params<K: AsRef<str>>(tensors: &[(K, Tensor)]) -> Vec<u8> {
    let version = |tensor: &Tensor| if tensor.shape().is_empty() { 3 } else { 2 };
    let arrays: Vec<_> = tensors.iter().map(|(_, tensor)| array_bytes(tensor, version(tensor))).collect();
    list_bytes(&arrays, &tensors.iter().map(|(key, _)| key.as_ref()).collect::<Vec<_>>())
}

pub fn request<K: AsRef<str>>(inputs: &[(K, Tensor)]) -> Request {
    let each = || inputs.iter().map(|(name, tensor)| (name.as_ref().to_owned(), tensor));
    let shapes = each().map(|(name, tensor)| (name, tensor.shape().to_vec())).collect();
    Request { shapes, dtypes: each().map(|(name, tensor)| (name, tensor.dtype())).collect(), ..Request::default() }
}

pub fn lower<K: AsRef<str>>(symbol: &impl ToString, weights: &[u8], inputs: &[(K, Tensor)]) -> Result<Graph> {
    import::load(Some(symbol.to_string().as_bytes()), weights)?.lower(&request(inputs))
}

/// The outputs of a graph on the subject. Inputs that are not given are zeros.
pub fn run<K>(subject: &Subject, graph: &Graph, inputs: &[(K, Tensor)]) -> Result<Vec<Tensor>> {
    let zeros =
        graph.inputs[inputs.len()..].iter().map(|input| Tensor::from_fn(input.port.dtype, &input.port.shape, |_| 0));
    let inputs = inputs.iter().map(|(_, tensor)| Ok(tensor.clone())).chain(zeros).collect::<Result<Vec<_>>>()?;
    // The harness reads outputs alone, so checks become outputs that are then dropped.
    let count = graph.outputs.len();
    let mut graph = graph.clone();
    for check in std::mem::take(&mut graph.checks) {
        let port = Port { name: check.message, dtype: DType::Bool, shape: Vec::new() };
        graph.outputs.push(Output { port, node: check.node, is_carried: false });
    }
    let mut outputs = subject.run(&graph, &inputs)?;
    match (count..outputs.len()).find(|&index| outputs[index].get(0).is_true()) {
        Some(index) => Err(Error::new(ErrorCode::RunFailed, &*graph.outputs[index].port.name)),
        None => Ok(outputs.drain(..count).collect()),
    }
}

/// The first output, as the reference computes it.
pub fn predict(symbol: &impl ToString, weights: &[u8], inputs: &[(&str, Tensor)]) -> Result<Vec<f32>> {
    let outputs = run(&Subject::reference(), &lower(symbol, weights, inputs)?, inputs)?;
    Ok(outputs[0].cast(DType::F32)?.elements().to_vec())
}

#[track_caller]
pub fn assert_refused<T>(result: Result<T>, code: ErrorCode, words: &[&str]) {
    let Err(error) = result else { panic!("succeeded, expected an error with {words:?}") };
    assert_eq!(error.code(), code, "{error}");
    for word in words {
        assert!(error.message().contains(word), "{word:?} is not in: {error}");
    }
}
