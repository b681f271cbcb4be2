//! Small codes in a stream of bits, lowest first. A group of codes is stored as the number whose digits they are.

use super::Lowering::One;
use super::Table;
use super::indexing::checked_from_zero;
use crate::Result;
use crate::graph::{DType, PadMode, Value};
use crate::import::onnx::call::Call;
use crate::import::onnx::tensors::sizes;

pub const OPERATORS: Table = &[("Pack", One(pack)), ("Unpack", One(unpack))];

/// Numbers of `count` digits, the lowest first.
#[derive(Clone, Copy)]
struct Digits {
    radix: i64,
    count: usize,
}

const BYTE: Digits = Digits { radix: 2, count: 8 };

impl Digits {
    /// How the attributes group codes.
    fn of(call: &Call) -> Result<Self> {
        let digits = match (call.attribute::<usize>("bits")?, call.attribute("radix")?, call.attribute("group_size")?) {
            (Some(bits @ 1..=8), None, None) => Some(Self { radix: 1 << bits, count: 1 }),
            (None, Some(radix @ 2..=256), Some(count @ 1..=63)) => Some(Self { radix, count }),
            _ => None,
        };
        let digits = digits.filter(|digits| digits.radix.checked_pow(digits.count as u32).is_some());
        digits.ok_or_else(|| {
            error!(InvalidModel, "it needs 'bits' of 1 to 8, or a 'radix' and 'group_size' within int64")
        })
    }

    fn limit(self) -> i64 {
        self.radix.pow(self.count as u32)
    }

    /// The same numbers in bits.
    fn binary(self) -> Self {
        Self { radix: 2, count: (self.limit() - 1).ilog2() as usize + 1 }
    }

    fn place_values(self, like: &Value) -> Result<Value> {
        like.builder().tabulate(DType::I64, &[self.count], |place| self.radix.pow(place as u32))
    }

    /// Each number along the last axis becomes its digits.
    fn spell(self, numbers: &Value) -> Result<Value> {
        let rank = numbers.rank();
        let digits = numbers.unsqueeze(rank)?.div(self.place_values(numbers)?)?.floor_mod(self.radix)?;
        digits.merge_axes(rank - 1..rank + 1)
    }

    /// Undoes [`Self::spell`]. Zeros complete the last number.
    fn read(self, digits: &Value) -> Result<Value> {
        let last = digits.rank() - 1;
        let len = digits.size(last)?;
        let count = len.div_ceil(self.count);
        let mut widths = vec![(0, 0); digits.rank()];
        widths[last].1 = (count * self.count - len) as i64;
        let whole = digits.pad(&widths, PadMode::ZEROS)?.reshape_axes(last..last + 1, &[count, self.count])?;
        whole.mul(self.place_values(digits)?)?.sum(&[last + 1], false)
    }
}

fn pack(call: &Call) -> Result<Value> {
    let group = Digits::of(call)?;
    let storage = call.dtype("output_type")?.unwrap_or(DType::U8);
    ensure!(storage == DType::U8, InvalidModel, "it cannot pack into {storage}");
    let x = call.input(0)?;
    let axis = call.axis(x, -1)?;
    let last = x.rank() - 1;
    let codes = checked_from_zero(call, &x.move_axis(axis, last)?, group.radix as usize, "a code")?;
    BYTE.read(&group.binary().spell(&group.read(&codes)?)?)?.convert(DType::U8)?.move_axis(last, axis)
}

fn unpack(call: &Call) -> Result<Value> {
    let group = Digits::of(call)?;
    let x = call.input(0)?;
    let axis = call.axis(x, -1)?;
    let last = x.rank() - 1;
    let count = sizes(&[call.required_scalar(1, "count")?.as_i64()])?[0];
    let bit_count = count.div_ceil(group.count).saturating_mul(group.binary().count);
    let fits = x.dtype() == DType::U8 && x.size(axis)? == bit_count.div_ceil(BYTE.count);
    ensure!(fits, InvalidModel, "{x:?} does not hold {count} codes along axis {axis}");
    let bits = BYTE.spell(&x.move_axis(axis, last)?.convert(DType::I64)?)?.slice(last, 0..bit_count)?;
    let numbers = group.binary().read(&bits)?;
    call.forbid(&numbers.greater_equal(group.limit())?, "a group of codes is out of range")?;
    group.spell(&numbers)?.slice(last, 0..count)?.convert(DType::U8)?.move_axis(last, axis)
}
