//! Stored tensors: inside the file, in a file beside it, or sparse.

use std::collections::HashMap;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use prost::encoding::decode_varint;

use super::proto;
use crate::graph::{DType, Memory, Scalar, Storage, Tensor, element_count};
use crate::{Result, mapped_file};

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
    fn set_aside(&self, bytes: &[u8]) {
        self.file.iter().for_each(|file| file.set_aside(bytes));
    }
}

/// A model's own file, and where it is.
pub type ModelFile<'a> = (&'a Storage, &'a Path);

/// Reads the tensors of one model.
pub struct TensorReader<'a> {
    model: Option<ModelFile<'a>>,
    mapped: HashMap<PathBuf, Storage>,
}

impl<'a> TensorReader<'a> {
    pub fn new(model: Option<ModelFile<'a>>) -> Self {
        Self { model, mapped: HashMap::new() }
    }

    pub fn dense(&mut self, stored: proto::Tensor) -> Result<Tensor> {
        let (dtype, shape) = (element_type(stored.data_type.into())?, sizes(&stored.dims)?);
        let (storage, start, len) = if stored.is_external {
            self.external(&stored.external_data)?
        } else {
            let bytes = match dtype {
                _ if !stored.raw_data.is_empty() => stored.raw_data,
                DType::F32 => stored.float_data,
                DType::F64 => stored.double_data,
                DType::I64 => return from_varints(dtype, &shape, &stored.int64_data),
                _ => return from_varints(dtype, &shape, &stored.int32_data),
            };
            let len = bytes.len();
            (Arc::new(Field { bytes, file: self.model.map(|(file, _)| file.clone()) }) as Storage, 0, Some(len))
        };
        let expected = Tensor::byte_count(dtype, &shape)?;
        let actual = len.unwrap_or(expected);
        ensure!(actual == expected, InvalidModel, "{dtype} of shape {shape:?} needs {expected} bytes, not {actual}");
        Tensor::within(storage, start, dtype, &shape)
    }

    pub fn sparse(&mut self, stored: proto::SparseTensor) -> Result<Tensor> {
        let (values, indices, shape) = (self.dense(stored.values)?, self.dense(stored.indices)?, sizes(&stored.dims)?);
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

    /// The mapped file, the offset and, if stated, the length of a tensor's external data.
    fn external(&mut self, entries: &[proto::Entry]) -> Result<(Storage, usize, Option<usize>)> {
        let entry = |key: &str| entries.iter().find(|entry| entry.key == key).map(|entry| entry.value.as_str());
        let number = |key: &str| {
            let parse = |text: &str| text.parse().map_err(|_| error!(InvalidModel, "external {key} is '{text}'"));
            entry(key).map(parse).transpose()
        };
        let location = entry("location").ok_or_else(|| error!(InvalidModel, "its external data has no location"))?;
        let Some((_, model)) = self.model else {
            bail!(InvalidArgument, "its data is in the file '{location}', so the model must be created from its path");
        };
        let path = confined(model, location)?;
        let storage = match self.mapped.get(&path) {
            Some(storage) => storage.clone(),
            None => mapped_file::open(&path)?,
        };
        self.mapped.insert(path, storage.clone());
        Ok((storage, number("offset")?.unwrap_or(0), number("length")?))
    }
}

/// The file at `location`, provided that it lies within the model's folder even once links are followed.
fn confined(model: &Path, location: &str) -> Result<PathBuf> {
    let outside = || error!(InvalidModel, "external data '{location}' is outside the model's folder");
    // Checked before the file system is asked, so that the error tells nothing about files elsewhere.
    if !Path::new(location).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
        return Err(outside());
    }
    let resolve = |path: &Path| {
        path.canonicalize().map_err(|cause| error!(Io, "cannot read external data '{location}': {cause}"))
    };
    let folder = resolve(&Path::new(".").join(model.parent().unwrap_or(model)))?;
    let path = resolve(&folder.join(location))?;
    // Caches such as Hugging Face's link the model and its data to files that lie side by side elsewhere.
    let is_beside_model = model.canonicalize().is_ok_and(|model| model.parent() == path.parent());
    if !path.starts_with(folder) && !is_beside_model {
        return Err(outside());
    }
    ensure!(path.is_file(), InvalidModel, "external data '{location}' is not a regular file");
    Ok(path)
}

/// Integers, or the bits of float16 values, as packed varints.
fn from_varints(dtype: DType, shape: &[usize], mut packed: &[u8]) -> Result<Tensor> {
    let (expected, actual) = (element_count(shape)?, packed.iter().filter(|&&byte| byte < 0x80).count());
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
