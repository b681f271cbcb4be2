//! Launches of `conv_tiles.cu`.

use super::{
    COPY_LATENCY_CYCLES, CYCLES_PER_MICROSECOND, Convolution, Depthwise, LAUNCH_CYCLES, Method, Variant, WORD_CHANNELS,
    split_k_choices,
};
use crate::Result;
use crate::backend::cuda::driver::Card;
use crate::backend::cuda::launch::{Address, COUNTERS, Launch, Params, Space};
use crate::backend::cuda::operand::{four, lane_width};
use crate::graph::Layout;

/// Each warp takes `16 * slabs` pixels by `columns` filters.
struct Tile {
    warps: [usize; 2],
    slabs: usize,
    columns: usize,
}

const TILES: [Tile; 6] = [
    Tile { warps: [4, 1], slabs: 1, columns: 32 },
    Tile { warps: [2, 2], slabs: 2, columns: 32 },
    Tile { warps: [4, 1], slabs: 2, columns: 32 },
    Tile { warps: [4, 1], slabs: 2, columns: 64 },
    Tile { warps: [4, 2], slabs: 2, columns: 64 },
    Tile { warps: [4, 1], slabs: 1, columns: 64 },
];
/// The most static shared memory of the kernel.
const LIST_BYTES: usize = 4096;

// For the estimate; see `CYCLES_PER_MICROSECOND`.
/// One step of one sum.
const MMA_CYCLES: f64 = 1.0 / 16.0;
const FMA_CYCLES: f64 = 0.35;
/// Bringing one row of a step into shared memory.
const COPIED_ROW_CYCLES: f64 = 3.0;
const GATHERED_ROW_CYCLES: f64 = 8.0;
const STORED_SUMS_PER_CYCLE: f64 = 8.0;
/// Adding up the partial sums of split-K through device memory.
const EXCHANGE_CYCLES: f64 = 2500.0;
const EXCHANGED_SUMS_PER_CYCLE: f64 = 12.0;

/// A convolution cut up by a variant.
struct Tiling {
    tile: &'static Tile,
    /// Pixels and filters of a tile.
    size: [usize; 2],
    /// The strips that a row of the result is computed in, and the positions of all strips.
    strips: usize,
    positions: usize,
    column_tiles: usize,
    tiles: usize,
    steps: usize,
    stages: usize,
    shared_bytes: usize,
}

impl Tiling {
    fn new(conv: &Convolution, variant: Variant) -> Self {
        let tile = &TILES[usize::from(variant.tile)];
        let size = [16 * tile.slabs * tile.warps[0], tile.columns * tile.warps[1]];
        let column_tiles = conv.sums().div_ceil(size[1]);
        let steps = conv.packing.steps().div_ceil(variant.split_k.into());
        // A third stage helps only copies that are asynchronous.
        let stages = if conv.packing.passes > 0 && conv.method == Method::Copy { 3 } else { 2 };
        let shared_bytes = steps.min(stages) * (size[0] + size[1]) * 128;
        let out = &conv.operands.out.layout.shape;
        let strip = conv.depthwise.as_ref().map_or(1, Depthwise::strip_length);
        let strips = out[2].div_ceil(strip);
        let positions = out[0] * out[1] * strips * strip;
        Self {
            tile,
            size,
            strips,
            positions,
            column_tiles,
            tiles: column_tiles * positions.div_ceil(size[0]),
            steps,
            stages,
            shared_bytes,
        }
    }

    /// Rough cycles: enough to pick the few variants that are timed.
    fn estimate(&self, conv: &Convolution, split_k: usize, card: &Card) -> f64 {
        let [rows, columns] = self.size.map(|size| size as f64);
        let turns = (self.tiles * split_k * conv.packing.groups).div_ceil(card.multiprocessors) as f64;
        let passes = conv.packing.passes as f64;
        let multiply = rows * columns * if passes > 0.0 { passes * MMA_CYCLES } else { FMA_CYCLES };
        let pixel_cycles = if conv.method == Method::Copy { COPIED_ROW_CYCLES } else { GATHERED_ROW_CYCLES };
        let copy = rows * pixel_cycles + columns * COPIED_ROW_CYCLES;
        let latency = self.steps as f64 * COPY_LATENCY_CYCLES / (self.stages - 1) as f64;
        let exchange = EXCHANGE_CYCLES + split_k as f64 * rows * columns / EXCHANGED_SUMS_PER_CYCLE;
        let reduction = if split_k > 1 { exchange } else { 0.0 };
        let tile_cycles = self.steps as f64 * (multiply + copy) + rows * columns / STORED_SUMS_PER_CYCLE;
        LAUNCH_CYCLES + reduction + latency.max(turns * tile_cycles)
    }
}

pub fn variants(conv: &Convolution, card: &Card) -> Vec<(Variant, f64)> {
    let every = (0..TILES.len() as u8).flat_map(|tile| {
        split_k_choices(conv.packing.steps(), &[1, 2, 3, 4, 6, 8, 12, 16, 32]).map(move |split_k| Variant {
            tile,
            split_k,
            resident: 0,
            shifted: false,
        })
    });
    let rate = |variant: Variant| {
        let tiling = Tiling::new(conv, variant);
        let split_k = usize::from(variant.split_k);
        let may_split = tiling.tiles * conv.packing.groups * split_k <= (4 * card.multiprocessors).min(COUNTERS);
        let fits = tiling.shared_bytes + LIST_BYTES <= card.shared_bytes && !conv.is_too_narrow_for(tiling.size[1]);
        (fits && conv.suits_columns(tiling.tile.columns) && (split_k == 1 || may_split))
            .then(|| (variant, tiling.estimate(conv, split_k, card) / CYCLES_PER_MICROSECOND))
    };
    every.filter_map(rate).collect()
}

pub fn launch(conv: &Convolution, variant: Variant) -> Result<Launch> {
    let tiling = Tiling::new(conv, variant);
    let packing = &conv.packing;
    let split_k = usize::from(variant.split_k);
    let images = &conv.operands.images;
    let out = &conv.operands.out.layout.shape;
    // The kernel takes a word of codes as one element.
    let word = if images.element.is_code() { WORD_CHANNELS } else { 1 };
    let mut strides: Vec<isize> =
        images.layout.axes().map(|(size, stride)| if size == 1 { 0 } else { stride }).collect();
    for stride in &mut strides[..3] {
        *stride /= word as isize;
    }
    let [_, height, width, channels] = four(&images.layout.shape);
    // Offsets within a window have 32 bits.
    let shape = vec![conv.window[0].span(), conv.window[1].span(), channels];
    let (low, high) = Layout { shape: shape.into(), strides: strides[1..].into(), offset: 0 }.bounds();
    ensure!(i32::try_from(high - low).is_ok(), LimitExceeded, "a window spans too much memory for the GPU's kernels");

    let mut params = Params::default();
    let mut kernel = conv
        .kernel("conv_tiles", &mut params)
        .define("IN", images.element.name_in_words(word))
        .define("OPERAND", packing.element.name_in_words(word))
        .define("PASSES", packing.passes)
        .define("GATHER", conv.method == Method::Gather)
        .define("DEPTHWISE", conv.method == Method::Compute)
        .define("WARP_ROWS", tiling.tile.warps[0])
        .define("WARP_COLUMNS", tiling.tile.warps[1])
        .define("SLABS", tiling.tile.slabs)
        .define("COLUMNS", tiling.tile.columns)
        .define("STAGES", tiling.stages);
    conv.describe_factors(params.pointer(images.address()));
    let partial_sums = Address::from(Space::Scratch).plus(conv.unpacked_bytes() as isize);
    params.pointer(partial_sums).pointer(Address::from(Space::Counters));
    params.longs([strides[0]]).ints(strides[1..].iter().copied());
    params.window(conv.window[0], height, out[1]).window(conv.window[1], width, tiling.strips);
    params.divisors([packing.channels / word, packing.taps[1], tiling.column_tiles]);
    params.ints([
        tiling.positions,
        conv.filters(),
        packing.padded_filters(),
        packing.depth() / word,
        packing.steps(),
        tiling.steps,
    ]);
    if let Some(depthwise) = &conv.depthwise {
        let [low, high] = depthwise.epilogue.activating.arguments();
        params.pointer(depthwise.weights).pointer(depthwise.epilogue.bias).value(low).value(high).ints([out[2]]);
        kernel = depthwise.describe(kernel, lane_width(4, &[images]));
    }

    let threads = 32 * tiling.tile.warps[0] * tiling.tile.warps[1];
    let mut launch = Launch::new(kernel, params, [tiling.tiles, split_k, packing.groups], [threads, 1])?;
    launch.shared_bytes = tiling.shared_bytes;
    let scratch =
        if split_k > 1 { tiling.tiles * packing.groups * split_k * tiling.size[0] * tiling.size[1] * 4 } else { 0 };
    let path = match packing.passes {
        0 => "plain",
        1 => "mma",
        _ => "mma three-pass",
    };
    let source = match conv.method {
        Method::Gather => " gather",
        Method::Compute => " after depthwise",
        _ => "",
    };
    let split = if split_k > 1 { format!(" split-K {split_k}") } else { String::new() };
    let label = format!("conv{} {path} {}x{}{source}{split}", conv.arithmetic(), tiling.size[0], tiling.size[1]);
    Ok(launch.with_scratch(conv.unpacked_bytes() + scratch).labelled(label))
}
