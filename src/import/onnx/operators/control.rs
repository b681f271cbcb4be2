//! Branches and loops, which become jumps in the model's script.

use super::Lowering::Control;
use super::Table;
use crate::Result;
use crate::graph::{DType, Value};
use crate::import::onnx::call::{FromAttribute, present};
use crate::import::onnx::source::Body;
use crate::import::onnx::translate::{Site, Translator};
use crate::import::script::{ABSENT, Halt, Item, Register, Sequence};

pub const OPERATORS: Table = &[
    ("Identity", Control(|_, site| Ok(vec![site.input(0)]))),
    ("If", Control(branch)),
    ("Loop", Control(repeat)),
    ("Scan", Control(scan)),
    ("SequenceMap", Control(map_sequence)),
];

impl<'a> Site<'a> {
    pub fn input(&self, index: usize) -> Register {
        self.inputs.get(index).copied().unwrap_or(ABSENT)
    }

    pub fn attribute<T: FromAttribute<'a>>(&self, name: &str) -> Result<Option<T>> {
        let Some((_, value)) = self.attributes.iter().find(|(key, _)| *key == name) else { return Ok(None) };
        T::from_attribute(value).map(Some).ok_or_else(|| error!(InvalidModel, "attribute '{name}' must be {}", T::KIND))
    }

    fn graph(&self, name: &str) -> Result<&'a Body> {
        present(self.attribute(name)?, name)
    }

    /// A list with an entry for each of `count` tensors; zeros by default.
    fn per_tensor(&self, name: &str, count: usize) -> Result<Vec<i64>> {
        let list: Vec<i64> = self.attribute(name)?.unwrap_or_else(|| vec![0; count]);
        ensure!(list.len() == count, InvalidModel, "attribute '{name}' has {} entries, not {count}", list.len());
        Ok(list)
    }

    pub fn expect_attributes(&self, known: &[&str]) -> Result<()> {
        let unknown = self.attributes.iter().find(|(name, _)| !known.contains(name) && !name.starts_with('_'));
        unknown.map_or(Ok(()), |(name, _)| bail!(Unsupported, "attribute '{name}' is not known"))
    }
}

fn branch(translator: &mut Translator, site: &Site) -> Result<Vec<Register>> {
    site.expect_attributes(&["then_branch", "else_branch"])?;
    let branch = translator.writer.begin_branch(site.input(0));
    let results = translator.subgraph(site, site.graph("then_branch")?, &[])?;
    let branch = translator.writer.otherwise(branch, results);
    let results = translator.subgraph(site, site.graph("else_branch")?, &[])?;
    translator.writer.end_branch(branch, results)
}

fn repeat(translator: &mut Translator, site: &Site) -> Result<Vec<Register>> {
    site.expect_attributes(&["body"])?;
    let body = site.graph("body")?;
    let initial = site.inputs.get(2..).unwrap_or_default();
    let gathered = count_gathered(body, 1 + initial.len())?;
    let always = translator.writer.compute(&site.layer, &[], |builder, _| builder.full(DType::Bool, &[], 1));
    // The body's condition counts even where the node has none, as in ONNX Runtime and the standard's reference.
    let condition = if site.input(1) == ABSENT { always } else { site.input(1) };
    let open = translator.writer.begin_loop(&site.layer, site.input(0), condition, initial, gathered);
    let results = translator.subgraph(site, body, &[&[open.trip, always], &open.carried[..]].concat())?;
    let mut results = translator.writer.end_loop(open, results[0], &results[1..])?;
    for (index, result) in results.iter_mut().enumerate().skip(initial.len()) {
        *result = arrange_stack(translator, site, (body, index + 1), *result, (0, false));
    }
    Ok(results)
}

fn count_gathered(body: &Body, others: usize) -> Result<usize> {
    let outputs = body.outputs.len();
    outputs
        .checked_sub(others)
        .ok_or_else(|| error!(InvalidModel, "its body has {outputs} outputs, and needs {others}"))
}

/// What a loop gathered from an output of its body, with the trips along an axis, and reversed if asked.
fn arrange_stack(
    translator: &mut Translator,
    site: &Site,
    (body, output): (&Body, usize),
    stack: Register,
    (axis, is_reversed): (i64, bool),
) -> Register {
    // With no trip, only the file can tell what the tensors would have been.
    let declared = &body.declared_outputs[output];
    let dtype = declared.dtype.clone().unwrap_or(DType::F32);
    let no_trips = [vec![0], declared.outline()].concat();
    translator.writer.compute(&site.layer, &[stack], move |builder, items| {
        let stack = items[0].tensor().cloned().or_else(|_| builder.full(dtype, &no_trips, 0))?;
        let stack = if is_reversed { stack.flip(0)? } else { stack };
        stack.move_axis(0, stack.axis(axis)?)
    })
}

fn scan(translator: &mut Translator, site: &Site) -> Result<Vec<Register>> {
    let lists = ["scan_input_axes", "scan_input_directions", "scan_output_axes", "scan_output_directions"];
    site.expect_attributes(&[&["body", "num_scan_inputs"], &lists[..]].concat())?;
    let body = site.graph("body")?;
    let scanned: usize = present(site.attribute("num_scan_inputs")?, "num_scan_inputs")?;
    let inputs = site.inputs.len();
    ensure!((1..=inputs).contains(&scanned), InvalidModel, "it scans {scanned} of its {inputs} inputs");
    let (initial, scanned) = site.inputs.split_at(inputs - scanned);
    let gathered = count_gathered(body, initial.len())?;
    let axes = site.per_tensor("scan_input_axes", scanned.len())?;
    let directions = site.per_tensor("scan_input_directions", scanned.len())?;

    let mut sequences = Vec::new();
    for ((&input, axis), direction) in scanned.iter().zip(axes).zip(directions) {
        sequences.push(translator.writer.compute(&site.layer, &[input], move |_, items| {
            let x = items[0].tensor()?;
            let x = x.move_axis(x.axis(axis)?, 0)?;
            if direction == 0 { Ok(x) } else { x.flip(0) }
        }));
    }
    let (open, rows) = translator.writer.begin_scan(&site.layer, &sequences, initial, gathered);
    let results = translator.subgraph(site, body, &[&open.carried[..], &rows].concat())?;
    let mut results = translator.writer.end_loop(open, ABSENT, &results)?;

    let axes = site.per_tensor("scan_output_axes", gathered)?;
    let directions = site.per_tensor("scan_output_directions", gathered)?;
    for (index, (axis, direction)) in (initial.len()..).zip(axes.into_iter().zip(directions)) {
        results[index] = arrange_stack(translator, site, (body, index), results[index], (axis, direction != 0));
    }
    Ok(results)
}

fn parts(items: &[Item]) -> Result<&[Value], Halt> {
    match &items[0] {
        Item::Sequence(Sequence { list: None, parts }) => Ok(parts),
        Item::Sequence(_) => Err(Halt::Needs(0)),
        _ => Err(error!(InvalidModel, "its first input is not a sequence").into()),
    }
}

/// A sequence's part for a trip. A tensor is the same in every trip.
fn part_for_trip(items: &[Item]) -> Result<Item, Halt> {
    if let tensor @ Item::Tensor(_) = &items[0] {
        return Ok(tensor.clone());
    }
    let parts = parts(items)?;
    let trip = items[1].tensor()?.to_tensor()?.ok_or(Halt::Needs(1))?.get(0).as_i64();
    let part = parts.get(trip as usize).ok_or_else(|| error!(InvalidModel, "its sequences differ in length"))?;
    Ok(Item::Tensor(part.clone()))
}

fn map_sequence(translator: &mut Translator, site: &Site) -> Result<Vec<Register>> {
    site.expect_attributes(&["body"])?;
    let body = site.graph("body")?;
    let writer = &mut translator.writer;
    let trips = writer.make(&site.layer, &[site.input(0)], |builder, items| {
        Ok(Item::Tensor(builder.full(DType::I64, &[], parts(items)?.len() as i64)?))
    });
    let empty = writer.make(&site.layer, &[], |_, _| Ok(Item::sequence([])));
    let open = writer.begin_loop(&site.layer, trips, ABSENT, &vec![empty; body.outputs.len()], 0);
    let part = |&input: &Register| writer.make(&site.layer, &[input, open.trip], |_, items| part_for_trip(items));
    let inputs: Vec<Register> = site.inputs.iter().map(part).collect();
    let results = translator.subgraph(site, body, &inputs)?;
    let longer = open.carried.iter().zip(results).map(|(&sequence, part)| translator.writer.append(sequence, part));
    let longer: Vec<Register> = longer.collect();
    translator.writer.end_loop(open, ABSENT, &longer)
}
