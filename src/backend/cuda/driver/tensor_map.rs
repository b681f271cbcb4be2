//! The descriptors by which Hopper's copy engine (TMA) reads channels-last images.

use super::Gpu;
use super::sys::{self, CUtensorMapDataType as DataType, CUtensorMapSwizzle as Swizzle};
use crate::Result;
use crate::backend::cuda::element::Element;

/// A copy takes `row_bytes` of the channels of `rows` pixels, and gives zeros for whatever lies outside.
#[derive(Clone, Debug)]
pub struct TensorMap {
    pub element: Element,
    /// Images, height, width, channels.
    pub shape: [usize; 4],
    pub row_bytes: usize,
    pub rows: usize,
    /// `None` takes consecutive pixels.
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
            Element::Brain => DataType::CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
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
        let [images, height, width, channels] = self.shape.map(|size| size as u64);
        let pixel = channels * self.element.size() as u64;
        let strides = [pixel, pixel * width, pixel * width * height];
        let extent = [(self.row_bytes / self.element.size()) as u32, self.rows as u32];
        let start = std::ptr::without_provenance_mut(address as usize);
        // SAFETY: each array is as long as the rank asks, and the driver only notes the address.
        let encode = |out| unsafe {
            match &self.taps {
                None => sys::cuTensorMapEncodeTiled(
                    out,
                    data_type,
                    2,
                    start,
                    [channels, images * height * width].as_ptr(),
                    strides.as_ptr(),
                    extent.as_ptr(),
                    [1, 1].as_ptr(),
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
                    [channels, width, height, images].as_ptr(),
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
