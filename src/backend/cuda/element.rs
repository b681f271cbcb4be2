//! The types in which the device stores tensors.

use crate::graph::DType;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Element {
    Plain(DType),
    /// Brain float, which no graph has.
    BFloat16,
}

impl Element {
    pub const FLOAT: Self = Self::Plain(DType::F32);
    pub const HALF: Self = Self::Plain(DType::F16);

    pub fn size(self) -> usize {
        match self {
            Self::Plain(dtype) => dtype.size(),
            Self::BFloat16 => 2,
        }
    }

    pub fn is_code(self) -> bool {
        matches!(self, Self::Plain(DType::U8 | DType::I8))
    }

    /// How many fill the 16 bytes that a thread can move at once.
    pub fn per_vector(self) -> usize {
        16 / self.size()
    }

    /// The name of so many of them as one element: of one, or of four codes.
    pub fn name_in_words(self, count: usize) -> String {
        if count == 1 { self.name().into() } else { format!("Quad<{}>", self.name()) }
    }

    /// Its name in the kernels.
    pub fn name(self) -> &'static str {
        match self {
            Self::Plain(DType::F16) => "Half",
            Self::Plain(DType::Bool) => "Boolean",
            Self::Plain(dtype) => register_type(dtype),
            Self::BFloat16 => "BFloat16",
        }
    }
}

/// The kernels' name for the type that values of `dtype` are computed in.
pub fn register_type(dtype: DType) -> &'static str {
    match dtype {
        DType::F32 | DType::F16 => "float",
        DType::F64 => "double",
        DType::U8 | DType::Bool => "u8",
        DType::I8 => "i8",
        DType::I32 => "i32",
        DType::I64 => "i64",
    }
}
