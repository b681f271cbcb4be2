//! Four lanes in plain Rust, which the compiler maps to whatever vectors the target always has.

use super::{Isa, Vector};

#[derive(Clone, Copy, Debug)]
pub struct Portable;

#[derive(Clone, Copy)]
pub struct Lanes(pub(super) [f32; 4]);

impl Isa for Portable {
    type Vector = Lanes;
    const LANES: usize = 4;
    const IS_TUNED: bool = false;

    #[inline(never)]
    fn enter<R>(self, body: impl FnOnce() -> R) -> R {
        body()
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Lanes {
        Lanes([value; 4])
    }

    #[inline(always)]
    unsafe fn load(self, source: *const f32) -> Lanes {
        // SAFETY: the caller vouches for the memory.
        Lanes(unsafe { source.cast::<[f32; 4]>().read() })
    }
}

impl Lanes {
    #[inline(always)]
    fn zip<T>(self, other: Self, lane: impl Fn(f32, f32) -> T) -> [T; 4] {
        let a = self.0;
        let b = other.0;
        [lane(a[0], b[0]), lane(a[1], b[1]), lane(a[2], b[2]), lane(a[3], b[3])]
    }

    #[inline(always)]
    fn map(self, lane: impl Fn(f32) -> f32) -> Self {
        Self(self.zip(self, |a, _| lane(a)))
    }
}

macro_rules! lanewise_operators {
    ($($operator:ident $method:ident $lane:expr),+) => {$(
        impl std::ops::$operator for Lanes {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                Self(self.zip(other, $lane))
            }
        }
    )+};
}
lanewise_operators!(Add add |a, b| a + b, Sub sub |a, b| a - b, Mul mul |a, b| a * b, Div div |a, b| a / b,
    BitAnd bitand |a, b| f32::from_bits(a.to_bits() & b.to_bits()),
    BitOr bitor |a, b| f32::from_bits(a.to_bits() | b.to_bits()),
    BitXor bitxor |a, b| f32::from_bits(a.to_bits() ^ b.to_bits()));

macro_rules! inlined {
    ($($method:item)+) => { $(#[inline(always)] $method)+ };
}

impl Vector for Lanes {
    type Mask = [bool; 4];

    #[inline(always)]
    unsafe fn store(self, target: *mut f32) {
        // SAFETY: the caller vouches for the memory.
        unsafe { target.cast::<[f32; 4]>().write(self.0) }
    }

    inlined! {
        fn constant(self, value: f32) -> Self { Self([value; 4]) }
        fn mul_add(self, factor: Self, addend: Self) -> Self { self * factor + addend }
        fn at_least(self, bound: Self) -> Self { Self(self.zip(bound, |a, b| if b > a { b } else { a })) }
        fn at_most(self, bound: Self) -> Self { Self(self.zip(bound, |a, b| if b < a { b } else { a })) }
        fn sqrt(self) -> Self { self.map(f32::sqrt) }
        fn floor(self) -> Self { self.map(f32::floor) }
        fn ceil(self) -> Self { self.map(f32::ceil) }
        fn trunc(self) -> Self { self.map(f32::trunc) }
        fn round_half_even(self) -> Self { self.map(f32::round_ties_even) }
        fn bits_to_exponent(self) -> Self { self.map(|a| f32::from_bits(a.to_bits() << 23)) }
        fn exponent_to_bits(self) -> Self { self.map(|a| f32::from_bits(a.to_bits() >> 23)) }
        fn less(self, other: Self) -> [bool; 4] { self.zip(other, |a, b| a < b) }
        fn less_equal(self, other: Self) -> [bool; 4] { self.zip(other, |a, b| a <= b) }
        fn equal(self, other: Self) -> [bool; 4] { self.zip(other, |a, b| a == b) }
        fn select(mask: [bool; 4], if_true: Self, if_false: Self) -> Self {
            let lane = |i: usize| if mask[i] { if_true.0[i] } else { if_false.0[i] };
            Self([lane(0), lane(1), lane(2), lane(3)])
        }
        fn sum(self) -> f32 { (self.0[0] + self.0[2]) + (self.0[1] + self.0[3]) }
        fn greatest(self) -> f32 { self.0[0].max(self.0[2]).max(self.0[1].max(self.0[3])) }
    }
}
