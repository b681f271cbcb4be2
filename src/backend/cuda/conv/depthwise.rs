//! Convolutions with one filter a channel: on their own, and as the first part of a pointwise convolution.

use super::{DeviceEpilogue, Layer, Operands};
use crate::Result;
use crate::backend::cuda::constant::Constants;
use crate::backend::cuda::kernel::Kernel;
use crate::backend::cuda::launch::{Launch, Params};
use crate::backend::cuda::operand::{Operand, four, lane_width};
use crate::graph::{Activation, Layout, Window};

const THREADS: usize = 128;
/// A pointwise convolution with more filters would compute the depthwise one again for each tile of them.
const FUSED_FILTERS: usize = 64;
/// With more channels a block's share is so long that two kernels are faster, at every batch size.
const FUSED_CHANNELS: usize = 32;

impl Layer {
    /// Whether `depthwise.cuh` can compute it: a row of weights must fit in registers.
    pub fn is_depthwise(&self) -> bool {
        let [filters, _, columns, channels] = four(&self.layout.shape);
        self.conv.groups > 1 && self.conv.groups == filters && channels == 1 && columns <= 16
    }

    /// Whether `next`, its only reader, should compute it on the spot instead of reading its result.
    pub fn fuses_into(&self, next: &Layer) -> bool {
        let epilogue = &self.conv.epilogue;
        let [channels, rows, columns, _] = four(&self.layout.shape);
        let clamps = epilogue.slopes.is_none() && matches!(epilogue.activation, None | Some(Activation::Clamp { .. }));
        let is_pointwise = next.conv.window == [Window::POINT; 2] && next.conv.groups == 1;
        let is_light = rows * columns <= 9 && channels <= FUSED_CHANNELS && next.layout.shape[0] <= FUSED_FILTERS;
        self.is_depthwise() && clamps && is_pointwise && is_light
    }
}

#[derive(Clone)]
pub struct Depthwise {
    pub window: [Window; 2],
    pub(super) epilogue: DeviceEpilogue,
}

impl Depthwise {
    pub fn new(layer: &Layer, constants: &mut Constants) -> Self {
        Self { window: layer.conv.window, epilogue: DeviceEpilogue::new(layer.filters(None), constants) }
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

    pub fn launch(&self, operands: &Operands) -> Result<Launch> {
        let Operands { images, residual, out, .. } = operands;
        let [count, height, width, channels] = four(&images.layout.shape);
        let [_, out_height, out_width, _] = four(&out.layout.shape);
        let residual = residual.as_ref().map(|residual| Operand {
            layout: Layout { offset: residual.layout.offset, ..Layout::dense(&out.layout.shape) },
            ..*residual
        });
        let lane = lane_width(4, &[images, out, residual.as_ref().unwrap_or(out)]);
        let strips = out_width.div_ceil(self.strip_length());
        let threads = count * out_height * strips * (channels / lane);

        let mut params = Params::default();
        let kernel = self.epilogue.describe(Kernel::new("depthwise"), &mut params, operands, true);
        let kernel = self.describe(kernel.define("IN", images.element.name()), lane);
        params.pointer(images.address()).pointer(self.epilogue.addresses[0]);
        params.window(self.window[0], height, out_height).window(self.window[1], width, strips);
        params.divisors([channels / lane]).ints([out_width, threads]);
        Ok(Launch::new(kernel, params, [threads.div_ceil(THREADS), 1, 1], [THREADS, 1])?.labelled("conv depthwise"))
    }
}
