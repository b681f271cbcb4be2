//! `TensorProto`, whose lists of numbers are decoded by hand.

use prost::bytes::{Buf, BufMut, Bytes};
use prost::encoding::{self, DecodeContext, WireType};
use prost::{DecodeError, Message};

use super::proto::TensorFields;
use super::widening::Widened;
use crate::Result;

/// The lists in which a tensor can hold its numbers, by their tags.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum List {
    Float = 4,
    Int32 = 5,
    Int64 = 7,
    Double = 10,
    Uint64 = 11,
}

impl List {
    pub fn with_tag(tag: u32) -> Option<Self> {
        [Self::Float, Self::Int32, Self::Int64, Self::Double, Self::Uint64].into_iter().find(|&list| list as u32 == tag)
    }

    /// The one that holds the elements of this `TensorProto.DataType`.
    pub fn for_type(number: i32) -> Self {
        match number {
            1 => Self::Float,
            7 => Self::Int64,
            11 => Self::Double,
            12 | 13 => Self::Uint64,
            _ => Self::Int32,
        }
    }

    /// The wire type of a number that has a field to itself.
    fn wire_type(self) -> WireType {
        match self {
            Self::Float => WireType::ThirtyTwoBit,
            Self::Double => WireType::SixtyFourBit,
            _ => WireType::Varint,
        }
    }
}

/// A list in its packed form. Protobuf lets a writer cut it into several runs, or give each number a field.
#[derive(Debug)]
enum Packed {
    /// The usual case, which needs no copy.
    OneRun(Bytes),
    Joined(Vec<u8>),
    OutOfMemory,
}

impl Packed {
    fn append(&mut self, more: &[u8]) {
        if let Self::OneRun(first) = self {
            let first = std::mem::take(first);
            *self = Self::Joined(Vec::new());
            self.append(&first);
        }
        let Self::Joined(joined) = self else { return };
        match joined.try_reserve(more.len()) {
            Ok(()) => joined.extend_from_slice(more),
            Err(_) => *self = Self::OutOfMemory,
        }
    }
}

/// Its lists stay bytes, since the derived decoder would copy them into memory whose allocation cannot fail.
#[derive(Debug, Default)]
pub struct Tensor {
    pub fields: TensorFields,
    lists: Vec<(List, Packed)>,
}

impl Tensor {
    /// Its type, if tensors lack it and hold it in a wider one.
    pub fn widened(&self) -> Option<Widened> {
        Widened::with_number(self.fields.data_type.into())
    }

    /// Takes out a list, packed.
    pub fn take_list(&mut self, wanted: List) -> Result<Bytes> {
        match self.lists.drain(..).find(|(list, _)| *list == wanted) {
            None => Ok(Bytes::new()),
            Some((_, Packed::OneRun(run))) => Ok(run),
            Some((_, Packed::Joined(joined))) => Ok(joined.into()),
            Some((_, Packed::OutOfMemory)) => bail!(OutOfMemory, "out of memory: cannot hold its numbers"),
        }
    }

    fn packed(&mut self, wanted: List) -> &mut Packed {
        let index = self.lists.iter().position(|(list, _)| *list == wanted).unwrap_or(self.lists.len());
        if index == self.lists.len() {
            self.lists.push((wanted, Packed::OneRun(Bytes::new())));
        }
        &mut self.lists[index].1
    }
}

impl Message for Tensor {
    fn merge_field(
        &mut self,
        tag: u32,
        wire_type: WireType,
        file: &mut impl Buf,
        context: DecodeContext,
    ) -> Result<(), DecodeError> {
        let Some(list) = List::with_tag(tag) else { return self.fields.merge_field(tag, wire_type, file, context) };
        if wire_type == WireType::LengthDelimited {
            let mut run = Bytes::new();
            encoding::bytes::merge(wire_type, &mut run, file, context)?;
            match self.packed(list) {
                Packed::OneRun(first) if first.is_empty() => *first = run,
                packed => packed.append(&run),
            }
            return Ok(());
        }
        // A number is encoded alike within a run and in a field of its own.
        encoding::check_wire_type(list.wire_type(), wire_type)?;
        let mut rest = file.chunk();
        encoding::skip_field(wire_type, tag, &mut rest, context)?;
        let len = file.chunk().len() - rest.len();
        self.packed(list).append(&file.chunk()[..len]);
        file.advance(len);
        Ok(())
    }

    fn encode_raw(&self, _: &mut impl BufMut) {
        unreachable!("models are only read")
    }

    fn encoded_len(&self) -> usize {
        unreachable!("models are only read")
    }

    fn clear(&mut self) {
        *self = Self::default();
    }
}
