//! Quantising and dequantising. Both are maps, so any operator between them runs as its float definition; a convolution
//! or a pooling that finds such a map behind its operands works on the codes instead.

mod definition;
mod integer;
mod narrow;
mod range;

use super::map::LoopNest;
use super::{Builder, Value};
use crate::Result;
use crate::graph::quantized::{Affine, Dequantizer, Packing, Parameter, is_bytes};
use crate::graph::{Activation, BinaryOp, DType, Instr, Layout, Op, Reg, Tensor, UnaryOp, View, element_count};

/// Whether a back end may be given codes to compute with. Without the kernels, all stays a float definition.
pub(super) const HAS_KERNELS: bool = cfg!(feature = "quantized");

/// A value as the codes that it was dequantised from, with one scale and one zero point.
pub(super) struct Dequantized {
    pub codes: Value,
    pub scale: Value,
    pub zero_point: Value,
    /// The two as numbers, if they are known.
    pub affine: Option<Affine>,
}

impl Builder {
    /// The codes in some bytes, which stay packed unless a reader needs them one by one.
    pub(super) fn packed_constant(&self, bytes: Tensor, packing: Packing, shape: &[usize]) -> Result<Value> {
        let len = bytes.len();
        let bytes = self.push(Op::Constant(bytes), Vec::new(), DType::U8, &[len])?;
        bytes.unpack(packing)?.slice(0, 0..element_count(shape)?)?.reshape(shape)
    }
}

/// Loads an operand of a map as float32.
fn load_float(nest: &mut LoopNest, operand: usize) -> Reg {
    let stored = nest.load(operand);
    if nest.expr.dtype() == DType::F32 { stored } else { nest.expr.push(Instr::Cast(stored), DType::F32) }
}

impl Value {
    /// `(self - zero_point) * scale`, in the type of the scale. The three broadcast together.
    pub fn dequantize(&self, scale: &Value, zero_point: &Value) -> Result<Value> {
        self.expect_dtype_of(zero_point)?;
        ensure!(scale.is_f32(), InvalidModel, "a scale must be of float32 or float16, not {}", scale.dtype);
        let mut nest = LoopNest::new(&[&self.without_gaps()?, zero_point, scale])?;
        let code = load_float(&mut nest, 0);
        let zero_point = load_float(&mut nest, 1);
        let steps = nest.expr.push(Instr::Binary(BinaryOp::Sub, code, zero_point), DType::F32);
        let factor = nest.load(2);
        nest.expr.push(Instr::Binary(BinaryOp::Mul, steps, factor), DType::F32);
        nest.finish(scale.dtype)
    }

    /// `round(self / scale) + zero_point`, with ties to even, kept within `range`. It has the zero point's type.
    pub fn quantize(&self, scale: &Value, zero_point: &Value, range: (f64, f64)) -> Result<Value> {
        ensure!(scale.is_f32(), InvalidModel, "a scale must be of float32 or float16, not {}", scale.dtype);
        let is_per_tensor = scale.len() == 1 && zero_point.len() == 1;
        match self.joined_parts().filter(|_| is_per_tensor && is_bytes(zero_point.dtype)) {
            // Each part is quantised by the step that computes it, and bytes are joined.
            Some((axis, parts)) => {
                let scale = scale.reshape(&[])?;
                let zero_point = zero_point.reshape(&[])?;
                let quantized = |part: &Value| part.quantize_whole(&scale, &zero_point, range);
                let parts = parts.iter().map(quantized).collect::<Result<Vec<_>>>()?;
                let shape = self.builder.0.borrow().graph[self.view.node].shape.clone();
                let parts: Vec<&Value> = parts.iter().collect();
                let joined = self.builder.compute(Op::Concat { axis }, &parts, zero_point.dtype, &shape)?;
                Ok(joined.viewed(self.layout().clone()))
            }
            None => self.quantize_whole(scale, zero_point, range),
        }
    }

    fn quantize_whole(&self, scale: &Value, zero_point: &Value, range: (f64, f64)) -> Result<Value> {
        if let (Some(scale), Some(number)) = (scale.single_number(), zero_point.single_number())
            && let Some(Dequantized { codes, affine, .. }) = self.dequantized()?
            && affine == Some(Affine { scale, zero_point: number })
            && codes.dtype == zero_point.dtype
            && range == codes.dtype.range()
        {
            return Ok(codes);
        }
        let mut nest = LoopNest::new(&[self, scale, zero_point])?;
        let real = load_float(&mut nest, 0);
        let divisor = nest.load(1);
        let steps = nest.expr.push(Instr::Binary(BinaryOp::Div, real, divisor), DType::F32);
        let steps = nest.expr.push(Instr::Unary(UnaryOp::RoundHalfEven, steps), DType::F32);
        let offset = load_float(&mut nest, 2);
        let code = nest.expr.push(Instr::Binary(BinaryOp::Add, steps, offset), DType::F32);
        let clamp = Activation::Clamp { low: range.0 as f32, high: range.1 as f32 };
        let code = nest.expr.push(Instr::Activate(clamp, code), DType::F32);
        nest.expr.push(Instr::Cast(code), zero_point.dtype);
        nest.finish(zero_point.dtype)
    }

    /// The codes in bytes of uint8, which makes the last axis longer.
    pub fn unpack(&self, packing: Packing) -> Result<Value> {
        ensure!(self.dtype == DType::U8, InvalidModel, "packed codes must be of uint8, not {}", self.dtype);
        let last = self.axis(-1)?;
        if packing.bits == 8 {
            return self.convert(packing.dtype());
        }
        let shift = |code: usize| f64::from(1 << (code * packing.bits)).recip();
        let shifts = self.builder.tabulate(DType::F32, &[packing.per_byte()], shift)?;
        let mut nest = LoopNest::new(&[&self.dense()?.reshape(&[self.len(), 1])?, &shifts])?.ordered(vec![0, 1]);
        nest.input(0);
        nest.input(1);
        nest.expr = packing.unpacking();
        let mut shape = self.shape().to_vec();
        shape[last] *= packing.per_byte();
        nest.finish(packing.dtype())?.reshape(&shape)
    }

    /// How its elements were packed, if they come straight from [`Self::unpack`].
    pub fn packing(&self) -> Option<Packing> {
        Packing::unpacked_by(&self.builder.0.borrow().graph[self.view.node])
    }

    /// The bytes that [`Self::unpack`] made it from, if each row starts a byte of its own.
    pub fn packed_rows(&self) -> Result<Option<Value>> {
        let (Some(packing), Some((&row, outer))) = (self.packing(), self.shape().split_last()) else { return Ok(None) };
        if !self.layout().is_dense() || self.layout().offset != 0 || !row.is_multiple_of(packing.per_byte()) {
            return Ok(None);
        }
        let bytes = self.source(0).at(1, 0)?.slice(0, 0..self.len() / packing.per_byte())?;
        bytes.reshape(&[outer, &[row / packing.per_byte()]].concat()).map(Some)
    }

    /// The least and the greatest element, if it is all of a stored tensor. They are found once for each tensor.
    pub fn stored_bounds(&self) -> Option<(f64, f64)> {
        let state = self.builder.0.borrow();
        let tensor = state.graph[self.view.node].constant()?;
        (self.layout().distinct_len() == tensor.len()).then(|| tensor.bounds())
    }

    /// The codes behind a value that is dequantised per tensor, or a copy of such a one.
    pub(super) fn dequantized(&self) -> Result<Option<Dequantized>> {
        let is_copy = self.builder.0.borrow().graph[self.view.node].copied_view().is_some();
        let map = if is_copy { self.source(0) } else { self.clone() };
        let Some(dequantizer) = map.dequantizer() else { return Ok(None) };
        let stored = map.source(0);
        let scale = map.parameter(dequantizer.scale, DType::F32)?;
        let zero_point = map.parameter(dequantizer.zero_point, stored.dtype)?;
        if scale.layout().distinct_len() != 1 || zero_point.layout().distinct_len() != 1 {
            return Ok(None);
        }
        let mut codes = stored.viewed(map.layout().shifted(stored.layout().offset));
        if is_copy {
            codes = codes.store(codes.dtype)?.viewed(self.layout().clone());
        }
        let single = |value: Value| value.viewed(Layout::dense(&[]).shifted(value.layout().offset));
        Ok(Some(Dequantized {
            codes,
            scale: single(scale),
            zero_point: single(zero_point),
            affine: dequantizer.affine(),
        }))
    }

    fn dequantizer(&self) -> Option<Dequantizer> {
        Dequantizer::of(&self.builder.0.borrow().graph[self.view.node])
    }

    /// An input of the node behind this value, over that node's loops.
    fn source(&self, input: usize) -> Value {
        let view = self.builder.0.borrow().graph[self.view.node].inputs[input].clone();
        self.builder.value_of(view)
    }

    /// A parameter of the map behind this value, over that map's loops.
    fn parameter(&self, parameter: Parameter, dtype: DType) -> Result<Value> {
        match parameter {
            Parameter::Input(input) => Ok(self.source(input)),
            Parameter::Number(number) => self.builder.full(dtype, self.source(0).shape(), f64::from(number)),
        }
    }

    fn single_number(&self) -> Option<f32> {
        self.stored_bounds().filter(|_| self.len() == 1).map(|(number, _)| number as f32)
    }

    /// The axis and the parts, if this is all of a concatenation with a dequantised part.
    fn joined_parts(&self) -> Option<(usize, Vec<Value>)> {
        let state = self.builder.0.borrow();
        let node = &state.graph[self.view.node];
        let Op::Concat { axis } = node.op else { return None };
        let has_codes = node.inputs.iter().any(|part| Dequantizer::of(&state.graph[part.node]).is_some());
        (has_codes && self.len() == node.len())
            .then(|| (axis, (0..node.inputs.len()).map(|part| self.source(part)).collect()))
    }

    /// The value in a buffer that it fills, in its own order of axes.
    fn without_gaps(&self) -> Result<Value> {
        if self.layout().permuted(&self.layout().memory_order()).is_dense() {
            return Ok(self.clone());
        }
        let mut nest = LoopNest::new(&[self])?;
        nest.load(0);
        nest.finish(self.dtype)
    }
}

impl Builder {
    fn value_of(&self, view: View) -> Value {
        let dtype = self.0.borrow().graph[view.node].dtype;
        Value::new(self, view, dtype)
    }
}
