//! The element-wise programs that [`Map`](super::Map) runs. `eval::scalar` gives each operation its exact meaning.

use std::hash::{Hash, Hasher};

use super::{DType, Scalar};

/// The index of an earlier instruction, standing for its result.
pub type Reg = usize;

/// Only `Neg`, `Abs` and `Sign` apply to integers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum UnaryOp {
    Neg,
    Abs,
    /// -1, 0 or 1; NaN gives 0.
    Sign,
    Floor,
    Ceil,
    Trunc,
    RoundHalfEven,
    RoundHalfAway,
    Sqrt,
    Cbrt,
    Exp,
    Expm1,
    Log,
    Log1p,
    Sin,
    Cos,
    Tan,
    Asin,
    Acos,
    Atan,
    Sinh,
    Cosh,
    Asinh,
    Acosh,
    Atanh,
    Erf,
    ErfInv,
    Gamma,
    LogGamma,
}

/// Both operands have one type. Integers wrap, and dividing one by zero gives 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum BinaryOp {
    Add,
    Sub,
    Mul,
    /// Integers round toward zero.
    Div,
    /// The remainder with the sign of the dividend, as C's `fmod` and `%`.
    Rem,
    /// Floats only.
    Pow,
    /// NaN if either operand is. On booleans this is "or".
    Max,
    /// NaN if either operand is. On booleans this is "and".
    Min,
    /// Floats only.
    Atan2,
    /// Floats only.
    Hypot,
    /// The left operand where it is positive, else the product. Floats only.
    PRelu,
    Equal,
    NotEqual,
    Less,
    LessEqual,
}

impl BinaryOp {
    /// Whether the result is a boolean.
    pub fn is_comparison(self) -> bool {
        matches!(self, Self::Equal | Self::NotEqual | Self::Less | Self::LessEqual)
    }
}

/// The functions on floats that a convolution can apply before it stores. Each passes NaN on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    /// `low <= high`; either may be infinite.
    Clamp {
        low: f32,
        high: f32,
    },
    LeakyRelu {
        slope: f32,
    },
    Sigmoid,
    Tanh,
    /// `x * sigmoid(slope * x)`: SiLU at a slope of 1, and CLIP's QuickGELU at 1.702.
    Swish {
        slope: f32,
    },
    /// `x * clamp(x / 6 + 0.5, 0, 1)`
    HardSwish,
    /// `x / 2 * (1 + erf(x / sqrt(2)))`
    Gelu,
    /// `x / 2 * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x^3)))`
    GeluTanh,
}

/// By the bits of its numbers, which tells 0 from -0.
impl Hash for Activation {
    fn hash<H: Hasher>(&self, state: &mut H) {
        let numbers = match *self {
            Self::Clamp { low, high } => [low, high],
            Self::LeakyRelu { slope } | Self::Swish { slope } => [slope, 0.0],
            _ => [0.0; 2],
        };
        (std::mem::discriminant(self), numbers.map(f32::to_bits)).hash(state);
    }
}

impl Activation {
    pub const RELU: Self = Self::Clamp { low: 0.0, high: f32::INFINITY };
    pub const SILU: Self = Self::Swish { slope: 1.0 };
}

#[derive(Clone, Copy, Debug, PartialEq, Hash)]
pub enum Instr {
    /// The current element of the node's input with this index.
    Load(usize),
    /// The element `offset` (an int64) positions after the input's current one, clamped to the buffer of the input's
    /// node, so that no data can make it read elsewhere.
    Gather {
        input: usize,
        offset: Reg,
    },
    Const(Scalar),
    /// Converts to the instruction's type, as [`Scalar::cast`] does.
    Cast(Reg),
    /// Rounds a float32 to the nearest float16 value.
    RoundToF16(Reg),
    Unary(UnaryOp, Reg),
    Binary(BinaryOp, Reg, Reg),
    Activate(Activation, Reg),
    /// The second register where the first, a boolean, is true, else the third.
    Select(Reg, Reg, Reg),
}

impl Instr {
    /// The registers that it reads.
    pub fn operands(&self) -> impl Iterator<Item = Reg> + use<> {
        let (registers, count) = match *self {
            Self::Load(_) | Self::Const(_) => ([0; 3], 0),
            Self::Gather { offset: a, .. }
            | Self::Cast(a)
            | Self::RoundToF16(a)
            | Self::Unary(_, a)
            | Self::Activate(_, a) => ([a, 0, 0], 1),
            Self::Binary(_, a, b) => ([a, b, 0], 2),
            Self::Select(a, b, c) => ([a, b, c], 3),
        };
        registers.into_iter().take(count)
    }

    /// The same instruction on other registers and inputs.
    #[must_use]
    pub fn renumbered(self, register: impl Fn(Reg) -> Reg, mut input: impl FnMut(usize) -> usize) -> Self {
        match self {
            Self::Load(index) => Self::Load(input(index)),
            Self::Gather { input: index, offset } => Self::Gather { input: input(index), offset: register(offset) },
            Self::Const(_) => self,
            Self::Cast(a) => Self::Cast(register(a)),
            Self::RoundToF16(a) => Self::RoundToF16(register(a)),
            Self::Unary(op, a) => Self::Unary(op, register(a)),
            Self::Binary(op, a, b) => Self::Binary(op, register(a), register(b)),
            Self::Activate(activation, a) => Self::Activate(activation, register(a)),
            Self::Select(a, b, c) => Self::Select(register(a), register(b), register(c)),
        }
    }
}

/// Instructions with the types of their results; the last one is the expression's value.
/// No result is float16: loads widen it, and a node of that type rounds when it stores.
#[derive(Clone, Debug, Default, PartialEq, Hash)]
pub struct Expr {
    pub code: Vec<(Instr, DType)>,
}

impl Expr {
    pub fn push(&mut self, instr: Instr, dtype: DType) -> Reg {
        self.code.push((instr, dtype.widened()));
        self.code.len() - 1
    }

    /// The type of the expression's value.
    pub fn dtype(&self) -> DType {
        self.code[self.code.len() - 1].1
    }

    /// Whether the input with this index is read at computed positions.
    pub fn gathers(&self, index: usize) -> bool {
        self.code.iter().any(|(instr, _)| matches!(instr, Instr::Gather { input, .. } if *input == index))
    }
}
