//! Launches of the pooling kernels.

use crate::Result;
use crate::backend::cuda::conv::WORD_CHANNELS;
use crate::backend::cuda::driver::Card;
use crate::backend::cuda::element::Element;
use crate::backend::cuda::kernel::Kernel;
use crate::backend::cuda::launch::{Launch, Params};
use crate::backend::cuda::operand::{Operand, four, lane_width};
use crate::graph::{DType, Pool, PoolKind, RegionMode, limits};

/// The largest window that is compiled in.
const UNROLLED_TAPS: usize = 25;
const THREADS: usize = 256;

pub fn pool(card: &Card, pool: &Pool, input: &Operand, out: &Operand) -> Result<Launch> {
    let [_, height, width, channels] = four(&input.layout.shape);
    let [_, out_height, out_width, _] = four(&out.layout.shape);
    let [y, x] = pool.window;
    let lane = lane_width(input.element.per_vector(), &[input, out]);
    // The channels of one of the kernel's elements.
    let word = if input.element.is_code() && lane >= WORD_CHANNELS { WORD_CHANNELS } else { 1 };
    let taps = y.size * x.size;
    let threads = out.layout.len() / lane;
    // The size of a window over the whole image changes with the image.
    let is_global = [y.size, x.size] == [height, width] && taps > 9;
    let unrolled = taps <= UNROLLED_TAPS && !is_global;
    let wanted = (card.multiprocessors * 4 * THREADS).div_ceil(threads).min(taps.div_ceil(4));
    let sharers = if unrolled { 1 } else { wanted.next_power_of_two().min(32) };

    let mut params = Params::default();
    params.pointer(out.address()).pointer(input.address()).window(y, height, out_height).window(x, width, out_width);
    params.divisors([channels / lane, x.size]).ints([out.pitch() / word, channels / word, threads]);
    for (window, extent) in [(y, height as isize), (x, width as isize)] {
        params.ints(match pool.kind {
            PoolKind::Average { count_padding: true } => {
                [-(window.pad_before as isize), extent + window.pad_after as isize]
            }
            PoolKind::Average { count_padding: false } => [0, extent],
            PoolKind::Max | PoolKind::Sum => [0, 0],
        });
    }
    let lowest = match (input.element, word) {
        (Element::Plain(DType::U8), 1) => "0",
        (Element::Plain(DType::I8), 1) => "-128",
        (Element::Plain(DType::U8), _) => "Quad<u8>{0}",
        (Element::Plain(DType::I8), _) => "Quad<i8>{0x80808080}",
        _ => "-3.402823466e38f",
    };
    let label = if input.element.is_code() { "max pool int8" } else { "pool" };
    let kernel = Kernel::new("pool")
        .define("IN", input.element.name_in_words(word))
        .define("OUT", out.element.name_in_words(word))
        .define("LANE", lane / word)
        .define("LOWEST", lowest)
        .define("MAXIMUM", pool.kind == PoolKind::Max)
        .define("TAPS_Y", if unrolled { y.size } else { 0 })
        .define("TAPS_X", if unrolled { x.size } else { 0 });
    let block = [if unrolled { THREADS / 2 } else { THREADS / sharers }, sharers];
    Ok(Launch::new(kernel, params, [threads.div_ceil(block[0]), 1, 1], block)?.labelled(label))
}

pub fn region_pool(mode: RegionMode, inputs: &[Operand], out: &Operand) -> Result<Launch> {
    let [images, height, width, channels] = four(&inputs[0].layout.shape);
    let mut params = Params::default();
    params.pointer(out.address()).pointer(inputs[0].address()).pointer(inputs[1].address());
    params.longs([out.layout.len(), channels]).ints([images, height, width, limits::REGION_SAMPLES]);
    let kernel = Kernel::new("region_pool")
        .define("BILINEAR", matches!(mode, RegionMode::BilinearMean | RegionMode::BilinearMax))
        .define("MAXIMUM", matches!(mode, RegionMode::Max | RegionMode::BilinearMax));
    Launch::flat(kernel, params, out.layout.len())
}
