//! The messages of `onnx.proto`, with the fields that inference needs. Other fields are skipped.

use prost::Message;
use prost::bytes::Bytes;

pub use super::tensor_message::{List, Tensor};

/// A string field. Converters write names in whatever encoding their system has, so it may not be UTF-8.
pub type Text = Vec<u8>;

/// Text that is not UTF-8 has its bytes escaped as `\xNN`, which keeps different names apart.
pub fn text(bytes: Text) -> String {
    String::from_utf8(bytes).unwrap_or_else(|error| error.as_bytes().escape_ascii().to_string())
}

pub fn texts(list: Vec<Text>) -> Vec<String> {
    list.into_iter().map(text).collect()
}

#[derive(Message)]
pub struct Model {
    #[prost(message, optional, tag = 7)]
    pub graph: Option<Graph>,
    #[prost(message, repeated, tag = 8)]
    pub opsets: Vec<Opset>,
    #[prost(message, repeated, tag = 25)]
    pub functions: Vec<Function>,
}

#[derive(Message)]
pub struct Opset {
    #[prost(bytes = "vec", tag = 1)]
    pub domain: Text,
    #[prost(int64, tag = 2)]
    pub version: i64,
}

#[derive(Message)]
pub struct Graph {
    #[prost(message, repeated, tag = 1)]
    pub nodes: Vec<Node>,
    #[prost(message, repeated, tag = 5)]
    pub initializers: Vec<Tensor>,
    #[prost(message, repeated, tag = 11)]
    pub inputs: Vec<ValueInfo>,
    #[prost(message, repeated, tag = 12)]
    pub outputs: Vec<ValueInfo>,
    #[prost(message, repeated, tag = 15)]
    pub sparse_initializers: Vec<SparseTensor>,
}

#[derive(Message)]
pub struct Function {
    #[prost(bytes = "vec", tag = 1)]
    pub name: Text,
    #[prost(bytes = "vec", repeated, tag = 4)]
    pub inputs: Vec<Text>,
    #[prost(bytes = "vec", repeated, tag = 5)]
    pub outputs: Vec<Text>,
    #[prost(message, repeated, tag = 7)]
    pub nodes: Vec<Node>,
    #[prost(message, repeated, tag = 9)]
    pub opsets: Vec<Opset>,
    #[prost(bytes = "vec", tag = 10)]
    pub domain: Text,
    #[prost(message, repeated, tag = 11)]
    pub defaults: Vec<Attribute>,
    #[prost(bytes = "vec", tag = 13)]
    pub overload: Text,
}

#[derive(Message)]
pub struct Node {
    #[prost(bytes = "vec", repeated, tag = 1)]
    pub inputs: Vec<Text>,
    #[prost(bytes = "vec", repeated, tag = 2)]
    pub outputs: Vec<Text>,
    #[prost(bytes = "vec", tag = 3)]
    pub name: Text,
    #[prost(bytes = "vec", tag = 4)]
    pub op_type: Text,
    #[prost(message, repeated, tag = 5)]
    pub attributes: Vec<Attribute>,
    #[prost(bytes = "vec", tag = 7)]
    pub domain: Text,
    #[prost(bytes = "vec", tag = 8)]
    pub overload: Text,
}

#[derive(Message)]
pub struct Attribute {
    #[prost(bytes = "vec", tag = 1)]
    pub name: Text,
    #[prost(float, tag = 2)]
    pub float: f32,
    #[prost(int64, tag = 3)]
    pub int: i64,
    #[prost(bytes = "vec", tag = 4)]
    pub text: Text,
    #[prost(message, optional, boxed, tag = 5)]
    pub tensor: Option<Box<Tensor>>,
    #[prost(message, optional, boxed, tag = 6)]
    pub graph: Option<Box<Graph>>,
    #[prost(float, repeated, tag = 7)]
    pub floats: Vec<f32>,
    #[prost(int64, repeated, tag = 8)]
    pub ints: Vec<i64>,
    #[prost(bytes = "vec", repeated, tag = 9)]
    pub texts: Vec<Text>,
    #[prost(int32, tag = 20)]
    pub kind: i32,
    /// Inside a function: the caller's attribute that this one stands for.
    #[prost(bytes = "vec", tag = 21)]
    pub reference: Text,
    #[prost(message, optional, boxed, tag = 22)]
    pub sparse_tensor: Option<Box<SparseTensor>>,
}

/// A [`Tensor`] without its lists of numbers.
#[derive(Message)]
pub struct TensorFields {
    #[prost(int64, repeated, tag = 1)]
    pub dims: Vec<i64>,
    #[prost(int32, tag = 2)]
    pub data_type: i32,
    #[prost(bytes = "vec", tag = 8)]
    pub name: Text,
    #[prost(bytes = "bytes", tag = 9)]
    pub raw_data: Bytes,
    #[prost(message, repeated, tag = 13)]
    pub external_data: Vec<Entry>,
    #[prost(bool, tag = 14)]
    pub is_external: bool,
}

#[derive(Message)]
pub struct SparseTensor {
    #[prost(message, required, tag = 1)]
    pub values: Tensor,
    #[prost(message, required, tag = 2)]
    pub indices: Tensor,
    #[prost(int64, repeated, tag = 3)]
    pub dims: Vec<i64>,
}

#[derive(Message)]
pub struct Entry {
    #[prost(bytes = "vec", tag = 1)]
    pub key: Text,
    #[prost(bytes = "vec", tag = 2)]
    pub value: Text,
}

#[derive(Message)]
pub struct ValueInfo {
    #[prost(bytes = "vec", tag = 1)]
    pub name: Text,
    #[prost(message, optional, tag = 2)]
    pub kind: Option<Type>,
}

#[derive(Message)]
pub struct Type {
    /// Absent for sequences, maps and optionals.
    #[prost(message, optional, tag = 1)]
    pub tensor: Option<TensorType>,
}

#[derive(Message)]
pub struct TensorType {
    #[prost(int32, tag = 1)]
    pub data_type: i32,
    #[prost(message, optional, tag = 2)]
    pub shape: Option<Shape>,
}

#[derive(Message)]
pub struct Shape {
    #[prost(message, repeated, tag = 1)]
    pub dims: Vec<Dim>,
}

#[derive(Message)]
pub struct Dim {
    #[prost(int64, optional, tag = 1)]
    pub size: Option<i64>,
    #[prost(bytes = "vec", tag = 2)]
    pub symbol: Text,
}
