//! The shapes of a layer's trained parameters, for a caller who asks before having any.
//!
//! These rules fill in unknowns as those of `inference` do.

use super::attributes::Attributes;
use super::inference::{self, Shapes};
use super::operators::{Operator, sequence};
use crate::Result;

pub fn infer(operator: &Operator, attributes: &Attributes, shapes: &mut Shapes) -> Result<()> {
    let data = shapes.input(0);
    if !inference::is_complete(&data) {
        return Ok(());
    }
    let size_along = |axis: i64| inference::position(axis, data.len()).map_or(0, |axis| data[axis]);
    let parameters = match operator.name() {
        "FullyConnected" => {
            let units = attributes.required("num_hidden")?;
            let flattened = data[1..].iter().fold(1usize, |product, &size| product.saturating_mul(size));
            let width = if attributes.get("flatten", true)? { flattened } else { size_along(-1) };
            vec![vec![units, width], vec![units]]
        }
        "Convolution"
        | "Deconvolution"
        | "_contrib_DeformableConvolution"
        | "_contrib_ModulatedDeformableConvolution" => {
            let is_channels_last = attributes.text("layout").is_some_and(|layout| layout.ends_with('C'));
            let channels = size_along(if is_channels_last { -1 } else { 1 });
            let filters = attributes.required("num_filter")?;
            let groups = attributes.positive("num_group", Some(1))?;
            let (outer, inner) =
                if operator.name() == "Deconvolution" { (channels, filters) } else { (filters, channels) };
            let mut weights = vec![outer];
            weights.extend(attributes.list::<usize>("kernel")?);
            weights.insert(if is_channels_last { weights.len() } else { 1 }, inner / groups);
            vec![weights, vec![filters]]
        }
        "BatchNorm" | "_contrib_BatchNormWithReLU" => vec![vec![size_along(attributes.get("axis", 1)?)]; 4],
        "LayerNorm" => vec![vec![size_along(attributes.get("axis", -1)?)]; 2],
        "GroupNorm" => vec![vec![attributes.get("num_groups", 1)?]; 2],
        "InstanceNorm" | "LeakyReLU" => vec![vec![size_along(1)]; 2],
        "Embedding" => vec![vec![attributes.required("input_dim")?, attributes.required("output_dim")?]],
        "RNN" => vec![vec![sequence::parameter_count(attributes, size_along(-1))?]],
        "UpSampling" if attributes.text("sample_type") == Some("bilinear") => {
            let scale = attributes.positive("scale", None)?;
            let side = 2 * scale - scale % 2;
            shapes.fill_input(1, &[size_along(1), 1, side, side]);
            return Ok(());
        }
        _ => return Ok(()),
    };
    for (position, shape) in operator.weights.clone().zip(&parameters) {
        shapes.fill_input(position, shape);
    }
    Ok(())
}
