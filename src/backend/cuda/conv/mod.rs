//! Convolutions: which kernel serves a layer, and the variants of it that are worth timing.

mod depthwise;
mod filters;
mod tiles;
pub mod tuning;
mod wgmma;

pub use filters::Filters;
use filters::Packing;

use super::constant::{Constant, Constants};
use super::driver::Card;
use super::element::Element;
use super::kernel::Kernel;
use super::launch::{Address, Launch, Params};
use super::lower::expression::activation_call;
use super::lower::{Operand, Work, four};
use super::target::{Path, Target};
use crate::Result;
use crate::graph::{Activation, Conv, Layout, Tensor, Window};

/// Images of up to this many channels are best read from wherever they are.
pub const FEW_CHANNELS: usize = 7;
/// Small groups are merged until they have this many channels or filters: a tile is no narrower.
const GROUP_WIDTH: usize = 32;

#[derive(Clone)]
pub struct Operands {
    /// Dense, or of few channels and any strides.
    pub images: Operand,
    pub residual: Option<Operand>,
    pub out: Operand,
}

/// What surrounds the sum, as `epilogue.cuh` takes it.
#[derive(Clone)]
struct Finish {
    /// The expression of `ACTIVATE`, and its arguments.
    activate: String,
    arguments: [f32; 2],
    has_slopes: bool,
    /// The weights, the bias and the slopes.
    addresses: [Address; 3],
}

impl Finish {
    fn new(filters: Filters, constants: &mut Constants) -> Self {
        let ([bias, slopes, _], has_slopes) = (filters.offsets(), filters.epilogue.slopes.is_some());
        // Layers with and without a ReLU then share a kernel.
        let identity = Activation::Clamp { low: f32::NEG_INFINITY, high: f32::INFINITY };
        let (function, values) = activation_call(filters.epilogue.activation.unwrap_or(identity));
        let names = [", first", ", second"][..values.len()].concat();
        let activate = if has_slopes { "leaky_relu(x, slope)".to_owned() } else { format!("{function}(x{names})") };
        let start = constants.add(Constant::Filters(Box::new(filters)));
        Self {
            activate,
            arguments: [0, 1].map(|index| values.get(index).copied().unwrap_or(0.0)),
            has_slopes,
            addresses: [0, bias, slopes].map(|offset| start.plus(offset as isize)),
        }
    }

    /// Adds the macros to a kernel, and the `Epilogue` to its parameters.
    fn describe(&self, kernel: Kernel, params: &mut Params, operands: &Operands, aligned: bool) -> Kernel {
        let Operands { residual, out, .. } = operands;
        params.pointer(out.address()).pointer(residual.as_ref().map(Operand::address));
        params.pointer(self.addresses[1]).pointer(self.addresses[2]).ints([out.pitch(), out.layout.shape[3]]);
        params.value(self.arguments[0]).value(self.arguments[1]);
        kernel
            .define("OUT", out.element.name())
            .define("RESIDUAL", residual.as_ref().unwrap_or(out).element.name())
            .define("ACTIVATE", &self.activate)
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
}

/// One way to run a convolution.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Variant {
    /// An index in its kernel's table of tiles.
    tile: u8,
    /// The blocks that share a tile's sum.
    parts: u8,
    /// The blocks that are to fit on a multiprocessor.
    resident: u8,
    /// Whether a row of taps shares one copy of the pixels.
    shifted: bool,
}

/// A convolution that is computed as a matrix product.
#[derive(Clone)]
pub struct Convolution {
    method: Method,
    packing: Packing,
    window: [Window; 2],
    operands: Operands,
    finish: Finish,
}

impl Convolution {
    fn pixels(&self) -> usize {
        self.operands.out.layout.shape[..3].iter().product()
    }

    /// Whether the epilogue can move whole vectors.
    fn is_aligned(&self) -> bool {
        let Operands { residual, out, .. } = &self.operands;
        let whole =
            self.packing.filters.is_multiple_of(self.packing.run) && out.pitch().is_multiple_of(self.packing.run);
        whole && residual.iter().chain([out]).all(|operand| operand.address().is_aligned(16))
    }

    /// All that the card can run, best first by estimate, with the estimates in microseconds.
    pub fn variants(&self, card: &Card) -> Vec<(Variant, f64)> {
        let mut variants = match self.method {
            Method::Wgmma => wgmma::variants(self, card),
            Method::Copy | Method::Gather => tiles::variants(self, card),
        };
        variants.sort_by(|a, b| a.1.total_cmp(&b.1));
        variants
    }

    pub fn launch(&self, variant: Variant, card: &Card) -> Result<Launch> {
        match self.method {
            Method::Wgmma => wgmma::launch(self, variant, card),
            Method::Copy | Method::Gather => tiles::launch(self, variant),
        }
    }
}

/// The ways to cut `steps` into parts of which none is empty, as the number of parts.
fn splits(steps: usize, choices: &'static [u8]) -> impl Iterator<Item = u8> {
    choices.iter().copied().filter(move |&parts| steps.div_ceil(steps.div_ceil(parts.into())) == usize::from(parts))
}

pub fn lower(
    target: &Target,
    conv: &Conv,
    (weights, layout): (&Tensor, &Layout),
    operands: Operands,
    constants: &mut Constants,
) -> Result<Work> {
    let [count, rows, columns, own_channels] = four(&layout.shape);
    let filters = |packing| Filters {
        weights: weights.clone(),
        layout: layout.clone(),
        epilogue: conv.epilogue.clone(),
        packing,
    };
    if conv.groups > 1 && conv.groups == count && own_channels == 1 && depthwise::suits(conv.window) {
        return depthwise::launch(conv.window, &operands, &Finish::new(filters(None), constants)).map(Work::Ready);
    }
    let (images, own_filters) = (&operands.images, count / conv.groups);
    let most_merged = GROUP_WIDTH / own_channels.min(own_filters);
    let merged = (1..=most_merged).rfind(|&merged| conv.groups.is_multiple_of(merged)).unwrap_or(1);
    let channels = own_channels * merged;
    let has_vectors = images.layout.is_dense()
        && images.address().is_aligned(16)
        && channels.is_multiple_of(images.element.per_vector());
    let method = match has_vectors {
        false => Method::Gather,
        true if target.path == Path::Wgmma && wgmma::suits(conv.window, channels * images.element.size()) => {
            Method::Wgmma
        }
        true => Method::Copy,
    };
    let element: Element = if method == Method::Gather { target.narrow } else { images.element };
    let packing = Packing {
        element,
        rounded: target.has_tensor_cores(),
        row_bytes: if method == Method::Wgmma { wgmma::row_bytes(channels * element.size()) } else { 128 },
        by_taps: method == Method::Wgmma,
        run: operands.out.element.per_vector(),
        merged,
        groups: conv.groups / merged,
        channels,
        filters: own_filters * merged,
        taps: [rows, columns],
    };
    let finish = Finish::new(filters(Some(packing)), constants);
    Ok(Work::Convolution(Box::new(Convolution { method, packing, window: conv.window, operands, finish })))
}
