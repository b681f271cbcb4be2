//! The safetensors format: the length of a JSON header, the header, and the arrays' bytes.

use safetensors::{Dtype, SafeTensors};

use super::arrays::{Array, Element};
use crate::graph::DType;
use crate::{Result, sorting};

const LENGTH_BYTES: usize = 8;

pub fn is_safetensors(file: &[u8]) -> bool {
    // The high half of the length is zero, which tells it from text.
    file.get(4..=LENGTH_BYTES) == Some(b"\0\0\0\0{")
}

/// An array of a type that we cannot hold is left out, unless `is_needed` says otherwise of its key.
pub fn locate(file: &[u8], is_needed: &dyn Fn(&str) -> bool) -> Result<Vec<Array>> {
    let (header_len, header) = SafeTensors::read_metadata(file)
        .map_err(|cause| error!(InvalidModel, "the safetensors file is cut short or damaged: {cause}"))?;
    let start = LENGTH_BYTES + header_len;
    let mut arrays = Vec::new();
    for (key, info) in header.tensors() {
        let element = match info.dtype {
            Dtype::F32 => Element::Native(DType::F32),
            Dtype::F64 => Element::Native(DType::F64),
            Dtype::F16 => Element::Native(DType::F16),
            Dtype::U8 => Element::Native(DType::U8),
            Dtype::I8 => Element::Native(DType::I8),
            Dtype::I32 => Element::Native(DType::I32),
            Dtype::I64 => Element::Native(DType::I64),
            Dtype::BOOL => Element::Native(DType::Bool),
            Dtype::BF16 => Element::Bf16,
            Dtype::I16 => Element::I16,
            Dtype::U16 => Element::U16,
            Dtype::U32 => Element::U32,
            Dtype::U64 => Element::U64,
            _ if !is_needed(&key) => continue,
            other => bail!(Unsupported, "array {key:?} has the unsupported type {other:?}"),
        };
        let (first, end) = info.data_offsets;
        ensure!(end <= file.len() - start, InvalidModel, "array {key:?} lies past the end of the safetensors file");
        let values = start + first..start + end;
        arrays.push(Array { key, element, shape: info.shape.clone(), values, sparsity: None });
    }
    Ok(sorting::sorted(arrays, |a, b| {
        (a.values.start, a.values.end, &a.key).cmp(&(b.values.start, b.values.end, &b.key))
    }))
}
