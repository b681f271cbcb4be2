//! Writes ONNX files from a short notation, with a protobuf encoder of its own.
//!
//! Nodes are separated by `;`. Each is `outputs=Operator` and then inputs and `attribute=value`s, between spaces:
//!
//! | Word | Meaning |
//! | --- | --- |
//! | `name`, `_` | a value, or an absent input |
//! | `3`, `0.5`, `[1,2]`, `[0.5,1.0]` | an int64 or float32 constant |
//! | `f32(2,3)[..]` | an input of the graph with these elements; without them, with a fixed pattern |
//! | `!f32(2,3)[..]` | the same as a constant |
//! | `!i4(4)[..]`, `!u4(4)[..]` | a constant of 4-bit integers |
//! | `key='text'`, `key=@outer`, `key=$graph` | a string, a function's attribute, or a [`Onnx::subgraph`] |

use std::collections::HashMap;

use mxpred::DType;
use mxpred::runtime::Tensor;

/// A protobuf message.
#[derive(Clone, Default)]
pub struct Message(pub Vec<u8>);

impl Message {
    pub fn varint(mut self, mut number: u64) -> Self {
        while number >= 0x80 {
            self.0.push(number as u8 | 0x80);
            number >>= 7;
        }
        self.0.push(number as u8);
        self
    }

    pub fn int(self, tag: u64, number: i64) -> Self {
        self.varint(tag << 3).varint(number as u64)
    }

    pub fn float(self, tag: u64, number: f32) -> Self {
        self.varint(tag << 3 | 5).then(number.to_le_bytes())
    }

    pub fn bytes(self, tag: u64, bytes: impl AsRef<[u8]>) -> Self {
        self.varint(tag << 3 | 2).varint(bytes.as_ref().len() as u64).then(bytes)
    }

    pub fn each(self, tag: u64, items: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Self {
        items.into_iter().fold(self, |message, item| message.bytes(tag, item))
    }

    pub fn then(mut self, fields: impl AsRef<[u8]>) -> Self {
        self.0.extend(fields.as_ref());
        self
    }
}

impl AsRef<[u8]> for Message {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

pub fn message() -> Message {
    Message::default()
}

const TYPES: [(&str, DType, i64); 8] = [
    ("f32", DType::F32, 1),
    ("u8", DType::U8, 2),
    ("i8", DType::I8, 3),
    ("i32", DType::I32, 6),
    ("i64", DType::I64, 7),
    ("bool", DType::Bool, 9),
    ("f16", DType::F16, 10),
    ("f64", DType::F64, 11),
];

fn type_number(dtype: DType) -> i64 {
    TYPES.iter().find(|entry| entry.1 == dtype).unwrap().2
}

fn list(text: &str) -> impl Iterator<Item = &str> {
    text.trim_matches(['[', ']']).split(',').filter(|item| !item.is_empty())
}

/// The tensor that a word stands for; `seed` shifts the pattern.
pub fn tensor(word: &str, seed: usize) -> Tensor {
    let Some((name, rest)) = word.trim_start_matches('!').split_once('(') else {
        let items: Vec<_> = list(word).collect();
        let shape = if word.starts_with('[') { vec![items.len()] } else { Vec::new() };
        return match word.contains('.') {
            true => Tensor::from_fn(DType::F32, &shape, |index| items[index].parse::<f64>().unwrap()).unwrap(),
            false => Tensor::from_fn(DType::I64, &shape, |index| items[index].parse::<i64>().unwrap()).unwrap(),
        };
    };
    let (shape, elements) = rest.split_once(')').unwrap();
    let dtype = TYPES.iter().find(|entry| entry.0 == name).unwrap().1;
    let shape: Vec<usize> = list(shape).map(|size| size.parse().unwrap()).collect();
    let elements: Vec<f64> = list(elements).map(|element| element.parse().unwrap()).collect();
    let pattern =
        |index: usize| (((index + 13 * seed) * 37 % 101) as f64 - 50.0) / if dtype.is_float() { 32.0 } else { 1.0 };
    Tensor::from_fn(dtype, &shape, |index| if elements.is_empty() { pattern(index) } else { elements[index] }).unwrap()
}

/// A tensor's name, shape and type, without its data.
pub fn tensor_header(name: &str, type_number: i64, shape: &[usize]) -> Message {
    shape.iter().fold(message(), |header, &size| header.int(1, size as i64)).int(2, type_number).bytes(8, name)
}

pub fn tensor_message(name: &str, tensor: &Tensor) -> Message {
    tensor_header(name, type_number(tensor.dtype()), tensor.shape()).bytes(9, tensor.bytes())
}

/// The low halves of a tensor's bytes, two to a byte.
fn nibbles_message(type_number: i64, tensor: &Tensor) -> Message {
    let packed = tensor.bytes().chunks(2).map(|pair| pair[0] & 15 | pair.get(1).map_or(0, |second| second << 4));
    tensor_header("", type_number, tensor.shape()).bytes(9, packed.collect::<Vec<_>>())
}

fn node_message(operator: &str, inputs: &[String], outputs: &str) -> Message {
    let (domain, name) = operator.rsplit_once('.').unwrap_or(("", operator));
    let outputs = list(outputs).map(|name| name.trim_matches('_'));
    message().each(1, inputs).each(2, outputs).bytes(4, name).bytes(7, domain)
}

/// A model under construction.
#[derive(Default)]
pub struct Onnx {
    opset: i64,
    graph: Message,
    functions: Vec<Message>,
    subgraphs: HashMap<String, Message>,
    literals: usize,
    /// The inputs that the notation declared, with their values.
    pub fed: Vec<(String, Tensor)>,
}

impl Onnx {
    pub fn new(opset: i64) -> Self {
        Self { opset, ..Self::default() }
    }

    /// Declares an input; a size that is not a number is a symbol.
    pub fn input(self, name: &str, dtype: DType, sizes: &str) -> Self {
        let dim = |size: &str| size.parse().map_or_else(|_| message().bytes(2, size), |size| message().int(1, size));
        let tensor_type = message().int(1, type_number(dtype)).bytes(2, message().each(1, list(sizes).map(dim)));
        self.field(11, message().bytes(1, name).bytes(2, message().bytes(1, tensor_type)))
    }

    pub fn weight(self, name: &str, word: &str) -> Self {
        self.field(5, tensor_message(name, &tensor(word, 0)))
    }

    /// Adds any field to the graph.
    pub fn field(mut self, tag: u64, content: Message) -> Self {
        self.graph = self.graph.bytes(tag, content);
        self
    }

    /// Adds a function of the domain `local`; `defaults` are `key=value` words.
    pub fn function(mut self, name: &str, inputs: &str, defaults: &str, nodes: &str) -> Self {
        let (nodes, outputs) = self.nodes(nodes);
        let defaults = defaults.split_whitespace().map(|word| self.attribute(word));
        let function = message().bytes(1, name).each(4, list(inputs)).each(5, list(&outputs)).each(7, nodes);
        self.functions.push(function.bytes(10, "local").each(11, defaults));
        self
    }

    pub fn subgraph(mut self, name: &str, nodes: &str) -> Self {
        let graph = self.graph_of(nodes);
        self.subgraphs.insert(name.to_owned(), graph);
        self
    }

    /// A subgraph with inputs, and with outputs that need not be its last node's.
    pub fn body(mut self, name: &str, inputs: &str, nodes: &str, outputs: &str) -> Self {
        let named = |names| list(names).map(|name| message().bytes(1, name));
        let graph = message().each(1, self.nodes(nodes).0).each(11, named(inputs)).each(12, named(outputs));
        self.subgraphs.insert(name.to_owned(), graph);
        self
    }

    /// Adds the nodes. The last one's outputs are the graph's.
    pub fn graph(mut self, nodes: &str) -> Self {
        let nodes = self.graph_of(nodes);
        self.graph = self.graph.then(nodes);
        self.fed.clone().iter().fold(self, |model, (name, tensor)| {
            model.input(name, tensor.dtype(), &format!("{:?}", tensor.shape()).replace(' ', ""))
        })
    }

    pub fn bytes(&self) -> Vec<u8> {
        message().int(1, 10).bytes(7, &self.graph).each(25, &self.functions).bytes(8, message().int(2, self.opset)).0
    }

    fn graph_of(&mut self, text: &str) -> Message {
        let (nodes, outputs) = self.nodes(text);
        message()
            .each(1, nodes)
            .each(12, list(&outputs).filter(|&name| name != "_").map(|name| message().bytes(1, name)))
    }

    fn nodes(&mut self, text: &str) -> (Vec<Message>, String) {
        let mut nodes = Vec::new();
        let mut last_outputs = "";
        for statement in text.split(';') {
            let mut words = statement.split_whitespace();
            let (outputs, operator) = words.next().unwrap().split_once('=').unwrap();
            let (attributes, inputs): (Vec<_>, Vec<_>) = words.partition(|word| word.contains('='));
            let inputs: Vec<_> = inputs.into_iter().map(|word| self.operand(word, &mut nodes)).collect();
            nodes.push(
                node_message(operator, &inputs, outputs).each(5, attributes.iter().map(|word| self.attribute(word))),
            );
            last_outputs = outputs;
        }
        (nodes, last_outputs.to_owned())
    }

    fn operand(&mut self, word: &str, nodes: &mut Vec<Message>) -> String {
        let is_word = word.starts_with(|first: char| first.is_alphabetic() || first == '_');
        if is_word && !word.contains('(') {
            return word.trim_matches('_').to_owned();
        }
        let name = format!("#{}", self.literals);
        let literal = tensor(&word.replacen("!i4", "!i8", 1).replacen("!u4", "!u8", 1), self.literals);
        self.literals += 1;
        if is_word {
            self.fed.push((name.clone(), literal));
        } else {
            let stored = match word.get(..3) {
                Some("!u4") => nibbles_message(21, &literal),
                Some("!i4") => nibbles_message(22, &literal),
                _ => tensor_message("", &literal),
            };
            let value = message().bytes(1, "value").int(20, 4).bytes(5, stored);
            nodes.push(node_message("Constant", &[], &name).bytes(5, value));
        }
        name
    }

    fn attribute(&self, word: &str) -> Message {
        let (key, value) = word.split_once('=').unwrap();
        let named = message().bytes(1, key);
        let is_list = value.starts_with('[');
        let kind = |named: Message, single: i64| named.int(20, single + if is_list { 5 } else { 0 });
        let tag = |single: u64| single + if is_list { 5 } else { 0 };
        match value.split_at(1) {
            ("@", outer) => named.bytes(21, outer),
            ("$", name) => named.int(20, 5).bytes(6, &self.subgraphs[name]),
            ("'", _) => named.int(20, 3).bytes(4, value.trim_matches('\'')),
            _ if value.contains('\'') => named.int(20, 8).each(9, list(value).map(|text| text.trim_matches('\''))),
            _ if value.contains('(') => named.int(20, 4).bytes(5, tensor_message("", &tensor(value, 0))),
            _ if value.contains('.') => {
                list(value).fold(kind(named, 1), |all, x| all.float(tag(2), x.parse().unwrap()))
            }
            _ => list(value).fold(kind(named, 2), |all, x| all.int(tag(3), x.parse().unwrap())),
        }
    }
}
