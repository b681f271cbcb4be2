//! What surrounds a sum of floats, as `epilogue.cuh` takes it.

use super::{Layer, Operands};
use crate::Result;
use crate::backend::cuda::constant::{Constant, Constants};
use crate::backend::cuda::filters::{Filters, OVERHANG, Packing};
use crate::backend::cuda::kernel::{Kernel, activation_call};
use crate::backend::cuda::launch::{Address, Params};
use crate::backend::cuda::operand::Operand;
use crate::backend::requantization::per_filter;
use crate::graph::{Activation, Tensor};

/// An activation, or slopes for each filter.
#[derive(Clone)]
pub struct Activating {
    activation: Activation,
    pub slopes: Option<Address>,
}

impl Activating {
    pub fn new(activation: Option<Activation>, slopes: Option<Address>) -> Self {
        // Layers with and without a ReLU then share a kernel.
        let identity = Activation::Clamp { low: f32::NEG_INFINITY, high: f32::INFINITY };
        Self { activation: activation.unwrap_or(identity), slopes }
    }

    /// The body of `ACTIVATE`.
    pub fn expression(&self, is_narrowed: bool) -> String {
        let (function, values) = activation_call(self.activation, is_narrowed);
        let names = [", first", ", second"][..values.len()].concat();
        if self.slopes.is_some() { "leaky_relu(x, slope)".into() } else { format!("{function}(x{names})") }
    }

    /// What the expression calls `first` and `second`.
    pub fn arguments(&self) -> [f32; 2] {
        let (_, values) = activation_call(self.activation, false);
        [0, 1].map(|index| values.get(index).copied().unwrap_or(0.0))
    }

    /// With the slopes as a constant of their own.
    pub fn with_slopes(
        activation: Option<Activation>,
        slopes: Option<&Tensor>,
        constants: &mut Constants,
    ) -> Result<Self> {
        let padded = |slopes: &Tensor| per_filter(slopes.len(), OVERHANG, slopes.scalars().map(|slope| slope.as_f64()));
        let slopes = slopes.map(padded).transpose()?;
        Ok(Self::new(activation, slopes.map(|slopes| constants.add(Constant::Plain(slopes)))))
    }
}

#[derive(Clone)]
pub struct FloatEpilogue {
    pub bias: Address,
    /// Of a gated product.
    pub linear_bias: Option<Address>,
    pub activating: Activating,
    pub gain: u32,
}

impl FloatEpilogue {
    /// Also gives where the layer's weights lie.
    pub fn with_weights(layer: &Layer, packing: Option<Packing>, constants: &mut Constants) -> (Self, Address) {
        let filters = Filters { weights: layer.weights.clone(), packing };
        let [bias, slopes, _] = filters.offsets();
        let start = constants.add(Constant::Filters(Box::new(filters)));
        let epilogue = &layer.conv.epilogue;
        let slopes = epilogue.slopes.as_ref().map(|_| start.plus(slopes as isize));
        let activating = Activating::new(epilogue.activation, slopes);
        (
            Self {
                bias: start.plus(bias as isize),
                linear_bias: None,
                activating,
                gain: packing.map_or(1, |packing| packing.gain),
            },
            start,
        )
    }

    /// Adds the macros to a kernel, and the `Epilogue` to its parameters.
    pub fn describe(&self, kernel: Kernel, params: &mut Params, operands: &Operands, aligned: bool) -> Kernel {
        let Operands { residual, out, .. } = operands;
        let slopes = &self.activating.slopes;
        let arguments = self.activating.arguments();
        params.pointer(out.address()).pointer(residual.as_ref().map(Operand::address));
        params.pointer(self.bias);
        if let Some(bias) = self.linear_bias {
            params.pointer(bias);
        }
        params.pointer(*slopes).ints([out.pitch(), out.layout.shape[3]]);
        params.value(arguments[0]).value(arguments[1]);
        let kernel = operands.order.describe(kernel, params);
        params.align();
        kernel
            .define("OUT", out.element.name())
            .define("RESIDUAL", residual.as_ref().unwrap_or(out).element.name())
            .define("ACTIVATE", self.activating.expression(out.element.size() == 2))
            .define("GAIN", self.gain)
            .define("GATED", self.linear_bias.is_some())
            .define("SLOPES", slopes.is_some())
            .define("ALIGNED", aligned)
    }
}
