//! Quantisation: real numbers kept as small integers, called codes, with `real = scale * (code - zero point)`.
//!
//! Quantising, dequantising and unpacking are ordinary maps. The functions here read those maps back, so that the
//! builder and the optimiser can put [`QuantizedConv`] in the place of a float convolution between them.

use super::{Activation, BinaryOp, Conv, DType, Expr, Instr, Layout, Map, Node, Op, Reg, Scalar, UnaryOp};

/// A convolution whose weights stay codes. Its inputs have the positions that the constants below name.
///
/// Each sum is over `(pixel - image zero point) * (code - zero point) * scale`, and padding adds nothing. It is exact
/// where the images are codes too. An int32 node holds just that, with scales of 1. In any other, the sum is multiplied
/// by its filter's image scale and goes through the epilogue, with `rounding` before the residual and `output` last.
#[derive(Clone, Debug)]
pub struct QuantizedConv {
    pub conv: Conv,
    /// `[filters, kernel h, kernel w, c / groups]`
    pub codes: Codes,
    /// `[filters, blocks]`, of the weights' type.
    pub zero_points: Codes,
    /// The channels that share a scale and a zero point: all of them, or else a multiple of [`Self::BLOCK_UNIT`].
    pub block: usize,
    /// Whether float images may be rounded to 8 bits, with a scale for each few channels of each pixel.
    pub may_round_images: bool,
    /// Quantises and dequantises again, as a model does between a convolution and the sum that follows it.
    pub rounding: Option<Quantizer>,
    /// What a residual's elements stand for.
    pub residual: Affine,
    /// Present exactly if the node is of uint8 or int8.
    pub output: Option<Quantizer>,
}

impl QuantizedConv {
    /// Dense `[n, h, w, c]`. Of uint8 or int8 if there is one block; of float32 if the window is a point and there is
    /// one group.
    pub const IMAGES: usize = 0;
    /// The constant bytes that `codes` lie in.
    pub const CODES: usize = 1;
    /// Constant floats `[filters, blocks]`.
    pub const SCALES: usize = 2;
    /// The constant bytes that `zero_points` lie in.
    pub const ZERO_POINTS: usize = 3;
    /// Float32 `[filters]`.
    pub const IMAGE_SCALES: usize = 4;
    /// One element of the images' type; 0 for floats.
    pub const IMAGE_ZERO_POINT: usize = 5;
    /// Optional. Dense, as long as the result, and of float32, uint8 or int8.
    pub const RESIDUAL: usize = 6;

    pub const BLOCK_UNIT: usize = 16;
    /// No sum of so many products of two codes overflows an int32.
    pub const MOST_INTEGER_DEPTH: usize = 32_768;
}

/// How integers of 8 bits or fewer lie in bytes: the first in the lowest bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Packing {
    /// 2, 4 or 8.
    pub bits: usize,
    pub signed: bool,
}

impl Packing {
    pub fn per_byte(self) -> usize {
        8 / self.bits
    }

    /// The type that holds one unpacked.
    pub fn dtype(self) -> DType {
        if self.signed { DType::I8 } else { DType::U8 }
    }

    /// The least and the greatest code.
    pub fn range(self) -> (i32, i32) {
        let low = if self.signed { -(1 << (self.bits - 1)) } else { 0 };
        (low, low + (1 << self.bits) - 1)
    }

    pub fn read(self, bytes: &[u8], position: usize) -> i32 {
        i32::from(self.read_unsigned(bytes, position)) + self.range().0
    }

    /// How far a code lies above the least one.
    #[inline(always)]
    pub fn read_unsigned(self, bytes: &[u8], position: usize) -> u8 {
        let bit = position * self.bits;
        let code = (bytes[bit / 8] >> (bit % 8)) & (u8::MAX >> (8 - self.bits));
        code ^ (u8::from(self.signed) << (self.bits - 1))
    }

    /// The map that takes one code out of a byte, its first input. The second is 2 to the minus the code's lowest bit.
    pub(super) fn unpacking(self) -> Expr {
        let count = f64::from(1 << self.bits);
        let low = f64::from(self.range().0);
        let mut expr = Expr::default();
        let byte = expr.push(Instr::Load(0), DType::U8);
        let byte = expr.push(Instr::Cast(byte), DType::F32);
        let shift = expr.push(Instr::Load(1), DType::F32);
        let shifted = expr.push(Instr::Binary(BinaryOp::Mul, byte, shift), DType::F32);
        let shifted = expr.push(Instr::Unary(UnaryOp::Floor, shifted), DType::F32);
        let above_least = with_number(&mut expr, BinaryOp::Sub, shifted, low);
        let laps = with_number(&mut expr, BinaryOp::Mul, above_least, count.recip());
        let laps = expr.push(Instr::Unary(UnaryOp::Floor, laps), DType::F32);
        let excess = with_number(&mut expr, BinaryOp::Mul, laps, count);
        let code = expr.push(Instr::Binary(BinaryOp::Sub, shifted, excess), DType::F32);
        expr.push(Instr::Cast(code), self.dtype());
        expr
    }

    /// The packing that a node unpacks, if that is what it does.
    pub(super) fn unpacked_by(node: &Node) -> Option<Self> {
        let (expr, &[_, per_byte @ (2 | 4)]) = (elementwise(node)?, &node.shape[..]) else { return None };
        let packing = Self { bits: 8 / per_byte, signed: node.dtype == DType::I8 };
        (*expr == packing.unpacking()).then_some(packing)
    }
}

fn with_number(expr: &mut Expr, op: BinaryOp, left: Reg, number: f64) -> Reg {
    let right = expr.push(Instr::Const(Scalar::Float(number)), DType::F32);
    expr.push(Instr::Binary(op, left, right), DType::F32)
}

/// A tensor of codes within some bytes. The layout counts codes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Codes {
    pub packing: Packing,
    pub layout: Layout,
}

/// What the codes of one tensor stand for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Affine {
    pub scale: f32,
    pub zero_point: f32,
}

impl Affine {
    pub const IDENTITY: Self = Self { scale: 1.0, zero_point: 0.0 };

    pub fn real(self, code: f64) -> f64 {
        (code - f64::from(self.zero_point)) * f64::from(self.scale)
    }
}

/// Rounds to the nearest code, ties to even, between `low` and `high`. The scale is positive and finite.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Quantizer {
    pub affine: Affine,
    pub low: f32,
    pub high: f32,
}

impl Quantizer {
    pub fn code(self, real: f64) -> f32 {
        let steps = (real as f32 / self.affine.scale).round_ties_even();
        (steps + self.affine.zero_point).clamp(self.low, self.high)
    }

    /// What a map does to its one input, if it quantises that to bytes by constants.
    pub fn of(node: &Node) -> Option<Self> {
        let expr = elementwise(node).filter(|_| is_bytes(node.dtype))?;
        let (Instr::Cast(clamped), _) = *expr.code.last()? else { return None };
        let Instr::Activate(Activation::Clamp { low, high }, code) = expr.code[clamped].0 else { return None };
        let (rounded, zero_point) = peel(expr, code, BinaryOp::Add, 0.0)?;
        let Instr::Unary(UnaryOp::RoundHalfEven, steps) = expr.code[rounded].0 else { return None };
        let (real, scale) = peel(expr, steps, BinaryOp::Div, 1.0)?;
        let affine = Affine { scale: scale.number()?, zero_point: zero_point.number()? };
        let (least, greatest) = node.dtype.range();
        let is_valid = affine.scale.is_normal()
            && affine.scale > 0.0
            && [low, high, affine.zero_point]
                .iter()
                .all(|&x| x.fract() == 0.0 && (least..=greatest).contains(&x.into()));
        (is_valid && expr.code[real] == (Instr::Load(0), DType::F32)).then_some(Self { affine, low, high })
    }
}

/// A scale or a zero point in a map.
#[derive(Clone, Copy, Debug)]
pub enum Parameter {
    Number(f32),
    /// The input with this index.
    Input(usize),
}

impl Parameter {
    fn number(self) -> Option<f32> {
        if let Self::Number(number) = self { Some(number) } else { None }
    }
}

/// A map that dequantises its first input, which is dense and of uint8 or int8.
#[derive(Clone, Copy, Debug)]
pub struct Dequantizer {
    pub scale: Parameter,
    /// Of the codes' type.
    pub zero_point: Parameter,
}

impl Dequantizer {
    pub fn of(node: &Node) -> Option<Self> {
        let expr = elementwise(node).filter(|_| node.dtype == DType::F32)?;
        let (steps, scale) = peel(expr, expr.code.len() - 1, BinaryOp::Mul, 1.0)?;
        let (code, zero_point) = peel(expr, steps, BinaryOp::Sub, 0.0)?;
        let Instr::Cast(stored) = expr.code[code].0 else { return None };
        let (instr, dtype) = expr.code[stored];
        (instr == Instr::Load(0) && is_bytes(dtype) && node.inputs[0].layout.is_dense())
            .then_some(Self { scale, zero_point })
    }

    /// Its scale and zero point, if they are numbers.
    pub fn affine(self) -> Option<Affine> {
        Some(Affine { scale: self.scale.number()?, zero_point: self.zero_point.number()? })
    }
}

/// Whether tensors of this type can hold codes of 8 bits.
pub fn is_bytes(dtype: DType) -> bool {
    matches!(dtype, DType::U8 | DType::I8)
}

fn elementwise(node: &Node) -> Option<&Expr> {
    if let Op::Map(Map { expr, reduction: None }) = &node.op { Some(expr) } else { None }
}

/// The operands of `op` in a register. The optimiser drops an operation with its `neutral` operand, so any other
/// instruction counts as that.
fn peel(expr: &Expr, register: Reg, op: BinaryOp, neutral: f32) -> Option<(Reg, Parameter)> {
    match expr.code[register].0 {
        Instr::Binary(found, left, right) if found == op => {
            let right = if let Instr::Cast(stored) = expr.code[right].0 { stored } else { right };
            match expr.code[right].0 {
                Instr::Const(number) => Some((left, Parameter::Number(number.as_f64() as f32))),
                Instr::Load(input) => Some((left, Parameter::Input(input))),
                _ => None,
            }
        }
        _ => Some((register, Parameter::Number(neutral))),
    }
}
