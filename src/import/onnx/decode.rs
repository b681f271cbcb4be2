//! Protobuf bytes to messages, in bounded memory and with at most one copy of the weights.

use prost::Message;
use prost::bytes::{Buf, Bytes as Shared};
use prost::encoding::decode_varint;

use super::proto;
use crate::graph::{Bytes, Storage};
use crate::import::limits;
use crate::{Error, Result};

/// Decodes a model in the caller's memory. Each tensor is copied into aligned memory of its own.
pub fn borrowed(file: &[u8]) -> Result<proto::Model> {
    decode(Reader { rest: file, whole: None, failure: None })
}

/// Decodes a model whose tensors may stay where they are.
pub fn shared(file: Storage) -> Result<proto::Model> {
    struct Owner(Storage);
    impl AsRef<[u8]> for Owner {
        fn as_ref(&self) -> &[u8] {
            (*self.0).as_ref()
        }
    }
    let whole = Shared::from_owner(Owner(file));
    decode(Reader { rest: &whole, whole: Some(&whole), failure: None })
}

fn decode(mut reader: Reader<'_>) -> Result<proto::Model> {
    Census { file: reader.rest, nodes: 0, messages: 0, fields: 0 }.count(Kind::Model, reader.rest, 0)?;
    let model = proto::Model::decode(&mut reader);
    reader.failure.map_or_else(|| model.map_err(damaged), Err)
}

fn damaged(cause: impl std::fmt::Display) -> Error {
    error!(InvalidModel, "the ONNX file is damaged, or is not ONNX: {cause}")
}

/// Decides where the decoder's byte fields live.
struct Reader<'a> {
    rest: &'a [u8],
    whole: Option<&'a Shared>,
    failure: Option<Error>,
}

impl Buf for Reader<'_> {
    fn remaining(&self) -> usize {
        self.rest.len()
    }

    fn chunk(&self) -> &[u8] {
        self.rest
    }

    fn advance(&mut self, count: usize) {
        self.rest.advance(count);
    }

    fn copy_to_bytes(&mut self, len: usize) -> Shared {
        let field;
        (field, self.rest) = self.rest.split_at(len);
        if let Some(whole) = self.whole {
            return whole.slice_ref(field);
        }
        Bytes::copy_of(field).map(Shared::from_owner).unwrap_or_else(|error| {
            self.failure = Some(error);
            Shared::new()
        })
    }
}

/// What a length-delimited field holds, as far as that decides how much memory it decodes into.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Model,
    Function,
    Graph,
    Node,
    Attribute,
    Tensor,
    SparseTensor,
    ValueInfo,
    Type,
    TensorType,
    Shape,
    /// A message with no message or list in it.
    Leaf,
    PackedNumbers,
    Opaque,
}

impl Kind {
    fn of_field(self, tag: u64) -> Self {
        match (self, tag) {
            (Self::Model, 25) => Self::Function,
            (Self::Model, 7) | (Self::Attribute, 6) => Self::Graph,
            (Self::Graph, 1) | (Self::Function, 7) => Self::Node,
            (Self::Node, 5) | (Self::Function, 11) => Self::Attribute,
            (Self::Graph | Self::Attribute, 5) | (Self::SparseTensor, 1 | 2) => Self::Tensor,
            (Self::Graph, 15) | (Self::Attribute, 22) => Self::SparseTensor,
            (Self::Graph, 11 | 12) => Self::ValueInfo,
            (Self::ValueInfo, 2) => Self::Type,
            (Self::Type, 1) => Self::TensorType,
            (Self::TensorType, 2) => Self::Shape,
            (Self::Model, 8) | (Self::Function, 9) | (Self::Tensor, 13) | (Self::Shape, 1) => Self::Leaf,
            (Self::Attribute, 7 | 8) | (Self::Tensor, 1) | (Self::SparseTensor, 3) => Self::PackedNumbers,
            _ => Self::Opaque,
        }
    }
}

/// Holds a file to the limits before it is decoded, since two bytes of it can ask the decoder for hundreds.
struct Census<'a> {
    file: &'a [u8],
    nodes: usize,
    messages: usize,
    fields: usize,
}

impl Census<'_> {
    /// `depth` is the number of graphs around the message.
    fn count(&mut self, kind: Kind, mut message: &[u8], depth: usize) -> Result<()> {
        let depth = depth + usize::from(kind == Kind::Graph);
        self.nodes += usize::from(kind == Kind::Node);
        self.messages += 1;
        within(depth, limits::ONNX_NESTING, "levels of subgraphs")?;
        within(self.nodes, limits::SOURCE_NODES, "nodes")?;
        within(self.messages, limits::ONNX_MESSAGES, "nodes, attributes and tensors")?;
        while !message.is_empty() {
            let start = message.as_ptr().addr() - self.file.as_ptr().addr();
            let (tag, body) = next_field(&mut message).map_err(|cause| damaged(format!("{cause} at byte {start}")))?;
            let is_element = kind == Kind::Tensor && u32::try_from(tag).ok().and_then(proto::List::with_tag).is_some();
            self.fields += usize::from(!is_element);
            match body.map(|body| (kind.of_field(tag), body)) {
                None | Some((Kind::Opaque, _)) => {}
                Some((Kind::PackedNumbers, body)) => self.fields += body.len(),
                Some((inner, body)) => self.count(inner, body, depth)?,
            }
            within(self.fields, limits::ONNX_FIELDS, "fields")?;
        }
        Ok(())
    }
}

fn within(count: usize, limit: usize, what: &str) -> Result<()> {
    ensure!(count <= limit, LimitExceeded, "the ONNX file is over the limit of {limit} {what}");
    Ok(())
}

/// Steps over one field, and gives its tag and, if it is length-delimited, its content.
fn next_field<'a>(message: &mut &'a [u8]) -> Result<(u64, Option<&'a [u8]>), String> {
    let number = |message: &mut &[u8]| decode_varint(message).map_err(|_| "a number is cut short".to_owned());
    let key = number(message)?;
    let tag = key >> 3;
    let wire_type = key & 7;
    let len = match wire_type {
        0 if tag != 0 => number(message).map(|_| 0)?,
        1 => 8,
        2 => number(message)?,
        5 => 4,
        _ => return Err("there is no protobuf field".to_owned()),
    };
    let left = message.len();
    let body = usize::try_from(len).ok().and_then(|len| message.split_off(..len));
    let body = body.ok_or_else(|| format!("it is cut short, with {left} bytes left of the {len} of the field"))?;
    Ok((tag, (wire_type == 2).then_some(body)))
}
