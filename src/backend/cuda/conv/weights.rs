//! Where a product finds its weights. Codes that meet floats stay codes in memory: a few rows decode them in registers,
//! and for many rows they are first unpacked into scratch space, which the matrix kernels then read at their full rate.

use super::epilogue::{Activating, FloatEpilogue};
use super::{Convolution, Epilogue, Operands, packing_for};
use crate::Result;
use crate::backend::cuda::coded_filters::BlockFilters;
use crate::backend::cuda::constant::{Constant, Constants};
use crate::backend::cuda::element::Element;
use crate::backend::cuda::filters::OVERHANG;
use crate::backend::cuda::kernel::Kernel;
use crate::backend::cuda::launch::{Address, Launch, Params, Space};
use crate::backend::cuda::operand::four;
use crate::backend::cuda::target::Target;
use crate::backend::narrow_weights::NarrowWeights;
use crate::backend::requantization::Requantization;
use crate::graph::quantized::QuantizedConv;
use crate::graph::{Graph, Node};

#[derive(Clone)]
pub enum WeightSource {
    /// As the convolution's packing says.
    Packed(Address),
    Coded(Box<BlockFilters>, Address),
}

impl Convolution {
    /// For float images, and a node whose epilogue is all in floats too.
    pub fn of_coded_weights(
        target: &Target,
        graph: &Graph,
        (node, op): (&Node, &QuantizedConv),
        operands: Operands,
        constants: &mut Constants,
    ) -> Result<Self> {
        let weights = NarrowWeights::of(graph, node, op)?;
        let shape = four(weights.shape());
        let (method, packing) = packing_for(target.path, target.passes, &op.conv, shape, &operands, None);
        let Requantization { factors, biases, slopes, .. } = Requantization::new(graph, node, None, OVERHANG)?;
        let activating = Activating::with_slopes(op.conv.epilogue.activation, slopes.as_ref(), constants)?;
        let epilogue =
            FloatEpilogue { bias: constants.add(Constant::Plain(biases)), linear_bias: None, activating, gain: 1 };
        let filters = Box::new(BlockFilters { weights, factors, columns: packing.padded_filters() });
        let address = constants.add(Constant::BlockFilters(filters.clone()));
        Ok(Self {
            method,
            packing,
            window: op.conv.window,
            depthwise: None,
            operands,
            weights: WeightSource::Coded(filters, address),
            epilogue: Epilogue::Floats(epilogue),
            linear_weights: None,
        })
    }

    /// Where the matrix kernels read the weights.
    pub(super) fn packed_weights(&self) -> Address {
        match self.weights {
            WeightSource::Packed(address) => address,
            WeightSource::Coded(..) => Space::Scratch.into(),
        }
    }

    /// What they take at the start of the scratch space.
    pub(super) fn unpacked_bytes(&self) -> usize {
        if matches!(self.weights, WeightSource::Coded(..)) { self.packing.bytes() } else { 0 }
    }

    fn describe_packed(&self, params: &mut Params) -> String {
        let packing = &self.packing;
        params.pointer(self.packed_weights()).ints([packing.padded_filters()]).align();
        format!("PackedWeights<{}, {}, {}>", packing.element.name(), packing.row_bytes, packing.vector)
    }

    /// Adds the weights as they are kept to a kernel's parameters. Gives their type, and the terms of its unit.
    pub fn describe_weights(&self, params: &mut Params) -> (String, usize) {
        let WeightSource::Coded(filters, start) = &self.weights else {
            return (self.describe_packed(params), self.packing.element.per_vector());
        };
        let weights = &filters.weights;
        let [scales, zero_points, _] = filters.offsets().map(|offset| start.plus(offset as isize));
        params.pointer(*start).pointer(scales).pointer((!weights.has_one_zero_point()).then_some(zero_points));
        params.ints([filters.columns, weights.blocks(), weights.zero_point(0, 0).into()]);
        params.divisors([weights.block.div_ceil(BlockFilters::UNIT)]).align();
        (format!("CodedWeights<{}>", filters.bits()), BlockFilters::UNIT)
    }

    /// What has to run just before a matrix kernel.
    pub fn unpacking(&self) -> Result<Option<Launch>> {
        let WeightSource::Coded(filters, _) = &self.weights else { return Ok(None) };
        let packing = &self.packing;
        let threads = filters.steps() * filters.columns * (BlockFilters::STEP / BlockFilters::UNIT);
        let mut params = Params::default();
        self.describe_weights(&mut params);
        let kernel = Kernel::new("unpack")
            .define("CODE_BITS", filters.bits())
            .define("PACKED", self.describe_packed(&mut params))
            .define("ROUNDS", packing.element == Element::FLOAT && packing.passes == 1);
        params.divisors([filters.columns]).ints([threads, packing.steps() * packing.row_bytes / 16]);
        let launch = Launch::flat(kernel, params, threads)?.with_scratch(self.unpacked_bytes());
        Ok(Some(launch.labelled(format!("unpack int{} weights", filters.weights.bits()))))
    }

    /// For profiles: what the kernel's own name does not say of the arithmetic.
    pub fn arithmetic(&self) -> String {
        match (&self.epilogue, &self.weights) {
            (Epilogue::Integers(_), _) => " int8".into(),
            (_, WeightSource::Coded(filters, _)) => format!(", int{} weights,", filters.weights.bits()),
            _ if self.linear_weights.is_some() => " gated".into(),
            _ => String::new(),
        }
    }
}
