//! The descriptors by which Hopper's copy engine (TMA) reads matrices, channels-last images and the heads of attention.

use super::Gpu;
use super::sys::{self, CUtensorMapDataType as DataType, CUtensorMapSwizzle as Swizzle};
use crate::Result;
use crate::backend::cuda::element::Element;
use crate::graph::Layout;

/// A copy takes `row_bytes` of the last axis at `rows` places of the axis before, and gives zeros for whatever lies outside.
#[derive(Clone, Debug)]
pub struct TensorMap {
    pub element: Element,
    /// Of up to four axes. The last is contiguous, the other strides are multiples of 16 bytes, and the offset is unused.
    pub layout: Layout,
    pub row_bytes: usize,
    pub rows: usize,
    /// For images, whose rows are then one tap of consecutive windows.
    pub taps: Option<Taps>,
}

/// Where the corners of consecutive windows lie. Each pair is along width, then height.
#[derive(Clone, Copy, Debug)]
pub struct Taps {
    /// From the image's first pixel to the first corner.
    pub first: [i32; 2],
    /// From the image's last pixel to the last corner.
    pub last: [i32; 2],
    pub strides: [u32; 2],
}

impl TensorMap {
    pub const BYTES: usize = 128;

    pub fn encode(&self, gpu: &Gpu, address: u64) -> Result<[u8; Self::BYTES]> {
        let data_type = match self.element {
            Element::HALF => DataType::CU_TENSOR_MAP_DATA_TYPE_FLOAT16,
            Element::BFloat16 => DataType::CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
            element if element.is_code() => DataType::CU_TENSOR_MAP_DATA_TYPE_UINT8,
            // This type rounds as it copies; the tensor cores would cut the mantissa short.
            _ => DataType::CU_TENSOR_MAP_DATA_TYPE_TFLOAT32,
        };
        let swizzle = match self.row_bytes {
            32 => Swizzle::CU_TENSOR_MAP_SWIZZLE_32B,
            64 => Swizzle::CU_TENSOR_MAP_SWIZZLE_64B,
            _ => Swizzle::CU_TENSOR_MAP_SWIZZLE_128B,
        };
        let interleave = sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE;
        let promotion = sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B;
        let fill = sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE;
        // The driver lists axes from the last, and leaves out its stride.
        let sizes: Vec<u64> = self.layout.shape.iter().rev().map(|&size| size as u64).collect();
        let bytes = |&stride: &isize| stride as u64 * self.element.size() as u64;
        let strides: Vec<u64> = self.layout.strides.iter().rev().skip(1).map(bytes).collect();
        let extent = [(self.row_bytes / self.element.size()) as u32, self.rows as u32, 1, 1];
        let start = std::ptr::without_provenance_mut(address as usize);
        // SAFETY: each array is as long as the rank asks, and the driver only notes the address.
        let encode = |out| unsafe {
            match &self.taps {
                None => sys::cuTensorMapEncodeTiled(
                    out,
                    data_type,
                    sizes.len() as u32,
                    start,
                    sizes.as_ptr(),
                    strides.as_ptr(),
                    extent.as_ptr(),
                    [1; 4].as_ptr(),
                    interleave,
                    swizzle,
                    promotion,
                    fill,
                ),
                Some(taps) => sys::cuTensorMapEncodeIm2col(
                    out,
                    data_type,
                    4,
                    start,
                    sizes.as_ptr(),
                    strides.as_ptr(),
                    taps.first.as_ptr(),
                    taps.last.as_ptr(),
                    extent[0],
                    extent[1],
                    [1, taps.strides[0], taps.strides[1], 1].as_ptr(),
                    interleave,
                    swizzle,
                    promotion,
                    fill,
                ),
            }
        };
        // SAFETY: a descriptor is plain integers.
        let map: sys::CUtensorMap = unsafe { gpu.fetch("describe a tensor", encode) }?;
        Ok(bytemuck::cast(map.opaque))
    }
}
