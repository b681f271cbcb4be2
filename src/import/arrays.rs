//! Files of named arrays, `.params` or safetensors, told apart by content.

use std::ops::Range;
use std::sync::Arc;

use super::mxnet::params;
use super::{mixups, safetensors};
use crate::Result;
use crate::graph::{Bytes, DType, Scalar, Storage, Tensor};
use crate::mapped_file::MAX_FILE_BYTES;

/// An array that has been located in a file, and not yet read.
pub struct Array {
    pub key: String,
    pub element: Element,
    pub shape: Vec<usize>,
    pub values: Range<usize>,
    /// Where the values belong, if the others are zeros that the file leaves out.
    pub sparsity: Option<params::Sparsity>,
}

/// How a file stores an element. Types that tensors lack are widened as they are read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Element {
    Native(DType),
    Bf16,
    I16,
    U16,
    U32,
    U64,
}

impl Element {
    pub fn size(self) -> usize {
        match self {
            Self::Native(dtype) => dtype.size(),
            Self::Bf16 | Self::I16 | Self::U16 => 2,
            Self::U32 => 4,
            Self::U64 => 8,
        }
    }

    pub fn dtype(self) -> DType {
        match self {
            Self::Native(dtype) => dtype,
            Self::Bf16 => DType::F32,
            Self::I16 | Self::U16 => DType::I32,
            Self::U32 | Self::U64 => DType::I64,
        }
    }

    pub fn read(self, bytes: &[u8], index: usize) -> Scalar {
        use bytemuck::pod_read_unaligned as read;
        let bytes = &bytes[index * self.size()..][..self.size()];
        match self {
            Self::Native(dtype) => Scalar::read(dtype, bytes, 0),
            Self::Bf16 => Scalar::Float(read::<half::bf16>(bytes).into()),
            Self::I16 => Scalar::Int(read::<i16>(bytes).into()),
            Self::U16 => Scalar::Int(read::<u16>(bytes).into()),
            Self::U32 => Scalar::Int(read::<u32>(bytes).into()),
            Self::U64 => Scalar::Int(read::<u64>(bytes).try_into().unwrap_or(i64::MAX)),
        }
    }
}

impl Array {
    /// Whether the file holds it just as a tensor does.
    fn is_plain(&self) -> bool {
        self.sparsity.is_none() && matches!(self.element, Element::Native(_))
    }

    fn decode(&self, file: &[u8]) -> Result<Tensor> {
        let values = &file[self.values.clone()];
        match &self.sparsity {
            Some(sparsity) => sparsity.densify(file, self),
            None => Tensor::from_fn(self.element.dtype(), &self.shape, |index| self.element.read(values, index)),
        }
    }
}

/// The bytes of a weights file.
#[derive(Clone, Copy)]
pub enum FileBytes<'a> {
    /// The caller's, which tensors must not refer to.
    Borrowed(&'a [u8]),
    /// A mapped file, in which tensors can stay.
    Shared(&'a Storage),
}

impl<'a> FileBytes<'a> {
    pub fn bytes(self) -> &'a [u8] {
        match self {
            Self::Borrowed(bytes) => bytes,
            Self::Shared(storage) => (**storage).as_ref(),
        }
    }
}

/// The arrays of a file, in its order. Only those whose key `is_needed` must be of a type that we can hold.
pub fn locate(file: &[u8], is_needed: &dyn Fn(&str) -> bool) -> Result<Vec<Array>> {
    let most = MAX_FILE_BYTES;
    ensure!(file.len() as u64 <= most, LimitExceeded, "the weights are larger than the limit of {most} bytes");
    if safetensors::is_safetensors(file) {
        return safetensors::locate(file, is_needed);
    }
    if params::is_params(file) {
        return params::locate(file);
    }
    match mixups::describe(file) {
        Some(kind) => bail!(InvalidModel, "the weights are not a .params or safetensors file: the data is {kind}"),
        None => bail!(InvalidModel, "the weights are neither a .params nor a safetensors file"),
    }
}

/// The tensors of these arrays, with their keys. Borrowed bytes are copied once, into one block.
pub fn read(contents: FileBytes, arrays: Vec<Array>) -> Result<Vec<(String, Tensor)>> {
    let file = contents.bytes();
    let (storage, starts): (Storage, Vec<usize>) = match contents {
        FileBytes::Shared(storage) => (storage.clone(), arrays.iter().map(|array| array.values.start).collect()),
        FileBytes::Borrowed(_) => copy_aligned(file, &arrays)?,
    };
    let tensors = arrays.into_iter().zip(starts).map(|(array, start)| {
        let tensor = if array.is_plain() {
            Tensor::within(storage.clone(), start, array.element.dtype(), &array.shape)
        } else {
            array.decode(file)
        };
        let tensor = tensor.map_err(|error| error.context(format_args!("array {:?}", array.key)))?;
        Ok((array.key, tensor))
    });
    tensors.collect()
}

/// A block with the plain arrays, each on a cache line, and where each starts.
fn copy_aligned(file: &[u8], arrays: &[Array]) -> Result<(Storage, Vec<usize>)> {
    const CACHE_LINE: usize = 64;
    let mut starts = Vec::with_capacity(arrays.len());
    let mut end = 0usize;
    for array in arrays {
        let start = end.next_multiple_of(CACHE_LINE);
        starts.push(start);
        end = start + if array.is_plain() { array.values.len() } else { 0 };
    }
    let mut block = Bytes::for_filling(end)?;
    for (array, &start) in arrays.iter().zip(&starts).filter(|(array, _)| array.is_plain()) {
        block[start..][..array.values.len()].copy_from_slice(&file[array.values.clone()]);
    }
    Ok((Arc::new(block), starts))
}
