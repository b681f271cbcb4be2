//! Branches and sequences, which are resolved at creation and leave nothing to run.

use super::Lowering::{self, Branch, Many, One};
use super::Table;
use crate::Result;
use crate::graph::{DType, Scalar, Value};
use crate::import::limits;
use crate::import::onnx::call::{Call, Item};
use crate::import::onnx::source::Body;
use crate::import::onnx::tensors::sizes;

pub const OPERATORS: Table = &[
    ("ConcatFromSequence", One(concat_from_sequence)),
    ("Dropout", Many(dropout)),
    ("Identity", Lowering::Item(|call| Ok(call.item(0).clone()))),
    ("If", Branch(choose_branch)),
    ("OptionalGetElement", Lowering::Item(optional_element)),
    (
        "OptionalHasElement",
        One(|call| call.builder.full(DType::Bool, &[], i64::from(!matches!(call.item(0), Item::Absent)))),
    ),
    ("SequenceAt", One(|call| Ok(call.sequence(0)?[position(call, 1, 0)?].clone()))),
    ("SequenceConstruct", Lowering::Item(|call| sequence(call.inputs()?))),
    ("SequenceEmpty", Lowering::Item(|call| call.dtype("dtype").and_then(|_| sequence(Vec::new())))),
    ("SequenceErase", Lowering::Item(erase)),
    ("SequenceInsert", Lowering::Item(insert)),
    ("SequenceLength", One(|call| call.builder.full(DType::I64, &[], call.sequence(0)?.len() as i64))),
    ("SplitToSequence", Lowering::Item(split_to_sequence)),
];

fn choose_branch<'a>(call: &Call<'a>) -> Result<&'a Body> {
    let then = call.required("then_branch")?;
    let otherwise = call.required("else_branch")?;
    Ok(if call.required_scalar(0, "condition")?.is_true() { then } else { otherwise })
}

fn dropout(call: &Call) -> Result<Vec<Value>> {
    call.ignore(&["ratio", "seed"]);
    let is_training = call.known_scalar(2, "training_mode")?.is_some_and(Scalar::is_true);
    let drops = is_training && call.known_scalar(1, "ratio")?.is_none_or(Scalar::is_true);
    ensure!(!drops, Unsupported, "it is in training mode");
    let x = call.input(0)?;
    Ok(vec![x.clone(), call.builder.full(if call.opset() < 10 { x.dtype() } else { DType::Bool }, x.shape(), 1)?])
}

fn optional_element(call: &Call) -> Result<Item> {
    ensure!(!matches!(call.item(0), Item::Absent), InvalidModel, "its input is absent");
    Ok(call.item(0).clone())
}

fn expect_short(len: usize) -> Result<()> {
    let most = limits::ONNX_SEQUENCE;
    ensure!(len <= most, LimitExceeded, "a sequence of {len} tensors is over the limit of {most}");
    Ok(())
}

fn sequence(values: Vec<Value>) -> Result<Item> {
    expect_short(values.len())?;
    Ok(Item::Sequence(values.into()))
}

/// A position in the sequence, by default its last; `beyond` more are allowed past its end.
fn position(call: &Call, input: usize, beyond: i64) -> Result<usize> {
    let len = call.sequence(0)?.len() as i64;
    let given = call.known_scalar(input, "position")?.map_or(len + beyond - 1, Scalar::as_i64);
    ensure!((-len..len + beyond).contains(&given), InvalidModel, "position {given} is outside a sequence of {len}");
    Ok((if given < 0 { given + len } else { given }) as usize)
}

fn insert(call: &Call) -> Result<Item> {
    let mut values = call.sequence(0)?.to_vec();
    values.insert(position(call, 2, 1)?, call.input(1)?.clone());
    sequence(values)
}

fn erase(call: &Call) -> Result<Item> {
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

fn split_to_sequence(call: &Call) -> Result<Item> {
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
