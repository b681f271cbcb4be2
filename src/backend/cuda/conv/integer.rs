//! Convolutions of codes on the integer tensor cores, with the epilogue of `requantize.cuh`.

use super::epilogue::Activating;
use super::{Convolution, Epilogue, Operands, WeightSource, merged_groups, packing_for};
use crate::Result;
use crate::backend::cuda::coded_filters::{Border, IntegerFilters, WeightSums};
use crate::backend::cuda::constant::{Constant, Constants};
use crate::backend::cuda::element::Element;
use crate::backend::cuda::filters::OVERHANG;
use crate::backend::cuda::kernel::Kernel;
use crate::backend::cuda::launch::{Address, Params, Space};
use crate::backend::cuda::operand::{Operand, four};
use crate::backend::cuda::target::{Path, Target};
use crate::backend::narrow_weights::NarrowWeights;
use crate::backend::requantization::{Requantization, Rounding, UNBOUNDED};
use crate::graph::quantized::{Affine, QuantizedConv, is_bytes};
use crate::graph::{DType, Graph, Node, Window};

/// Codes are moved and multiplied in words of so many channels.
pub const WORD_CHANNELS: usize = 4;
/// Bounds the table of [`WeightSums`]. A window of 7x7 with the usual padding has 256.
const MOST_BORDER_KINDS: usize = 1024;

/// Whether the kernels take a convolution of codes, once images of one group have been padded to whole words.
pub fn has_integer_kernel(node: &Node, op: &QuantizedConv, weights: &NarrowWeights) -> bool {
    let [filters, _, _, channels] = four(weights.shape());
    let groups = op.conv.groups;
    let steps_fit_int8 = weights.bits() < 8 || weights.is_symmetric();
    let merged_channels = channels * merged_groups(groups, channels, filters / groups, true);
    let offset = node.inputs[QuantizedConv::IMAGES].layout.offset as usize;
    let has_words = groups == 1 || [merged_channels, offset].iter().all(|count| count.is_multiple_of(WORD_CHANNELS));
    let [y, x] = op.conv.window.map(Border::of);
    steps_fit_int8 && has_words && y.kinds().saturating_mul(x.kinds()) <= MOST_BORDER_KINDS
}

/// What only a run may tell of the images.
pub struct ImageQuantizer {
    pub scales: Operand,
    pub zero_point: Operand,
}

#[derive(Clone)]
pub struct IntegerEpilogue {
    factors: Address,
    biases: Address,
    /// With their stride.
    run_time_scales: Option<(Address, isize)>,
    image_zero_point: Address,
    /// With their pitch. Absent if the zero point is known to be 0.
    weight_sums: Option<(Address, usize)>,
    rounding: Option<Rounding>,
    residual: Affine,
    activating: Option<Activating>,
    steps_per_unit: f32,
    bounds: (f32, f32),
    zero_point: i32,
}

impl Convolution {
    pub fn of_codes(
        target: &Target,
        graph: &Graph,
        (node, op): (&Node, &QuantizedConv),
        operands: Operands,
        quantizer: &ImageQuantizer,
        constants: &mut Constants,
    ) -> Result<Self> {
        let weights = NarrowWeights::of(graph, node, op)?;
        let [filters, rows, columns, _] = four(weights.shape());
        let shape = [filters, rows, columns, operands.images.layout.shape[3] / op.conv.groups];
        let passes = usize::from(target.integer_path != Path::Plain);
        let (method, mut packing) = packing_for(target.integer_path, passes, &op.conv, shape, &operands, None);
        // A tile holds four vectors at the least, and half of it would be idle in a narrower layer.
        if packing.vector == 16 && !packing.filters.is_multiple_of(4 * 16) {
            packing.vector = 8;
        }

        let numbers = Requantization::new(graph, node, Some(&weights.first_scales()), OVERHANG)?;
        let activates = numbers.activation.is_some() || numbers.slopes.is_some();
        let activating = activates
            .then(|| Activating::with_slopes(numbers.activation, numbers.slopes.as_ref(), constants))
            .transpose()?;
        let zero_point = &node.inputs[QuantizedConv::IMAGE_ZERO_POINT];
        let known = graph[zero_point.node].constant().map(|tensor| tensor.get(zero_point.layout.offset as usize));
        let weight_sums = known.is_none_or(|zero_point| zero_point.as_f64() != 0.0).then(|| {
            let sums = WeightSums { weights: weights.clone(), borders: op.conv.window.map(Border::of) };
            let pitch = sums.pitch();
            (constants.add(Constant::WeightSums(Box::new(sums))), pitch)
        });
        let scales = &quantizer.scales;
        let epilogue = IntegerEpilogue {
            factors: constants.add(Constant::Plain(numbers.factors)),
            biases: constants.add(Constant::Plain(numbers.biases)),
            run_time_scales: numbers.run_time_scales.map(|_| (scales.address(), scales.layout.strides[0])),
            image_zero_point: quantizer.zero_point.address(),
            weight_sums,
            rounding: numbers.rounding,
            residual: numbers.residual,
            activating,
            steps_per_unit: numbers.steps_per_unit,
            bounds: numbers.bounds,
            zero_point: numbers.zero_point,
        };
        let filters = constants.add(Constant::IntegerFilters(Box::new(IntegerFilters { weights, packing })));
        Ok(Self {
            method,
            packing,
            window: op.conv.window,
            depthwise: None,
            operands,
            weights: WeightSource::Packed(filters),
            epilogue: Epilogue::Integers(epilogue),
            linear_weights: None,
        })
    }
}

impl IntegerEpilogue {
    /// Reads what a run would tell from the start of the arena, for a trial on memory of its own.
    pub fn isolate(&mut self) {
        self.image_zero_point = Space::Arena.into();
        self.run_time_scales = self.run_time_scales.map(|_| (Space::Arena.into(), 0));
    }

    /// Whether saturating to the type of the result would not do.
    fn clamps(&self, dtype: DType) -> bool {
        if !is_bytes(dtype) {
            return self.bounds != UNBOUNDED;
        }
        let code = |steps: f32| f64::from(steps.round_ties_even()) + f64::from(self.zero_point);
        self.zero_point % 2 != 0 || (code(self.bounds.0), code(self.bounds.1)) != dtype.range()
    }

    /// Adds the macros to a kernel, and the `Epilogue` to its parameters.
    pub fn describe(&self, kernel: Kernel, params: &mut Params, conv: &Convolution) -> Kernel {
        let Operands { images, residual, out, .. } = &conv.operands;
        let activating = self.activating.clone().unwrap_or_else(|| Activating::new(None, None));
        params.pointer(out.address()).pointer(residual.as_ref().map(Operand::address));
        params.pointer(self.factors).pointer(self.biases).pointer(activating.slopes);
        params.pointer(self.run_time_scales.map(|(address, _)| address)).pointer(self.image_zero_point);
        params.pointer(self.weight_sums.map(|(address, _)| address));
        for (axis, window) in (1..).zip(conv.window) {
            let Border { most_before, most_after } = Border::of(window);
            let last_corner = images.layout.shape[axis] as isize - window.span() as isize;
            params.divisors([out.layout.shape[axis], window.dilation]).ints([window.stride, window.pad_before]);
            params.ints([last_corner]).ints([most_before, most_after]);
        }
        params.ints([self.run_time_scales.map_or(0, |(_, stride)| stride)]);
        params.ints([out.pitch(), out.layout.shape[3], self.weight_sums.map_or(0, |(_, pitch)| pitch)]);
        let rounding = self.rounding.unwrap_or(Rounding::UNUSED);
        params.value(rounding.bounds.0).value(rounding.bounds.1).value(rounding.factor);
        params.value(self.residual.zero_point).value(self.residual.scale);
        params.value(activating.arguments()[0]).value(activating.arguments()[1]).value(self.steps_per_unit);
        params.value(self.bounds.0).value(self.bounds.1).value(self.zero_point as f32).align();

        let Element::Plain(dtype) = out.element else { unreachable!("a sum of codes keeps its type") };
        let is_padded = |window: &Window| window.pad_before + window.pad_after > 0;
        kernel
            .define("CODES", true)
            .define("CODE", images.element.name())
            .define("OUT", out.element.name())
            .define("RESIDUAL", residual.as_ref().unwrap_or(images).element.name())
            .define("LANE", conv.packing.vector)
            .define("ALIGNED", conv.is_aligned())
            .define("OFFSET", self.weight_sums.is_some())
            .define("PADDED", self.weight_sums.is_some() && conv.window.iter().any(is_padded))
            .define("RUN_TIME_SCALES", self.run_time_scales.is_some())
            .define("KEEPS_SUMS", dtype == DType::I32)
            .define("ROUNDS", self.rounding.is_some())
            .define("HAS_RESIDUAL", residual.is_some())
            .define("ACTIVATES", self.activating.is_some())
            .define("ACTIVATE", activating.expression(false))
            .define("SLOPES", activating.slopes.is_some())
            .define("CLAMPS", self.clamps(dtype))
            .define("HAS_ZERO_POINT", self.zero_point != 0)
    }
}
