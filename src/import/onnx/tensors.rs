//! Stored tensors: inside the file, in a file beside it, or sparse.

use std::path::Path;
use std::sync::Arc;

use prost::encoding::decode_varint;

use super::external::ExternalData;
use super::proto::{self, List};
use super::widening::Widened;
use crate::Result;
use crate::graph::quantized::Packing;
use crate::graph::{DType, Memory, Scalar, Storage, Tensor, element_count};
use crate::import::arrays::Element;
use crate::import::limits;

/// The element type with this `TensorProto.DataType` number.
pub fn element_type(number: i64) -> Result<DType> {
    let name = match number {
        1 => return Ok(DType::F32),
        2 => return Ok(DType::U8),
        3 => return Ok(DType::I8),
        6 => return Ok(DType::I32),
        7 => return Ok(DType::I64),
        9 => return Ok(DType::Bool),
        10 => return Ok(DType::F16),
        11 => return Ok(DType::F64),
        4 => "uint16",
        5 => "int16",
        8 => "string",
        12 => "uint32",
        13 => "uint64",
        14 | 15 => "complex",
        16 => "bfloat16",
        17.. => "of 8 bits or fewer",
        _ => bail!(InvalidModel, "{number} is not an element type"),
    };
    bail!(Unsupported, "element type {number} ({name})")
}

/// How the integers with this `TensorProto.DataType` number lie in bytes, if several share one.
pub fn packing(number: i64) -> Option<Packing> {
    match number {
        21 | 22 => Some(Packing { bits: 4, signed: number == 22 }),
        25 | 26 => Some(Packing { bits: 2, signed: number == 26 }),
        _ => None,
    }
}

/// Sizes as the file gives them.
pub fn sizes(dims: &[i64]) -> Result<Vec<usize>> {
    let size = |&dim| usize::try_from(dim).map_err(|_| error!(InvalidModel, "{dims:?} holds the size {dim}"));
    dims.iter().map(size).collect()
}

/// A field of the model, which may lie in its mapped file.
struct Field {
    bytes: prost::bytes::Bytes,
    file: Option<Storage>,
}

impl AsRef<[u8]> for Field {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Memory for Field {
    fn is_file(&self) -> bool {
        let holds_it = |file: &Storage| (**file).as_ref().as_ptr_range().contains(&self.bytes.as_ptr());
        self.file.as_ref().is_some_and(|file| file.is_file() && holds_it(file))
    }

    fn set_aside(&self, bytes: &[u8]) {
        for file in self.file.iter() {
            file.set_aside(bytes);
        }
    }
}

/// A model's own file, and where it is.
pub type ModelFile<'a> = (&'a Storage, &'a Path);

/// Reads the tensors of one model.
pub struct TensorReader<'a> {
    file: Option<&'a Storage>,
    external: ExternalData<'a>,
}

impl<'a> TensorReader<'a> {
    pub fn new(model: Option<ModelFile<'a>>) -> Self {
        Self { file: model.map(|(file, _)| file), external: ExternalData::beside(model.map(|(_, path)| path)) }
    }

    pub fn dense(&mut self, stored: proto::Tensor) -> Result<Tensor> {
        let shape = sizes(&stored.fields.dims)?;
        if let Some(packing) = packing(stored.fields.data_type.into()) {
            let bytes = element_count(&shape)?.div_ceil(packing.per_byte());
            return Ok(self.read(stored, DType::U8, &[bytes])?.holding(packing, &shape));
        }
        let Some(Widened { element, .. }) = stored.widened() else {
            let dtype = element_type(stored.fields.data_type.into())?;
            return self.read(stored, dtype, &shape);
        };
        if stored.widened() == Some(Widened::LABEL) {
            let is_list = matches!(shape[..], [len] if len <= limits::SOURCE_NODES);
            ensure!(is_list, Unsupported, "strings, other than a list of labels");
            return Tensor::from_fn(DType::I64, &shape, |position| position as i64);
        }
        let same_size = match element {
            Element::U64 => DType::I64,
            Element::U32 => DType::I32,
            _ => DType::F16,
        };
        let bits = self.read(stored, same_size, &shape)?;
        if element == Element::U64 {
            let fits = bits.elements::<i64>().iter().all(|&number| number >= 0);
            ensure!(fits, Unsupported, "a uint64 of 2^63 or more");
            return Ok(bits);
        }
        let bytes = bits.bytes();
        let wide = Tensor::from_fn(element.dtype(), &shape, |index| element.read(bytes, index));
        bits.set_aside();
        wide
    }

    /// The elements' bytes as they are stored; `dtype` need only have the size of the file's type.
    fn read(&mut self, mut stored: proto::Tensor, dtype: DType, shape: &[usize]) -> Result<Tensor> {
        let (storage, start, len) = if stored.fields.is_external {
            self.external.locate(&stored.fields.external_data)?
        } else {
            let bytes = match List::for_type(stored.fields.data_type) {
                _ if !stored.fields.raw_data.is_empty() => stored.fields.raw_data,
                list @ (List::Float | List::Double) => stored.take_list(list)?,
                list => return from_varints(dtype, shape, &stored.take_list(list)?),
            };
            let len = bytes.len();
            (Arc::new(Field { bytes, file: self.file.cloned() }) as Storage, 0, Some(len))
        };
        let expected = Tensor::byte_count(dtype, shape)?;
        let actual = len.unwrap_or(expected);
        ensure!(actual == expected, InvalidModel, "its shape {shape:?} needs {expected} bytes, not {actual}");
        Tensor::within(storage, start, dtype, shape)
    }

    pub fn sparse(&mut self, stored: proto::SparseTensor) -> Result<Tensor> {
        let values = self.dense(stored.values)?;
        let indices = self.dense(stored.indices)?;
        let shape = sizes(&stored.dims)?;
        let len = element_count(&shape)?;
        // A value's index is either its flat position or its coordinates.
        let extents = if indices.shape().len() == 1 { &[len][..] } else { &shape };
        ensure!(
            indices.len() == values.len() * extents.len(),
            InvalidModel,
            "indices of shape {:?} do not fit {} sparse values",
            indices.shape(),
            values.len()
        );
        Tensor::build(values.dtype(), &shape, |bytes| {
            let mut indices = indices.scalars().map(Scalar::as_i64);
            for value in values.scalars() {
                let mut position = 0;
                for (&extent, index) in extents.iter().zip(&mut indices) {
                    ensure!((0..extent as i64).contains(&index), InvalidModel, "sparse index {index} is out of range");
                    position = position * extent + index as usize;
                }
                value.write(values.dtype(), bytes, position);
            }
            Ok(())
        })
    }
}

/// Integers, or the bits of 16-bit floats, as packed varints.
fn from_varints(dtype: DType, shape: &[usize], mut packed: &[u8]) -> Result<Tensor> {
    let expected = element_count(shape)?;
    let actual = packed.iter().filter(|&&byte| byte < 0x80).count();
    ensure!(actual == expected, InvalidModel, "shape {shape:?} needs {expected} values, not {actual}");
    Tensor::build(dtype, shape, |bytes| {
        for element in bytes.chunks_exact_mut(dtype.size()) {
            let number =
                decode_varint(&mut packed).map_err(|_| error!(InvalidModel, "one of its values is damaged"))?;
            element.copy_from_slice(&number.to_le_bytes()[..dtype.size()]);
        }
        Ok(())
    })
}
