//! Element types and single values.

use std::fmt;
use std::hash::{Hash, Hasher};

use half::f16;

/// The type of a tensor's elements. The numbers are MXNet's type flags.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum DType {
    /// 32-bit float.
    F32 = 0,
    /// 64-bit float.
    F64 = 1,
    /// IEEE 16-bit float.
    F16 = 2,
    /// Unsigned 8-bit integer.
    U8 = 3,
    /// Signed 32-bit integer.
    I32 = 4,
    /// Signed 8-bit integer.
    I8 = 5,
    /// Signed 64-bit integer.
    I64 = 6,
    /// One byte: zero is false, anything else true.
    Bool = 7,
}

impl DType {
    /// Every type, in the order of its flag.
    pub const ALL: [Self; 8] = [Self::F32, Self::F64, Self::F16, Self::U8, Self::I32, Self::I8, Self::I64, Self::Bool];

    /// The type with this MXNet type flag.
    pub fn from_flag(flag: i32) -> Option<Self> {
        Self::ALL.get(usize::try_from(flag).ok()?).copied()
    }

    /// The type with this NumPy name.
    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|dtype| dtype.name() == name)
    }

    /// The MXNet type flag.
    pub fn flag(self) -> i32 {
        self as i32
    }

    /// The NumPy name.
    pub fn name(self) -> &'static str {
        ["float32", "float64", "float16", "uint8", "int32", "int8", "int64", "bool"][self as usize]
    }

    /// Bytes of one element.
    pub fn size(self) -> usize {
        [4, 8, 2, 1, 4, 1, 8, 1][self as usize]
    }

    /// Whether this is a floating-point type.
    pub fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::F64 | Self::F16)
    }

    /// The least and the greatest value. They are infinite for floats and for int64, to which infinity converts.
    pub fn range(self) -> (f64, f64) {
        match self {
            Self::Bool => (0.0, 1.0),
            Self::U8 => (0.0, 255.0),
            Self::I8 => (-128.0, 127.0),
            Self::I32 => (i32::MIN.into(), i32::MAX.into()),
            _ => (f64::NEG_INFINITY, f64::INFINITY),
        }
    }

    /// The type that arithmetic on this one is done in: float16 is only ever a storage format.
    pub fn widened(self) -> Self {
        if self == Self::F16 { Self::F32 } else { self }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// One element of any type. Booleans are the integers 0 and 1.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scalar {
    Float(f64),
    Int(i64),
}

/// By its bits, which tells 0 from -0.
impl Hash for Scalar {
    fn hash<H: Hasher>(&self, state: &mut H) {
        match *self {
            Self::Float(number) => (true, number.to_bits()).hash(state),
            Self::Int(number) => (false, number).hash(state),
        }
    }
}

impl Scalar {
    pub fn as_f64(self) -> f64 {
        match self {
            Self::Float(x) => x,
            Self::Int(x) => x as f64,
        }
    }

    /// Truncates and saturates; NaN gives 0.
    pub fn as_i64(self) -> i64 {
        match self {
            Self::Float(x) => x as i64,
            Self::Int(x) => x,
        }
    }

    pub fn is_true(self) -> bool {
        self.as_f64() != 0.0
    }

    /// The meaning of every conversion: floats round to nearest, integers go through [`Self::as_i64`] and then wrap.
    #[must_use]
    pub fn cast(self, dtype: DType) -> Self {
        match dtype {
            DType::F64 => Self::Float(self.as_f64()),
            DType::F32 => Self::Float(self.as_f64() as f32 as f64),
            DType::F16 => Self::Float(f16::from_f32(self.as_f64() as f32).to_f64()),
            DType::I64 => Self::Int(self.as_i64()),
            DType::I32 => Self::Int((self.as_i64() as i32).into()),
            DType::I8 => Self::Int((self.as_i64() as i8).into()),
            DType::U8 => Self::Int((self.as_i64() as u8).into()),
            DType::Bool => Self::Int(self.is_true().into()),
        }
    }

    /// Element `index` of a buffer of `dtype`.
    pub fn read(dtype: DType, bytes: &[u8], index: usize) -> Self {
        use bytemuck::pod_read_unaligned as read;
        let bytes = &bytes[index * dtype.size()..][..dtype.size()];
        match dtype {
            DType::F32 => Self::Float(read::<f32>(bytes).into()),
            DType::F64 => Self::Float(read(bytes)),
            DType::F16 => Self::Float(read::<f16>(bytes).into()),
            DType::I64 => Self::Int(read(bytes)),
            DType::I32 => Self::Int(read::<i32>(bytes).into()),
            DType::I8 => Self::Int(read::<i8>(bytes).into()),
            DType::U8 => Self::Int(bytes[0].into()),
            DType::Bool => Self::Int((bytes[0] != 0).into()),
        }
    }

    /// Converts to `dtype` and stores as element `index` of a buffer of that type.
    pub fn write(self, dtype: DType, bytes: &mut [u8], index: usize) {
        let bytes = &mut bytes[index * dtype.size()..][..dtype.size()];
        match dtype {
            DType::F32 => bytes.copy_from_slice(&(self.as_f64() as f32).to_ne_bytes()),
            DType::F64 => bytes.copy_from_slice(&self.as_f64().to_ne_bytes()),
            DType::F16 => bytes.copy_from_slice(&f16::from_f32(self.as_f64() as f32).to_ne_bytes()),
            DType::I64 => bytes.copy_from_slice(&self.as_i64().to_ne_bytes()),
            DType::I32 => bytes.copy_from_slice(&(self.as_i64() as i32).to_ne_bytes()),
            DType::I8 | DType::U8 => bytes[0] = self.as_i64() as u8,
            DType::Bool => bytes[0] = self.is_true().into(),
        }
    }
}

impl From<f64> for Scalar {
    fn from(value: f64) -> Self {
        Self::Float(value)
    }
}

impl From<i64> for Scalar {
    fn from(value: i64) -> Self {
        Self::Int(value)
    }
}

/// A Rust type that is the element of a tensor.
pub trait Element: bytemuck::Pod + Send + Sync {
    const DTYPE: DType;
}

macro_rules! elements {
    ($($rust:ty => $dtype:ident),*) => { $(impl Element for $rust { const DTYPE: DType = DType::$dtype; })* };
}
elements!(f32 => F32, f64 => F64, f16 => F16, u8 => U8, i32 => I32, i8 => I8, i64 => I64);
