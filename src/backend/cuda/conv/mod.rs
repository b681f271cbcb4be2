//! Convolutions: which kernel serves a layer, and the variants of it that are worth timing.

pub mod autotune;
mod depthwise;
mod tiles;
mod wgmma;

pub use depthwise::Depthwise;

use super::constant::{Constant, Constants};
use super::driver::Card;
use super::element::Element;
use super::filters::{Filters, Packing, Weights};
use super::kernel::{Kernel, activation_call};
use super::launch::{Address, Launch, Params};
use super::operand::{Operand, four};
use super::row_order::RowOrder;
use super::target::{Path, Target};
use crate::Result;
use crate::graph::{Activation, Conv, Graph, NodeId, Op, Window};

/// Small groups are merged until they have this many channels or filters: a tile is no narrower.
const GROUP_WIDTH: usize = 32;

/// The estimates count cycles of an H100's multiprocessor. Their constants were fitted to timings on that card, and
/// need only be good enough to pick the variants that are timed.
const CYCLES_PER_MICROSECOND: f64 = 1700.0;
/// From the launch of a kernel to its first product.
const LAUNCH_CYCLES: f64 = 3000.0;
/// From asking for a tile in device memory to having it in shared memory.
const COPY_LATENCY_CYCLES: f64 = 900.0;

/// A convolution node's constant part.
pub struct Layer {
    conv: Conv,
    /// The node's own, then those of the layers that were merged into it.
    weights: Vec<Weights>,
    /// Filters, rows, columns and channels.
    shape: [usize; 4],
}

impl Layer {
    pub fn of(graph: &Graph, id: NodeId) -> Option<Self> {
        let Op::Conv(conv) = &graph[id].op else { return None };
        let view = &graph[id].inputs[1];
        let tensor = graph[view.node].constant()?.clone();
        let weights = vec![Weights { tensor, layout: view.layout.clone(), epilogue: conv.epilogue.clone() }];
        Some(Self { conv: Conv::clone(conv), weights, shape: four(view.shape()) })
    }

    /// With the filters of layers that differ from it only in their weights, scales and biases.
    #[must_use]
    pub fn followed_by(mut self, others: Vec<Self>) -> Self {
        for other in others {
            self.shape[0] += other.shape[0];
            self.weights.extend(other.weights);
        }
        self
    }
}

#[derive(Clone)]
pub struct Operands {
    /// Dense, or of few channels and any strides.
    pub images: Operand,
    pub residual: Option<Operand>,
    pub out: Operand,
    /// Of the pixels of `out` and `residual`.
    pub order: RowOrder,
    /// What images that are not copied as they are get converted to.
    pub multiplied: Element,
}

/// What surrounds the sum, as `epilogue.cuh` takes it.
#[derive(Clone)]
struct DeviceEpilogue {
    /// The expression of `ACTIVATE`, and its arguments.
    activate: String,
    arguments: [f32; 2],
    has_slopes: bool,
    gain: u32,
    /// The weights, the bias and the slopes.
    addresses: [Address; 3],
}

impl DeviceEpilogue {
    fn new(layer: &Layer, packing: Option<Packing>, constants: &mut Constants) -> Self {
        let filters = Filters { weights: layer.weights.clone(), packing };
        let [bias, slopes, _] = filters.offsets();
        let has_slopes = layer.conv.epilogue.slopes.is_some();
        // Layers with and without a ReLU then share a kernel.
        let identity = Activation::Clamp { low: f32::NEG_INFINITY, high: f32::INFINITY };
        let (function, values) = activation_call(layer.conv.epilogue.activation.unwrap_or(identity));
        let names = [", first", ", second"][..values.len()].concat();
        let activate = if has_slopes { "leaky_relu(x, slope)".to_owned() } else { format!("{function}(x{names})") };
        let start = constants.add(Constant::Filters(Box::new(filters)));
        Self {
            activate,
            arguments: [0, 1].map(|index| values.get(index).copied().unwrap_or(0.0)),
            has_slopes,
            gain: packing.map_or(1, |packing| packing.gain),
            addresses: [0, bias, slopes].map(|offset| start.plus(offset as isize)),
        }
    }

    /// Adds the macros to a kernel, and the `Epilogue` to its parameters.
    fn describe(&self, kernel: Kernel, params: &mut Params, operands: &Operands, aligned: bool) -> Kernel {
        let Operands { residual, out, .. } = operands;
        params.pointer(out.address()).pointer(residual.as_ref().map(Operand::address));
        params.pointer(self.addresses[1]).pointer(self.addresses[2]).ints([out.pitch(), out.layout.shape[3]]);
        params.value(self.arguments[0]).value(self.arguments[1]);
        let kernel = operands.order.describe(kernel, params);
        params.align();
        let is_quick = out.element.size() == 2 && ["gelu", "silu"].iter().any(|name| self.activate.starts_with(name));
        let prefix = if is_quick { "quick_" } else { "" };
        kernel
            .define("OUT", out.element.name())
            .define("RESIDUAL", residual.as_ref().unwrap_or(out).element.name())
            .define("ACTIVATE", format!("{prefix}{}", self.activate))
            .define("GAIN", self.gain)
            .define("SLOPES", self.has_slopes)
            .define("ALIGNED", aligned)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Method {
    Wgmma,
    /// `conv_tiles.cu`, copying vectors.
    Copy,
    /// `conv_tiles.cu`, picking single elements.
    Gather,
    /// `conv_tiles.cu`, computing a depthwise convolution.
    Compute,
}

/// One way to run a convolution.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Variant {
    /// An index in its kernel's table of tiles.
    tile: u8,
    /// Split-K: the blocks that share a tile's sum.
    split_k: u8,
    /// Occupancy: the blocks that are to fit on a multiprocessor.
    resident: u8,
    /// Whether a row of taps shares one copy of the pixels.
    shifted: bool,
}

/// A convolution that is computed as a matrix product.
#[derive(Clone)]
pub struct Convolution {
    method: Method,
    packing: Packing,
    /// Those of `depthwise`, if there is one.
    window: [Window; 2],
    depthwise: Option<Depthwise>,
    operands: Operands,
    epilogue: DeviceEpilogue,
}

impl Convolution {
    /// `before` is a depthwise layer that is fused into this one.
    pub fn new(
        target: &Target,
        layer: &Layer,
        before: Option<&Layer>,
        operands: Operands,
        constants: &mut Constants,
    ) -> Self {
        let conv = &layer.conv;
        let [count, rows, columns, own_channels] = layer.shape;
        let images = &operands.images;
        let own_filters = count / conv.groups;
        let most_merged = GROUP_WIDTH / own_channels.min(own_filters);
        let merged = (1..=most_merged).rfind(|&merged| conv.groups.is_multiple_of(merged)).unwrap_or(1);
        let channels = own_channels * merged;
        let has_vectors = images.layout.is_dense()
            && images.address().is_aligned(16)
            && channels.is_multiple_of(images.element.per_vector());
        let method = match has_vectors {
            _ if before.is_some() => Method::Compute,
            false => Method::Gather,
            true if target.path == Path::Wgmma && wgmma::suits(conv.window, channels * images.element.size()) => {
                Method::Wgmma
            }
            true => Method::Copy,
        };
        let element =
            if matches!(method, Method::Gather | Method::Compute) { operands.multiplied } else { images.element };
        let packing = Packing {
            element,
            passes: target.passes,
            gain: if element == Element::HALF && layer.weights[0].needs_gain() { Weights::GAIN } else { 1 },
            row_bytes: if method == Method::Wgmma { wgmma::row_bytes(channels * element.size()) } else { 128 },
            by_taps: method == Method::Wgmma,
            vector: operands.out.element.per_vector(),
            merged,
            groups: conv.groups / merged,
            channels,
            filters: own_filters * merged,
            taps: [rows, columns],
        };
        let epilogue = DeviceEpilogue::new(layer, Some(packing), constants);
        let window = before.unwrap_or(layer).conv.window;
        let depthwise = before.map(|layer| Depthwise::new(layer, constants));
        Self { method, packing, window, depthwise, operands, epilogue }
    }

    /// Whether the epilogue can move whole vectors.
    fn is_aligned(&self) -> bool {
        let Operands { residual, out, .. } = &self.operands;
        let whole =
            self.packing.filters.is_multiple_of(self.packing.vector) && out.pitch().is_multiple_of(self.packing.vector);
        whole && residual.iter().chain([out]).all(|operand| operand.address().is_aligned(16))
    }

    /// All that the card can run, best first by estimate, with the estimates in microseconds.
    pub fn variants(&self, card: &Card) -> Vec<(Variant, f64)> {
        let mut variants = match self.method {
            Method::Wgmma => wgmma::variants(self, card),
            _ => tiles::variants(self, card),
        };
        variants.sort_by(|a, b| a.1.total_cmp(&b.1));
        variants
    }

    pub fn launch(&self, variant: Variant, card: &Card) -> Result<Launch> {
        match self.method {
            Method::Wgmma => wgmma::launch(self, variant, card),
            _ => tiles::launch(self, variant),
        }
    }
}

/// The numbers of blocks among which `steps` can be split so that none is left without work.
fn split_k_choices(steps: usize, choices: &'static [u8]) -> impl Iterator<Item = u8> {
    choices
        .iter()
        .copied()
        .filter(move |&split_k| steps.div_ceil(steps.div_ceil(split_k.into())) == usize::from(split_k))
}
