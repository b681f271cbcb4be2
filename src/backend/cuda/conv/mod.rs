//! Convolutions: which kernel serves a layer, and the variants of it that are worth timing.

pub mod autotune;
mod depthwise;
mod epilogue;
mod gating;
mod integer;
mod tiles;
mod weights;
mod wgmma;

pub use depthwise::Depthwise;
use epilogue::FloatEpilogue;
pub use gating::Gating;
use integer::IntegerEpilogue;
pub use integer::{ImageQuantizer, WORD_CHANNELS, has_integer_kernel};
use weights::WeightSource;

use super::constant::Constants;
use super::driver::Card;
use super::element::Element;
use super::filters::{FILTER_BLOCK, Packing, Weights};
use super::kernel::Kernel;
use super::launch::{Address, Launch, Params};
use super::operand::{Operand, four};
use super::row_order::RowOrder;
use super::target::{Path, Target};
use crate::Result;
use crate::graph::{Conv, Graph, NodeId, Op, Window};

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

/// What surrounds the sum.
#[derive(Clone)]
pub enum Epilogue {
    Floats(FloatEpilogue),
    Integers(IntegerEpilogue),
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
    pub packing: Packing,
    /// Those of `depthwise`, if there is one.
    window: [Window; 2],
    depthwise: Option<Depthwise>,
    pub operands: Operands,
    weights: WeightSource,
    pub epilogue: Epilogue,
    /// Of a gated product.
    linear_weights: Option<Address>,
}

/// How many neighbouring groups count as one. Codes prefer whole vectors of channels, and need whole words.
fn merged_groups(groups: usize, channels: usize, filters: usize, are_codes: bool) -> usize {
    let choices = (1..=GROUP_WIDTH / channels.min(filters)).filter(|&merged| groups.is_multiple_of(merged));
    let filling = |unit: usize| choices.clone().rfind(|merged| (merged * channels).is_multiple_of(unit));
    let for_codes = are_codes.then(|| filling(16).or_else(|| filling(WORD_CHANNELS))).flatten();
    for_codes.or_else(|| filling(1)).unwrap_or(1)
}

/// For weights of this shape. `before` is a depthwise layer that is fused into this one.
fn packing_for(
    path: Path,
    passes: usize,
    conv: &Conv,
    [count, rows, columns, own_channels]: [usize; 4],
    operands: &Operands,
    before: Option<&Layer>,
) -> (Method, Packing) {
    let images = &operands.images;
    let own_filters = count / conv.groups;
    let merged = merged_groups(conv.groups, own_channels, own_filters, images.element.is_code());
    let channels = own_channels * merged;
    let has_vectors = images.layout.is_dense()
        && images.address().is_aligned(16)
        && channels.is_multiple_of(images.element.per_vector());
    let method = match has_vectors {
        _ if before.is_some() => Method::Compute,
        false => Method::Gather,
        true if path == Path::Wgmma && wgmma::suits(conv.window, channels * images.element.size()) => Method::Wgmma,
        true => Method::Copy,
    };
    let element = if matches!(method, Method::Gather | Method::Compute) { operands.multiplied } else { images.element };
    let packing = Packing {
        element,
        passes,
        gain: 1,
        row_bytes: if method == Method::Wgmma { wgmma::row_bytes(channels * element.size()) } else { 128 },
        by_taps: method == Method::Wgmma,
        vector: operands.out.element.per_vector(),
        merged,
        groups: conv.groups / merged,
        channels,
        filters: own_filters * merged,
        taps: [rows, columns],
    };
    (method, packing)
}

impl Convolution {
    /// `before` is a depthwise layer that is fused into this one.
    pub fn of_floats(
        target: &Target,
        layer: &Layer,
        before: Option<&Layer>,
        operands: Operands,
        constants: &mut Constants,
    ) -> Self {
        let (method, mut packing) =
            packing_for(target.path, target.passes, &layer.conv, layer.shape, &operands, before);
        if packing.element == Element::HALF && layer.weights[0].needs_gain() {
            packing.gain = Weights::GAIN;
        }
        let (epilogue, weights) = FloatEpilogue::with_weights(layer, Some(packing), constants);
        Self {
            method,
            packing,
            window: before.unwrap_or(layer).conv.window,
            depthwise: before.map(|layer| Depthwise::new(layer, constants)),
            operands,
            weights: WeightSource::Packed(weights),
            epilogue: Epilogue::Floats(epilogue),
            linear_weights: None,
        }
    }

    /// A matrix kernel with the macros that both share. Adds the `Epilogue` to its parameters.
    fn kernel(&self, name: &'static str, params: &mut Params) -> Kernel {
        let kernel = Kernel::new(name).define("UNPACKED", self.unpacked_bytes() > 0);
        match &self.epilogue {
            Epilogue::Floats(epilogue) => epilogue.describe(kernel, params, &self.operands, self.is_aligned()),
            Epilogue::Integers(epilogue) => epilogue.describe(kernel, params, self),
        }
    }

    /// The results of a pixel, in one group.
    fn filters(&self) -> usize {
        self.operands.out.layout.shape[3] / self.packing.groups
    }

    /// The sums of a pixel, in one group.
    fn sums(&self) -> usize {
        self.filters() * self.factors()
    }

    /// Whether a tile of so many columns would be half idle, although narrower ones exist.
    fn is_too_narrow_for(&self, columns: usize) -> bool {
        columns >= 2 * self.sums().next_multiple_of(FILTER_BLOCK)
    }

    /// Whether a warp can take so many filters: each of its threads holds whole vectors of them.
    fn suits_columns(&self, columns: usize) -> bool {
        columns.is_multiple_of(4 * self.packing.vector * self.factors())
    }

    /// Whether the epilogue can move whole vectors.
    fn is_aligned(&self) -> bool {
        let Operands { residual, out, .. } = &self.operands;
        let whole =
            self.filters().is_multiple_of(self.packing.vector) && out.pitch().is_multiple_of(self.packing.vector);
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
