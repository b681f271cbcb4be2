//! The pieces of quantised networks. Scales are powers of two, so every sum is exact in floats too, and a code may not
//! be off by one even at a tie.

use mxpred::Result;
use mxpred::graph::quantized::Packing;
use mxpred::graph::{Activation, BinaryOp, DType, Tensor, Value, Window};

use crate::harness::Net;

pub const BYTES: [DType; 2] = [DType::U8, DType::I8];

/// Builds a network either as importers do, or in plain arithmetic in which the builder finds no codes.
pub struct Spelling<'a> {
    pub net: &'a Net,
    pub is_plain: bool,
}

impl Spelling<'_> {
    pub fn random_codes(&self, dtype: DType, shape: &[usize]) -> Tensor {
        let (low, high) = dtype.range();
        // A third lie at the ends of the range, where sums of pairs would saturate.
        let code = |_| (low + self.net.between(0, 383) as f64 - 64.0).clamp(low, high);
        Tensor::from_fn(dtype, shape, code).unwrap()
    }

    /// Anywhere in the range, or else as activations are: near their zero point, but for a few.
    fn codes_around(&self, zero_point: &Tensor, shape: &[usize]) -> Tensor {
        let anywhere = self.random_codes(zero_point.dtype(), shape);
        let (low, high) = zero_point.dtype().range();
        let Some(reach) = self.net.pick(&[None, Some(31), Some(63)]) else { return anywhere };
        let code = |at: usize| match self.net.between(0, 150) {
            0 => anywhere.get(at).as_f64(),
            // Half lie at the ends of their reach.
            _ => {
                let step =
                    (self.net.between(0, 4 * reach) as f64 - 2.0 * reach as f64).clamp(-(reach as f64), reach as f64);
                (zero_point.get(0).as_f64() + step).clamp(low, high)
            }
        };
        Tensor::from_fn(zero_point.dtype(), shape, code).unwrap()
    }

    pub fn constant_codes(&self, packing: Packing, shape: &[usize]) -> Result<Value> {
        if packing.bits == 8 {
            return self.net.builder.constant(self.random_codes(packing.dtype(), shape));
        }
        let bytes = shape.iter().product::<usize>().div_ceil(packing.per_byte());
        self.net.builder.constant(self.random_codes(DType::U8, &[bytes]).holding(packing, shape))
    }

    /// Most lie near the middle of the range, as those of trained filters do, and a few at its ends.
    pub fn trained_codes(&self, dtype: DType, shape: &[usize]) -> Result<Value> {
        let (low, high) = dtype.range();
        self.net.builder.tabulate(dtype, shape, |_| match self.net.between(0, 99) {
            0 => self.net.pick(&[low, high]),
            _ => low + self.net.between(70, 186) as f64,
        })
    }

    /// Powers of two from `greatest` down to a quarter of it.
    pub fn scales(&self, greatest: f64, shape: &[usize]) -> Result<Value> {
        self.net.builder.tabulate(DType::F32, shape, |_| greatest * self.net.pick(&[1.0, 0.5, 0.25]))
    }

    pub fn dequantize(&self, codes: &Value, scale: &Value, zero_point: &Value) -> Result<Value> {
        if self.is_plain {
            return codes.to_float()?.sub(zero_point.to_float()?)?.mul(scale);
        }
        codes.dequantize(scale, zero_point)
    }

    pub fn zero_point(&self, dtype: DType) -> Result<Value> {
        self.net.builder.constant(self.random_codes(dtype, &[]))
    }

    /// Dequantised images `[n, c, h, w]` that lie channels last.
    pub fn images(&self, [batch, channels, height, width]: [usize; 4]) -> Result<Value> {
        let dtype = self.net.pick(&BYTES);
        let zero_point = self.random_codes(dtype, &[]);
        let codes = self.codes_around(&zero_point, &[batch, height, width, channels]);
        let zero_point = self.net.builder.constant(zero_point)?;
        self.dequantize(&self.net.fed(codes).move_axis(3, 1)?, &self.scales(1.0 / 64.0, &[])?, &zero_point)
    }

    pub fn weights(&self, shape: &[usize]) -> Result<Value> {
        let packing = Packing { bits: self.net.pick(&[8, 8, 4]), signed: self.net.pick(&[true, true, false]) };
        let mut per_filter = vec![1; shape.len()];
        per_filter[0] = self.net.pick(&[1, shape[0]]);
        let zero_points = match self.net.pick(&[true, false]) {
            true => self.constant_codes(packing, &per_filter)?,
            false => self.net.builder.full(packing.dtype(), &[], 0)?,
        };
        let is_trained = packing.bits == 8 && self.net.pick(&[true, false]);
        let codes =
            if is_trained { self.trained_codes(packing.dtype(), shape) } else { self.constant_codes(packing, shape) };
        self.dequantize(&codes?, &self.scales(1.0 / 128.0, &per_filter)?, &zero_points)
    }

    pub fn symmetric_weights(&self, shape: &[usize]) -> Result<Value> {
        let codes = self.net.builder.constant(self.random_codes(DType::I8, shape))?;
        let scales = self.scales(1.0 / 128.0, &[shape[0], 1, 1, 1])?;
        self.dequantize(&codes, &scales, &self.net.builder.full(DType::I8, &[], 0)?)
    }

    pub fn bias(&self, y: &Value) -> Result<Value> {
        let eighths = |_| (self.net.between(0, 32) as f64 - 16.0) / 8.0;
        y.add(self.net.builder.tabulate(DType::F32, &[y.shape()[1]], eighths)?.along(1, y.rank())?)
    }

    /// The codes of a value, and what they stand for.
    pub fn requantize(&self, y: &Value) -> Result<[Value; 2]> {
        let dtype = self.net.pick(&BYTES);
        let scale = self.scales(0.25, &[])?;
        let zero_point = self.zero_point(dtype)?;
        let codes = y.quantize(&scale, &zero_point, dtype.range())?;
        Ok([self.dequantize(&codes, &scale, &zero_point)?, codes])
    }

    pub fn window(&self) -> Window {
        let size = self.net.pick(&[1, 2, 3, 3]);
        let [pad_before, pad_after] = [(); 2].map(|()| self.net.between(0, size));
        Window { size, stride: self.net.pick(&[1, 1, 2]), dilation: self.net.pick(&[1, 1, 2]), pad_before, pad_after }
    }

    pub fn conv(&self, x: &Value, filters: usize, windows: [Window; 2], groups: usize) -> Result<Value> {
        let weights = self.weights(&[filters, x.shape()[1] / groups, windows[0].size, windows[1].size])?;
        self.bias(&x.conv(&weights, &windows, groups)?)
    }

    /// One of the things that follow a convolution.
    pub fn tail(&self, y: Value) -> Result<Value> {
        let y = if self.net.pick(&[true, false]) { y.clamp(-1.25, 6.0)? } else { y };
        let residual = || self.images(y.dims()?);
        let y = match self.net.between(0, 5) {
            0 => self.requantize(&y)?[0].add(residual()?)?.relu()?,
            1 => y.add(residual()?.mul(2.0)?)?,
            2 => y.binary(BinaryOp::PRelu, self.scales(0.5, &[y.shape()[1], 1, 1])?)?,
            3 => self.requantize(&y)?[0].activate(Activation::LeakyRelu { slope: 0.125 })?,
            _ => y,
        };
        if self.net.between(0, 3) == 0 { Ok(y) } else { Ok(self.requantize(&y)?[1].clone()) }
    }
}
