//! Words in plain Rust.

use std::array::from_fn;

use super::{Dot, IntegerIsa, Operands};
use crate::backend::cpu::simd::portable::{Lanes, Portable};

type Words = [i32; 4];

impl IntegerIsa for Portable {
    type Words = Words;

    #[inline(always)]
    fn splat_word(self, word: i32) -> Words {
        [word; 4]
    }

    #[inline(always)]
    fn add_words(self, a: Words, b: Words) -> Words {
        from_fn(|lane| a[lane].wrapping_add(b[lane]))
    }

    #[inline(always)]
    fn multiply_words(self, a: Words, b: Words) -> Words {
        from_fn(|lane| a[lane].wrapping_mul(b[lane]))
    }

    #[inline(always)]
    fn and_words(self, a: Words, b: Words) -> Words {
        from_fn(|lane| a[lane] & b[lane])
    }

    #[inline(always)]
    fn xor_words(self, a: Words, b: Words) -> Words {
        from_fn(|lane| a[lane] ^ b[lane])
    }

    #[inline(always)]
    fn drop_nibble(self, words: Words) -> Words {
        words.map(|word| (word.cast_unsigned() >> 4).cast_signed())
    }

    #[inline(always)]
    fn to_floats(self, words: Words) -> Lanes {
        Lanes(words.map(|word| word as f32))
    }

    #[inline(always)]
    fn to_words(self, floats: Lanes) -> Words {
        floats.0.map(|float| float.round_ties_even() as i32)
    }

    #[inline(always)]
    unsafe fn load_words(self, source: *const i32) -> Words {
        // SAFETY: the caller vouches for the memory.
        unsafe { source.cast::<Words>().read_unaligned() }
    }

    #[inline(always)]
    unsafe fn store_words(self, words: Words, target: *mut i32) {
        // SAFETY: the caller vouches for the memory.
        unsafe { target.cast::<Words>().write_unaligned(words) }
    }

    #[inline(always)]
    unsafe fn load_bytes(self, source: *const u8) -> Words {
        // SAFETY: the caller vouches for the memory.
        unsafe { source.cast::<[u8; 4]>().read() }.map(i32::from)
    }

    #[inline(always)]
    unsafe fn store_bytes(self, words: Words, target: *mut u8) {
        // SAFETY: the caller vouches for the memory.
        unsafe { target.cast::<[u8; 4]>().write(words.map(|word| word as u8)) }
    }
}

impl Dot for Portable {
    type Isa = Self;
    const OPERANDS: Operands = Operands::Signed;
    const HAS_MANY_REGISTERS: bool = false;

    #[inline(always)]
    fn isa(self) -> Self {
        self
    }

    #[inline(always)]
    fn add_products(self, sums: Words, first: Words, second: Words) -> Words {
        let byte = |word: i32, index: usize| word << (24 - 8 * index) >> 24;
        let product = |lane: usize, index: usize| byte(first[lane], index) * byte(second[lane], index);
        from_fn(|lane| {
            sums[lane].wrapping_add(product(lane, 0) + product(lane, 1) + product(lane, 2) + product(lane, 3))
        })
    }
}
