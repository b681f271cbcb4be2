//! Products whose results are one activated sum, the gate, times another.

use super::epilogue::FloatEpilogue;
use super::{Convolution, Epilogue, Layer, WeightSource};
use crate::backend::cuda::constant::Constants;
use crate::backend::cuda::launch::{Address, Params};

/// Where a gate's linear factor comes from. Each layer is packed as it is on its own, and so shares its weights with
/// the plans of few rows, which do not fuse gates.
pub enum Gating {
    /// A layer of the same shape.
    Partner(Box<Layer>),
    /// The gate's own layer, in which the gate and the linear factor start at these filters.
    Halves { first_filters: [usize; 2] },
}

impl Convolution {
    /// For a product of floats with one group.
    #[must_use]
    pub fn gated(mut self, gating: &Gating, constants: &mut Constants) -> Self {
        let (WeightSource::Packed(weights), Epilogue::Floats(epilogue)) = (&mut self.weights, &mut self.epilogue)
        else {
            unreachable!("only products of floats are gated")
        };
        let [linear_weights, linear_bias] = match gating {
            Gating::Partner(layer) => {
                let (own, weights) = FloatEpilogue::with_weights(layer, Some(self.packing), constants);
                [weights, own.bias]
            }
            Gating::Halves { first_filters } => {
                let starting_at = |filter: usize| {
                    [weights.plus((filter * self.packing.row_bytes) as isize), epilogue.bias.plus(4 * filter as isize)]
                };
                let [gate, linear] = first_filters.map(starting_at);
                [*weights, epilogue.bias] = gate;
                linear
            }
        };
        epilogue.linear_bias = Some(linear_bias);
        Self { linear_weights: Some(linear_weights), ..self }
    }

    /// The sums that make one result.
    pub(super) fn factors(&self) -> usize {
        1 + usize::from(self.linear_weights.is_some())
    }

    /// Adds the packed weights of each factor to a matrix kernel's parameters.
    pub(super) fn describe_factors(&self, params: &mut Params) {
        let all: [Option<Address>; 2] = [Some(self.packed_weights()), self.linear_weights];
        for weights in all.into_iter().flatten() {
            params.pointer(weights);
        }
    }
}
