//! Immutable dense tensors in host memory.

use std::fmt;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use super::quantized::Packing;
use super::realigned::Realigned;
use super::{Bytes, DType, Element, Layout, Scalar, element_count};
use crate::Result;

/// Memory that tensors can lie in: [`Bytes`], or a mapped file.
pub type Storage = Arc<dyn Memory>;

pub trait Memory: AsRef<[u8]> + Send + Sync {
    /// Hints that these bytes will not be read for a long time. They keep their values.
    fn set_aside(&self, _bytes: &[u8]) {}

    /// Whether it is a mapped file, which takes no memory while it is set aside.
    fn is_file(&self) -> bool {
        false
    }

    /// The same bytes, at any alignment.
    fn unaligned(&self) -> &[u8] {
        self.as_ref()
    }
}

/// A misaligned tensor of fewer bytes is copied at once.
const LEAST_LEFT_IN_FILE: usize = 256 << 10;

/// A float of 16 bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HalfFormat {
    Bfloat16,
    Float16,
}

impl Memory for Bytes {}
impl Memory for Vec<u8> {}

/// Row-major elements of one type. Clones share the memory.
#[derive(Clone)]
pub struct Tensor {
    dtype: DType,
    shape: Arc<[usize]>,
    data: Arc<Data>,
}

struct Data {
    storage: Storage,
    range: Range<usize>,
    fingerprint: OnceLock<u128>,
    is_for_counting: OnceLock<bool>,
    keeps_small_values: OnceLock<bool>,
    greatest_magnitude: OnceLock<f32>,
    bounds: OnceLock<(f64, f64)>,
    half_format: OnceLock<Option<HalfFormat>>,
    /// The shape of the codes, if the bytes are those of a type that tensors lack.
    packed: OnceLock<(Packing, Vec<usize>)>,
}

impl Tensor {
    /// The bytes that a tensor of this type and shape takes.
    pub fn byte_count(dtype: DType, shape: &[usize]) -> Result<usize> {
        let bytes = element_count(shape)?.checked_mul(dtype.size());
        bytes.ok_or_else(|| error!(OutOfMemory, "shape {shape:?} is too large for memory"))
    }

    /// The tensor at `start` in `storage`; it is copied only if it is misaligned there.
    pub fn within(storage: Storage, start: usize, dtype: DType, shape: &[usize]) -> Result<Self> {
        let len = Self::byte_count(dtype, shape)?;
        let all = (*storage).as_ref();
        let Some(bytes) = all.get(start..).and_then(|rest| rest.get(..len)) else {
            bail!(InvalidModel, "a {dtype} tensor of shape {shape:?} needs {len} bytes, more than there are");
        };
        if !bytes.as_ptr().addr().is_multiple_of(dtype.size()) {
            if storage.is_file() && len >= LEAST_LEFT_IN_FILE {
                return Ok(Self::at(Arc::new(Realigned::new(storage, start..start + len)?), 0..len, dtype, shape));
            }
            let copy = Self::from_bytes(dtype, shape, bytes)?;
            storage.set_aside(bytes);
            return Ok(copy);
        }
        Ok(Self::at(storage, start..start + len, dtype, shape))
    }

    fn at(storage: Storage, range: Range<usize>, dtype: DType, shape: &[usize]) -> Self {
        let data = Data {
            storage,
            range,
            fingerprint: OnceLock::new(),
            is_for_counting: OnceLock::new(),
            keeps_small_values: OnceLock::new(),
            greatest_magnitude: OnceLock::new(),
            bounds: OnceLock::new(),
            half_format: OnceLock::new(),
            packed: OnceLock::new(),
        };
        Self { dtype, shape: shape.into(), data: Arc::new(data) }
    }

    /// A tensor of zeros, which `fill` may overwrite.
    pub fn build(dtype: DType, shape: &[usize], fill: impl FnOnce(&mut Bytes) -> Result<()>) -> Result<Self> {
        let mut bytes = Bytes::zeroed(Self::byte_count(dtype, shape)?)?;
        fill(&mut bytes)?;
        Self::within(Arc::new(bytes), 0, dtype, shape)
    }

    pub fn from_bytes(dtype: DType, shape: &[usize], bytes: &[u8]) -> Result<Self> {
        let expected = Self::byte_count(dtype, shape)?;
        let actual = bytes.len();
        ensure!(expected == actual, InvalidModel, "{dtype} of shape {shape:?} needs {expected} bytes, not {actual}");
        Self::within(Arc::new(Bytes::copy_of(bytes)?), 0, dtype, shape)
    }

    pub fn from_slice<T: Element>(shape: &[usize], values: &[T]) -> Result<Self> {
        Self::from_bytes(T::DTYPE, shape, bytemuck::cast_slice(values))
    }

    /// The tensor whose element at each flat position is `element(position)`, converted to `dtype`.
    pub fn from_fn<S: Into<Scalar>>(
        dtype: DType,
        shape: &[usize],
        mut element: impl FnMut(usize) -> S,
    ) -> Result<Self> {
        Self::from_scalars(dtype, shape, &mut |index| element(index).into())
    }

    fn from_scalars(dtype: DType, shape: &[usize], element: &mut dyn FnMut(usize) -> Scalar) -> Result<Self> {
        Self::build(dtype, shape, |bytes| {
            let bytes = &mut **bytes;
            // A new shape fills many tables of these two types.
            match dtype {
                DType::F32 => fill(bytemuck::cast_slice_mut(bytes), |index| element(index).as_f64() as f32),
                DType::I64 => fill(bytemuck::cast_slice_mut(bytes), |index| element(index).as_i64()),
                _ => {
                    for index in 0..bytes.len() / dtype.size() {
                        element(index).write(dtype, bytes, index);
                    }
                }
            }
            Ok(())
        })
    }

    pub fn dtype(&self) -> DType {
        self.dtype
    }

    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    pub fn len(&self) -> usize {
        self.data.range.len() / self.dtype.size()
    }

    pub fn is_empty(&self) -> bool {
        self.data.range.is_empty()
    }

    pub fn bytes(&self) -> &[u8] {
        &(*self.data.storage).as_ref()[self.data.range.clone()]
    }

    /// As [`Self::bytes`], at any alignment, which spares a tensor that is misaligned in its file a copy.
    pub fn unaligned_bytes(&self) -> &[u8] {
        &self.data.storage.unaligned()[self.data.range.clone()]
    }

    /// The elements; `T` must be the tensor's type.
    pub fn elements<T: Element>(&self) -> &[T] {
        assert_eq!(T::DTYPE, self.dtype);
        bytemuck::cast_slice(self.bytes())
    }

    /// The bytes of each element of a float32 tensor, which unlike [`Self::elements`] need no aligned copy.
    pub fn unaligned_floats(&self) -> &[[u8; 4]] {
        assert_eq!(self.dtype, DType::F32);
        self.unaligned_bytes().as_chunks().0
    }

    pub fn get(&self, index: usize) -> Scalar {
        Scalar::read(self.dtype, self.unaligned_bytes(), index)
    }

    /// `count` elements that lie `stride` apart, as float32.
    pub fn floats(&self, start: usize, stride: isize, count: usize) -> Vec<f32> {
        let positions = (0..count).map(|index| start.wrapping_add_signed(stride * index as isize));
        if self.dtype == DType::F32 {
            let elements = self.unaligned_floats();
            if stride == 1 {
                return elements[start..start + count].iter().map(|&bytes| f32::from_ne_bytes(bytes)).collect();
            }
            return positions.map(|position| f32::from_ne_bytes(elements[position])).collect();
        }
        positions.map(|position| self.get(position).as_f64() as f32).collect()
    }

    pub fn scalars(&self) -> impl ExactSizeIterator<Item = Scalar> {
        let bytes = self.unaligned_bytes();
        (0..self.len()).map(move |index| Scalar::read(self.dtype, bytes, index))
    }

    /// The same elements under a shape of the same size.
    pub fn reshaped(&self, shape: &[usize]) -> Result<Self> {
        ensure!(element_count(shape)? == self.len(), InvalidModel, "cannot reshape {:?} to {shape:?}", self.shape);
        Ok(Self { shape: shape.into(), ..self.clone() })
    }

    pub fn cast(&self, dtype: DType) -> Result<Self> {
        if dtype == self.dtype {
            return Ok(self.clone());
        }
        let bytes = self.unaligned_bytes();
        Self::from_fn(dtype, &self.shape, |index| Scalar::read(self.dtype, bytes, index))
    }

    /// The elements that `layout` picks, as a dense tensor of its shape.
    pub fn select(&self, layout: &Layout) -> Result<Self> {
        let size = self.dtype.size();
        if layout.is_dense() && !layout.is_empty() {
            let start = self.data.range.start + layout.offset as usize * size;
            let end = start + layout.len() * size;
            assert!(self.data.range.start <= start && end <= self.data.range.end);
            return Ok(Self::at(self.data.storage.clone(), start..end, self.dtype, &layout.shape));
        }
        let source = self.unaligned_bytes();
        Self::build(self.dtype, &layout.shape, |bytes| {
            for (element, position) in bytes.chunks_exact_mut(size).zip(layout.positions()) {
                element.copy_from_slice(&source[position * size..][..size]);
            }
            Ok(())
        })
    }

    /// Whether all elements are whole numbers, or all are equal. Such weights count or select rather than being trained,
    /// and a network may rely on their sums being exact.
    pub fn is_for_counting(&self) -> bool {
        let numbers = || self.scalars().map(Scalar::as_f64);
        let scan = || numbers().all(|x| x.fract() == 0.0) || numbers().zip(numbers().skip(1)).all(|(a, b)| a == b);
        *self.data.is_for_counting.get_or_init(scan)
    }

    /// Whether float32 weights are all of one sign, or over three quarters zeros, as in filter banks, blurs and
    /// selections. Their sums can be far smaller than the inputs around them, and still be accurate. Computed once.
    pub fn keeps_small_values(&self) -> bool {
        let scan = || {
            let weights = self.unaligned_floats();
            let numbers = || weights.iter().map(|&x| f32::from_ne_bytes(x));
            let has_both_signs = numbers().any(|x| x > 0.0) && numbers().any(|x| x < 0.0);
            let mut nonzeros = 0;
            for chunk in weights.chunks(4096) {
                nonzeros += chunk.iter().filter(|&&x| f32::from_ne_bytes(x) != 0.0).count();
                if 4 * nonzeros >= weights.len() {
                    return !has_both_signs;
                }
            }
            true
        };
        *self.data.keeps_small_values.get_or_init(scan)
    }

    /// The type of 16 bits that holds each element of a float32 tensor exactly, if any. Computed once.
    pub fn half_format(&self) -> Option<HalfFormat> {
        // Without a branch for each element, and yet soon over where the answer is no.
        fn holds_for_all(bytes: &[u8], holds: impl Fn(f32) -> bool) -> bool {
            let mut chunks = bytes.as_chunks::<4>().0.chunks(1024);
            chunks.all(|chunk| chunk.iter().fold(true, |all, &element| all & holds(f32::from_ne_bytes(element))))
        }
        let is_float16 = |x: f32| {
            // Adding this leaves a small number only the bits that a float16 has for it.
            const ROUNDER: f32 = 0.5;
            let size = x.abs();
            let is_normal = size >= half::f16::MIN_POSITIVE.to_f32_const();
            (x.to_bits() & 0x1fff == 0)
                & (size <= half::f16::MAX.to_f32_const())
                & (is_normal | (size + ROUNDER - ROUNDER == size))
        };
        *self.data.half_format.get_or_init(|| match self.unaligned_bytes() {
            _ if self.dtype != DType::F32 => None,
            bytes if holds_for_all(bytes, |x| x.to_bits() & 0xffff == 0) => Some(HalfFormat::Bfloat16),
            bytes => holds_for_all(bytes, is_float16).then_some(HalfFormat::Float16),
        })
    }

    /// Whether something else keeps its memory alive too.
    pub fn is_shared(&self) -> bool {
        Arc::strong_count(&self.data) > 1 || Arc::strong_count(&self.data.storage) > 1
    }

    /// The least and the greatest element, computed once. Both are NaN if any element is.
    pub fn bounds(&self) -> (f64, f64) {
        let widen = |(low, high): (f64, f64), x: f64| if x.is_nan() { None } else { Some((low.min(x), high.max(x))) };
        let scan = || self.scalars().map(Scalar::as_f64).try_fold((f64::INFINITY, f64::NEG_INFINITY), widen);
        *self.data.bounds.get_or_init(|| scan().unwrap_or((f64::NAN, f64::NAN)))
    }

    /// Marks these bytes as codes of this shape, which is what a constant made of them then is.
    #[must_use]
    pub fn holding(self, packing: Packing, shape: &[usize]) -> Self {
        self.data.packed.get_or_init(|| (packing, shape.to_vec()));
        self
    }

    pub(super) fn held_codes(&self) -> Option<(Packing, Vec<usize>)> {
        self.data.packed.get().cloned()
    }

    /// Lets a mapped file take back its pages, once the elements have been packed into another form.
    pub fn set_aside(&self) {
        self.data.storage.set_aside(self.unaligned_bytes());
    }

    /// Of a float32 tensor, computed once. NaN if any element is.
    pub fn greatest_magnitude(&self) -> f32 {
        let bits = || self.unaligned_floats().iter().map(|&x| f32::from_ne_bytes(x).abs().to_bits()).max().unwrap_or(0);
        *self.data.greatest_magnitude.get_or_init(|| f32::from_bits(bits()))
    }

    /// A hash of the bytes, computed once. Plans share packed weights by it.
    pub fn fingerprint(&self) -> u128 {
        *self.data.fingerprint.get_or_init(|| xxhash_rust::xxh3::xxh3_128(self.unaligned_bytes()))
    }
}

fn fill<T>(slots: &mut [T], mut element: impl FnMut(usize) -> T) {
    for (index, slot) in slots.iter_mut().enumerate() {
        *slot = element(index);
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.dtype, self.shape)
    }
}
