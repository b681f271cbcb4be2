//! Launches of `depthwise.cu`.

use super::{Finish, Operands};
use crate::Result;
use crate::backend::cuda::kernel::Kernel;
use crate::backend::cuda::launch::{Launch, Params};
use crate::backend::cuda::lower::pooling::lane_width;
use crate::backend::cuda::lower::{Operand, four};
use crate::graph::{Layout, Window};

const THREADS: usize = 128;

/// A row of weights must fit in registers.
pub fn suits([_, x]: [Window; 2]) -> bool {
    x.size <= 16
}

pub fn launch([y, x]: [Window; 2], operands: &Operands, finish: &Finish) -> Result<Launch> {
    let Operands { images, residual, out } = operands;
    let ([count, height, width, channels], [_, out_height, out_width, _]) =
        (four(&images.layout.shape), four(&out.layout.shape));
    let residual = residual.as_ref().map(|residual| Operand {
        layout: Layout { offset: residual.layout.offset, ..Layout::dense(&out.layout.shape) },
        ..*residual
    });
    let lane = lane_width(4, &[images, out, residual.as_ref().unwrap_or(out)]);
    // Neighbouring outputs share inputs only where the taps are next to each other.
    let (pixels, step) = match (x.dilation, x.stride) {
        (1, 1) => (4, 1),
        (1, 2) => (2, 1),
        _ => (1, x.dilation),
    };
    let runs = out_width.div_ceil(pixels);
    let threads = count * out_height * runs * (channels / lane);

    let mut params = Params::default();
    let kernel = finish
        .describe(Kernel::new("depthwise"), &mut params, operands, true)
        .define("IN", images.element.name())
        .define("LANE", lane)
        .define("PIXELS", pixels)
        .define("TAPS_Y", y.size)
        .define("TAPS_X", x.size)
        .define("STRIDE_X", x.stride)
        .define("DILATION_X", x.dilation)
        .define("STEP_X", step);
    params.pointer(images.address()).pointer(finish.addresses[0]).window(y, height, out_height).window(x, width, runs);
    params.divisors([channels / lane]).ints([out_width, channels, threads]);
    Ok(Launch::new(kernel, params, [threads.div_ceil(THREADS), 1, 1], [THREADS, 1])?.labelled("conv depthwise"))
}
