//! Sequences and optional values, which leave nothing to run but the tensors in them.

use super::Lowering::{Items, One};
use super::Table;
use crate::Result;
use crate::graph::{DType, Scalar, Value};
use crate::import::limits;
use crate::import::onnx::call::Call;
use crate::import::onnx::tensors::sizes;
use crate::import::script::{Item, Sequence};

pub const OPERATORS: Table = &[
    ("ConcatFromSequence", One(concat_from_sequence)),
    ("Optional", Items(optional)),
    ("OptionalGetElement", Items(optional_element)),
    ("OptionalHasElement", One(has_element)),
    ("SequenceAt", One(|call| Ok(call.sequence(0)?[position(call, 1, 0)?].clone()))),
    ("SequenceConstruct", Items(|call| sequence(call.inputs()?))),
    ("SequenceEmpty", Items(|call| call.dtype("dtype").and_then(|_| sequence(Vec::new())))),
    ("SequenceErase", Items(erase)),
    ("SequenceInsert", Items(insert)),
    ("SequenceLength", One(|call| call.builder.full(DType::I64, &[], call.sequence(0)?.len() as i64))),
    ("SplitToSequence", Items(split_to_sequence)),
];

fn optional(call: &Call) -> Result<Vec<Item>> {
    call.ignore(&["type"]);
    Ok(vec![call.item(0).clone()])
}

fn has_element(call: &Call) -> Result<Value> {
    call.builder.full(DType::Bool, &[], i64::from(!matches!(call.item(0), Item::Absent)))
}

fn optional_element(call: &Call) -> Result<Vec<Item>> {
    ensure!(!matches!(call.item(0), Item::Absent), InvalidModel, "its input is absent");
    Ok(vec![call.item(0).clone()])
}

fn expect_short(len: usize) -> Result<()> {
    let most = limits::ONNX_SEQUENCE;
    ensure!(len <= most, LimitExceeded, "a sequence of {len} tensors is over the limit of {most}");
    Ok(())
}

fn sequence(values: Vec<Value>) -> Result<Vec<Item>> {
    expect_short(values.len())?;
    Ok(vec![Item::sequence(values)])
}

/// A position in the sequence, by default its last; `beyond` more are allowed past its end.
fn position(call: &Call, input: usize, beyond: i64) -> Result<usize> {
    let len = call.sequence(0)?.len() as i64;
    let given = call.known_scalar(input, "position")?.map_or(len + beyond - 1, Scalar::as_i64);
    ensure!((-len..len + beyond).contains(&given), InvalidModel, "position {given} is outside a sequence of {len}");
    Ok((if given < 0 { given + len } else { given }) as usize)
}

fn insert(call: &Call) -> Result<Vec<Item>> {
    // Appending need not know the parts before, so a loop that does it has one plan for all trips.
    if let (Item::Sequence(Sequence { list, parts }), None) = (call.item(0), call.optional_input(2)?) {
        expect_short(parts.len() + 1)?;
        let parts = parts.iter().chain([call.input(1)?]).cloned().collect();
        return Ok(vec![Item::Sequence(Sequence { list: *list, parts })]);
    }
    let mut values = call.sequence(0)?.to_vec();
    values.insert(position(call, 2, 1)?, call.input(1)?.clone());
    sequence(values)
}

fn erase(call: &Call) -> Result<Vec<Item>> {
    let mut values = call.sequence(0)?.to_vec();
    values.remove(position(call, 1, 0)?);
    sequence(values)
}

fn concat_from_sequence(call: &Call) -> Result<Value> {
    let values = call.sequence(0)?;
    let axis = call.required("axis")?;
    let Some(first) = values.first() else { bail!(InvalidModel, "the sequence is empty") };
    if call.flag("new_axis")? {
        Value::stack(values, first.unsqueeze(0)?.axis(axis)?)
    } else {
        Value::concat(values, first.axis(axis)?)
    }
}

fn split_to_sequence(call: &Call) -> Result<Vec<Item>> {
    let x = call.input(0)?;
    let keep_axis = call.attribute_or("keepdims", true)?;
    let axis = call.axis(x, 0)?;
    let size = x.size(axis)?;
    let split = call.optional_input(1)?;
    let given = sizes(&call.known_ints(1, "split")?.unwrap_or(vec![1]))?;
    let lengths = match given[..] {
        [length] if split.is_none_or(|split| split.rank() == 0) => {
            ensure!(length > 0, InvalidModel, "it splits into parts of length 0");
            expect_short(size.div_ceil(length))?;
            super::shapes::even_lengths(size, length, size.div_ceil(length))
        }
        _ => given,
    };
    let parts = super::shapes::split_into(x, axis, &lengths)?;
    sequence(if keep_axis || split.is_some() {
        parts
    } else {
        parts.iter().map(|part| part.squeeze(axis)).collect::<Result<_>>()?
    })
}
