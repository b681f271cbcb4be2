//! Convolutions with one filter a channel: on their own, and as the first part of a pointwise convolution.

use super::{FloatEpilogue, Layer, Operands};
use crate::Result;
use crate::backend::cuda::constant::Constants;
use crate::backend::cuda::driver::Card;
use crate::backend::cuda::kernel::Kernel;
use crate::backend::cuda::launch::{Address, Launch, Params};
use crate::backend::cuda::operand::{Operand, four, lane_width};
use crate::graph::{Activation, Layout, Window};

const THREADS: usize = 128;
/// A pointwise convolution with more filters would compute the depthwise one again for each tile of them.
const FUSED_FILTERS: usize = 64;
/// The window that `depthwise_large.cu` takes. On an H100 it is three times as fast there, and no faster at 5 taps.
/// The weights of a larger one would overflow the registers.
const LARGE_TAPS: usize = 7;
/// Its patches. Feature maps of the usual 224-pixel images are multiples of these.
const PATCH_WIDTH: usize = 7;
const PATCH_HEIGHT: usize = 7;

impl Layer {
    /// With more channels a block's share is so long that two kernels are faster, at every batch size.
    pub const FUSED_CHANNELS: usize = 32;

    /// Whether `depthwise.cuh` can compute it: a row of weights must fit in registers.
    pub fn is_depthwise(&self) -> bool {
        let [filters, _, columns, channels] = self.shape;
        self.conv.groups > 1 && self.conv.groups == filters && channels == 1 && columns <= 16
    }

    /// Whether `next`, its only reader, should compute it on the spot instead of reading its result.
    pub fn fuses_into(&self, next: &Layer) -> bool {
        let epilogue = &self.conv.epilogue;
        let [channels, rows, columns, _] = self.shape;
        let clamps = epilogue.slopes.is_none() && matches!(epilogue.activation, None | Some(Activation::Clamp { .. }));
        let is_pointwise = next.conv.window == [Window::POINT; 2] && next.conv.groups == 1;
        let is_light = rows * columns <= 9 && channels <= Self::FUSED_CHANNELS && next.shape[0] <= FUSED_FILTERS;
        self.is_depthwise() && clamps && is_pointwise && is_light
    }
}

#[derive(Clone)]
pub struct Depthwise {
    pub window: [Window; 2],
    pub(super) weights: Address,
    pub(super) epilogue: FloatEpilogue,
}

impl Depthwise {
    pub fn new(layer: &Layer, constants: &mut Constants) -> Self {
        let (epilogue, weights) = FloatEpilogue::with_weights(layer, None, constants);
        Self { window: layer.conv.window, weights, epilogue }
    }

    /// The neighbouring outputs that a thread takes. They share inputs only where the taps are next to each other.
    pub fn strip_length(&self) -> usize {
        match (self.window[1].dilation, self.window[1].stride) {
            (1, 1) => 4,
            (1, 2) => 2,
            _ => 1,
        }
    }

    /// Adds the macros of `depthwise.cuh`.
    pub fn describe(&self, kernel: Kernel, lane: usize) -> Kernel {
        let [y, x] = self.window;
        kernel
            .define("LANE", lane)
            .define("PIXELS", self.strip_length())
            .define("TAPS_Y", y.size)
            .define("TAPS_X", x.size)
            .define("STRIDE_X", x.stride)
            .define("DILATION_X", x.dilation)
    }

    pub fn launch(&self, card: &Card, operands: &Operands) -> Result<Launch> {
        let Operands { images, residual, out, .. } = operands;
        let [count, height, width, channels] = four(&images.layout.shape);
        let [_, out_height, out_width, _] = four(&out.layout.shape);
        let residual = residual.as_ref().map(|residual| Operand {
            layout: Layout { offset: residual.layout.offset, ..Layout::dense(&out.layout.shape) },
            ..*residual
        });
        let lane = lane_width(4, &[images, out, residual.as_ref().unwrap_or(out)]);
        let [y, x] = self.window;
        let is_square = (y.size, y.stride) == (x.size, x.stride) && y.dilation == 1 && x.dilation == 1;
        if is_square && x.size == LARGE_TAPS && x.stride <= 2 {
            return self.launch_large(card, operands);
        }
        let strips = out_width.div_ceil(self.strip_length());
        let threads = count * out_height * strips * (channels / lane);

        let mut params = Params::default();
        let kernel = self.epilogue.describe(Kernel::new("depthwise"), &mut params, operands, true);
        let kernel = self.describe(kernel.define("IN", images.element.name()), lane);
        params.pointer(images.address()).pointer(self.weights);
        params.window(self.window[0], height, out_height).window(self.window[1], width, strips);
        params.divisors([channels / lane]).ints([out_width, threads]);
        Ok(Launch::new(kernel, params, [threads.div_ceil(THREADS), 1, 1], [THREADS, 1])?.labelled("conv depthwise"))
    }

    fn launch_large(&self, card: &Card, operands: &Operands) -> Result<Launch> {
        let Operands { images, residual, out, .. } = operands;
        let [count, height, width, channels] = four(&images.layout.shape);
        let [_, out_height, out_width, _] = four(&out.layout.shape);
        let [y, x] = self.window;
        let patches_across = out_width.div_ceil(PATCH_WIDTH);
        let threads_for = |rows: usize| count * out_height.div_ceil(rows) * patches_across * channels;
        let is_tall = threads_for(PATCH_HEIGHT) >= card.multiprocessors * THREADS;
        let rows = if is_tall { PATCH_HEIGHT } else { 1 };
        let threads = threads_for(rows);

        let mut params = Params::default();
        let kernel = self
            .epilogue
            .describe(Kernel::new("depthwise_large"), &mut params, operands, true)
            .define("IN", images.element.name())
            .define("HAS_RESIDUAL", residual.is_some())
            .define("CHANNELS", channels)
            .define("LANE", 1)
            .define("TAPS", x.size)
            .define("STRIDE", x.stride)
            .define("PIXELS", PATCH_WIDTH)
            .define("ROWS", PATCH_HEIGHT);
        params.pointer(images.address()).pointer(self.weights);
        params.window(y, height, out_height.div_ceil(rows)).window(x, width, patches_across);
        params.ints([out_height, out_width, threads, is_tall.into()]);
        Ok(Launch::new(kernel, params, [threads.div_ceil(THREADS), 1, 1], [THREADS, 1])?
            .labelled("conv depthwise large"))
    }
}
