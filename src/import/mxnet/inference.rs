//! Rules that carry sizes backwards, to the states, labels and inputs whose shapes nobody gave.
//!
//! As in MXNet, a size of 0 is unknown, and so is the rank of an empty shape. Rules only fill in unknowns: lowering
//! finds any conflict.

use super::attributes::Attributes;
use crate::Result;
use crate::graph::limits;

pub type Rule = fn(&Attributes, &mut Shapes) -> Result<()>;

/// What is known of the shapes around a layer.
pub struct Shapes {
    pub inputs: Vec<Vec<usize>>,
    pub output: Vec<usize>,
}

impl Shapes {
    pub fn input(&self, position: usize) -> Vec<usize> {
        self.inputs.get(position).cloned().unwrap_or_default()
    }

    pub fn fill_input(&mut self, position: usize, shape: &[usize]) {
        if let Some(known) = self.inputs.get_mut(position) {
            fill(known, shape);
        }
    }

    /// Relates the first input and the output by a function each way, applied where the rank is known.
    fn relate(&mut self, forward: impl Fn(&mut Vec<usize>), backward: impl Fn(&mut Vec<usize>)) -> Result<()> {
        let mut output = self.input(0);
        let mut input = self.output.clone();
        if !output.is_empty() {
            forward(&mut output);
        }
        if !input.is_empty() {
            backward(&mut input);
        }
        fill(&mut self.output, &output);
        self.fill_input(0, &input);
        Ok(())
    }
}

pub fn is_complete(shape: &[usize]) -> bool {
    !shape.is_empty() && !shape.contains(&0)
}

/// Fills in what `known` lacks, and tells whether there was anything.
pub fn fill(known: &mut Vec<usize>, other: &[usize]) -> bool {
    let mut changed = known.is_empty() && (1..=limits::RANK).contains(&other.len());
    if changed {
        known.extend(other);
    } else if known.len() == other.len() {
        for (size, &other) in known.iter_mut().zip(other).filter(|(size, other)| **size == 0 && **other != 0) {
            *size = other;
            changed = true;
        }
    }
    changed
}

/// A shape in which negative sizes are unknown too.
pub fn partial_shape(attributes: &Attributes, key: &str) -> Result<Vec<usize>> {
    Ok(attributes.list::<i64>(key)?.into_iter().map(|size| usize::try_from(size).unwrap_or(0)).collect())
}

/// The shape that a variable declares. It is only a hint, so one that cannot be read says nothing.
pub fn declared_shape(attributes: &Attributes) -> Vec<usize> {
    partial_shape(attributes, "__shape__").unwrap_or_default()
}

/// The position of an axis that may count from the end.
pub fn position(axis: i64, rank: usize) -> Option<usize> {
    usize::try_from(if axis < 0 { axis + rank as i64 } else { axis }).ok().filter(|&axis| axis < rank)
}

fn resize(shape: &mut [usize], axis: i64, size: impl Fn(usize) -> usize) {
    if let Some(axis) = position(axis, shape.len()) {
        shape[axis] = size(shape[axis]);
    }
}

fn insert(shape: &mut Vec<usize>, axis: i64, size: usize) {
    if let Some(axis) = position(axis, shape.len() + 1) {
        shape.insert(axis, size);
    }
}

fn remove(shape: &mut Vec<usize>, axis: i64) {
    if let Some(axis) = position(axis, shape.len()) {
        shape.remove(axis);
    }
}

/// The output and every input have one shape.
pub fn same(_: &Attributes, shapes: &mut Shapes) -> Result<()> {
    for input in &shapes.inputs {
        fill(&mut shapes.output, input);
    }
    for input in &mut shapes.inputs {
        fill(input, &shapes.output);
    }
    Ok(())
}

/// The output has the shape of the first input.
pub fn like_first(_: &Attributes, shapes: &mut Shapes) -> Result<()> {
    shapes.relate(|_| {}, |_| {})
}

/// The output has the batch size of the first input, and its rank.
pub fn same_batch(_: &Attributes, shapes: &mut Shapes) -> Result<()> {
    shapes.relate(|shape| shape[1..].fill(0), |shape| shape[1..].fill(0))
}

pub fn fully_connected(attributes: &Attributes, shapes: &mut Shapes) -> Result<()> {
    let units = attributes.get("num_hidden", 0)?;
    let flatten = attributes.get("flatten", true)?;
    let rank = shapes.input(0).len();
    let width = shapes.input(1).get(1).copied().unwrap_or(0);
    if !flatten || rank == 2 {
        return shapes.relate(|shape| resize(shape, -1, |_| units), |shape| resize(shape, -1, |_| width));
    }
    let backward = |shape: &mut Vec<usize>| {
        shape.truncate(1);
        shape.resize(rank, 0);
    };
    shapes.relate(|shape| *shape = vec![shape[0], units], backward)
}

pub fn flatten(_: &Attributes, shapes: &mut Shapes) -> Result<()> {
    fully_connected(&Attributes::default(), shapes)
}

pub fn split(attributes: &Attributes, shapes: &mut Shapes) -> Result<()> {
    let axis = attributes.get("axis", 1)?;
    let count = attributes.positive("num_outputs", None)?;
    if attributes.flag("squeeze_axis")? {
        return shapes.relate(|shape| remove(shape, axis), |shape| insert(shape, axis, count));
    }
    let backward = |shape: &mut Vec<usize>| resize(shape, axis, |size| size.saturating_mul(count));
    shapes.relate(|shape| resize(shape, axis, |size| size / count), backward)
}

pub fn concat(attributes: &Attributes, shapes: &mut Shapes) -> Result<()> {
    let axis = attributes.get("dim", 1)?;
    let mut common = shapes.output.clone();
    for input in &shapes.inputs {
        fill(&mut common, input);
    }
    let Some(axis) = position(axis, common.len()) else { return Ok(()) };
    common[axis] = 0;
    for input in &mut shapes.inputs {
        fill(input, &common);
    }
    let mut sizes = shapes.inputs.iter().map(|input| input.get(axis).filter(|&&size| size > 0));
    common[axis] = sizes.try_fold(0usize, |sum, size| sum.checked_add(*size?)).unwrap_or(0);
    fill(&mut shapes.output, &common);
    Ok(())
}

pub fn stack(attributes: &Attributes, shapes: &mut Shapes) -> Result<()> {
    let axis = attributes.get("axis", 0)?;
    let mut common = shapes.output.clone();
    remove(&mut common, axis);
    let mut parts = Shapes { inputs: std::mem::take(&mut shapes.inputs), output: common };
    same(attributes, &mut parts)?;
    let count = parts.inputs.len();
    shapes.inputs = parts.inputs;
    shapes.relate(|shape| insert(shape, axis, count), |shape| remove(shape, axis))
}

pub fn expand_dims(attributes: &Attributes, shapes: &mut Shapes) -> Result<()> {
    let axis = attributes.required("axis")?;
    shapes.relate(|shape| insert(shape, axis, 1), |shape| remove(shape, axis))
}

pub fn swap_axes(attributes: &Attributes, shapes: &mut Shapes) -> Result<()> {
    let first = attributes.get("dim1", 0)?;
    let second = attributes.get("dim2", 0)?;
    let swap = |shape: &mut Vec<usize>| {
        if let (Some(first), Some(second)) = (position(first, shape.len()), position(second, shape.len())) {
            shape.swap(first, second);
        }
    };
    shapes.relate(swap, swap)
}

pub fn transpose(attributes: &Attributes, shapes: &mut Shapes) -> Result<()> {
    let axes: Vec<i64> = attributes.list("axes")?;
    let reorder = |shape: &mut Vec<usize>, forward: bool| {
        let source = shape.clone();
        shape.fill(0);
        for to in 0..source.len() {
            if let Some(from) = position(axes.get(to).copied().unwrap_or(-1 - to as i64), source.len()) {
                if forward { shape[to] = source[from] } else { shape[from] = source[to] }
            }
        }
    };
    shapes.relate(|shape| reorder(shape, true), |shape| reorder(shape, false))
}

/// The second input has the shape of the first without one axis, as labels have without that of the classes.
pub fn second_without(shapes: &mut Shapes, axis: i64) -> Result<()> {
    let mut shape = shapes.input(0);
    if shape.len() > 1 {
        remove(&mut shape, axis);
    }
    shapes.fill_input(1, &shape);
    Ok(())
}

pub fn picked(attributes: &Attributes, shapes: &mut Shapes) -> Result<()> {
    attributes.nullable("axis", -1)?.map_or(Ok(()), |axis| second_without(shapes, axis))
}

/// Sizes that are spelled out or copied reach the output, and the number of elements settles an input's one unknown size.
pub fn reshape(attributes: &Attributes, shapes: &mut Shapes) -> Result<()> {
    let codes = attributes.list::<i64>("shape")?;
    let mut input = shapes.input(0);
    if !attributes.flag("reverse")? && codes.iter().all(|&code| code >= -1) {
        let size = |(axis, &code): (usize, &i64)| match code {
            0 => input.get(axis).copied().unwrap_or(0),
            _ => code.max(0) as usize,
        };
        fill(&mut shapes.output, &codes.iter().enumerate().map(size).collect::<Vec<_>>());
    }
    let product = |shape: &[usize]| shape.iter().fold(1usize, |product, &size| product.saturating_mul(size.max(1)));
    if is_complete(&shapes.output) && input.iter().filter(|&&size| size == 0).count() == 1 {
        let size = product(&shapes.output) / product(&input);
        for unknown in input.iter_mut().filter(|known| **known == 0) {
            *unknown = size;
        }
        shapes.fill_input(0, &input);
    }
    Ok(())
}
