//! A convolution's epilogue with its scales multiplied out, so that a result comes in steps of the output's scale.
//!
//! A sum is multiplied by its filter's factor, and gets its bias. Then come the rounding, the residual, any activation
//! followed by `steps_per_unit`, the bounds, and the zero point.

use crate::Result;
use crate::graph::quantized::{Affine, QuantizedConv, Quantizer};
use crate::graph::{Activation, DType, Graph, Node, Op, Tensor, View};

pub const UNBOUNDED: (f32, f32) = (f32::NEG_INFINITY, f32::INFINITY);

/// Keeps a number between two whole ones, rounds it, and multiplies it.
#[derive(Clone, Copy)]
pub struct Rounding {
    pub bounds: (f32, f32),
    pub factor: f32,
}

impl Rounding {
    /// The numbers for a kernel that will not round.
    pub(super) const UNUSED: Self = Self { bounds: UNBOUNDED, factor: 1.0 };
}

pub struct Requantization {
    /// Float32, for each filter, and then zeros.
    pub factors: Tensor,
    pub biases: Tensor,
    /// Image scales that only a run tells, which the factors still lack.
    pub run_time_scales: Option<View>,
    pub rounding: Option<Rounding>,
    /// What the elements of a residual add.
    pub residual: Affine,
    /// Any but a clamp. With one, or with slopes, results are in real units until it is applied.
    pub activation: Option<Activation>,
    pub slopes: Option<Tensor>,
    /// The reciprocal of the output's scale.
    pub steps_per_unit: f32,
    pub bounds: (f32, f32),
    pub zero_point: i32,
}

/// The steps from a quantiser's zero point to its least and its greatest code.
fn steps(quantizer: Quantizer) -> (f32, f32) {
    (quantizer.low - quantizer.affine.zero_point, quantizer.high - quantizer.affine.zero_point)
}

impl Requantization {
    /// `weight_scales` are those that the sums have yet to be multiplied by. So many zeros follow the last filter.
    pub fn new(graph: &Graph, node: &Node, weight_scales: Option<&[f32]>, overhang: usize) -> Result<Self> {
        let Some(conv) = node.convolution() else { bail!(Internal, "a {} has no epilogue", node.op.name()) };
        let op = if let Op::QuantizedConv(op) = &node.op { Some(&**op) } else { None };
        let epilogue = &conv.epilogue;
        let (clamp, activation) = match epilogue.activation {
            Some(Activation::Clamp { low, high }) => ((low, high), None),
            other => (UNBOUNDED, other),
        };
        let output = op.and_then(|op| op.output);
        let rounding = op.and_then(|op| op.rounding);
        let output_scale = output.map_or(1.0, |output| output.affine.scale);
        let (lowest, highest) = output.map_or(UNBOUNDED, steps);
        let bound = |real: f32| (real / output_scale).clamp(lowest, highest);
        let unit = f64::from(if activation.is_some() || epilogue.slopes.is_some() { 1.0 } else { output_scale });
        let first_unit = rounding.map_or(unit, |rounding| rounding.affine.scale.into());

        let filters = node.shape[3];
        let image_scales = op.map(|_| &node.inputs[QuantizedConv::IMAGE_SCALES]);
        let known_scales = image_scales.and_then(|View { node, layout }| {
            Some(graph[*node].constant()?.floats(layout.offset as usize, layout.strides[0], filters))
        });
        let epilogue_scales = epilogue.scale.as_ref().map(Tensor::elements);
        let mut scales = vec![1.0; filters];
        for factors in [known_scales.as_deref(), weight_scales, epilogue_scales].into_iter().flatten() {
            scales.iter_mut().zip(factors).for_each(|(scale, &factor)| *scale *= f64::from(factor));
        }
        let factors = per_filter(filters, overhang, scales.iter().map(|scale| scale / first_unit))?;
        let biases: &[f32] = epilogue.bias.as_ref().map_or(&[], Tensor::elements);
        let residual = op.map_or(Affine::IDENTITY, |op| op.residual);
        Ok(Self {
            factors,
            biases: per_filter(filters, overhang, biases.iter().map(|&bias| f64::from(bias) / first_unit))?,
            run_time_scales: image_scales.filter(|_| known_scales.is_none()).cloned(),
            rounding: rounding.map(|rounding| Rounding { bounds: steps(rounding), factor: (first_unit / unit) as f32 }),
            residual: Affine { scale: (f64::from(residual.scale) / unit) as f32, ..residual },
            activation,
            slopes: epilogue.slopes.clone(),
            steps_per_unit: output_scale.recip(),
            bounds: (bound(clamp.0), bound(clamp.1)),
            zero_point: output.map_or(0, |output| output.affine.zero_point as i32),
        })
    }
}

/// Float32 numbers for the filters, or else zeros, followed by so many zeros.
pub fn per_filter(filters: usize, overhang: usize, numbers: impl Iterator<Item = f64>) -> Result<Tensor> {
    Tensor::build(DType::F32, &[filters + overhang], |bytes| {
        for (slot, number) in bytes.elements_mut::<f32>()[..filters].iter_mut().zip(numbers) {
            *slot = number as f32;
        }
        Ok(())
    })
}
