//! Launches of `conv_tiles.cu`.

use super::{Convolution, Depthwise, Method, Variant, splits};
use crate::Result;
use crate::backend::cuda::driver::Card;
use crate::backend::cuda::kernel::Kernel;
use crate::backend::cuda::launch::{Address, COUNTERS, Launch, Params, Space};
use crate::backend::cuda::lower::four;
use crate::backend::cuda::lower::pooling::lane_width;
use crate::graph::Layout;

/// Each warp takes `16 * slabs` pixels by `columns` filters.
struct Tile {
    warps: [usize; 2],
    slabs: usize,
    columns: usize,
}

const TILES: [Tile; 5] = [
    Tile { warps: [4, 1], slabs: 1, columns: 32 },
    Tile { warps: [2, 2], slabs: 2, columns: 32 },
    Tile { warps: [4, 1], slabs: 2, columns: 32 },
    Tile { warps: [4, 1], slabs: 2, columns: 64 },
    Tile { warps: [4, 2], slabs: 2, columns: 64 },
];
/// The most static shared memory of the kernel.
const LIST_BYTES: usize = 4096;

/// A convolution cut up by a variant.
struct Cut {
    tile: &'static Tile,
    /// Pixels and filters of a tile.
    size: [usize; 2],
    /// The runs that a row of the result is computed in, and the positions of all runs.
    runs: usize,
    positions: usize,
    column_tiles: usize,
    tiles: usize,
    steps: usize,
    stages: usize,
    shared_bytes: usize,
}

impl Cut {
    fn new(conv: &Convolution, variant: Variant) -> Self {
        let tile = &TILES[usize::from(variant.tile)];
        let size = [16 * tile.slabs * tile.warps[0], tile.columns * tile.warps[1]];
        let column_tiles = conv.packing.filters.div_ceil(size[1]);
        let steps = conv.packing.steps().div_ceil(variant.parts.into());
        // A third stage helps only copies that are asynchronous.
        let stages = if conv.packing.passes > 0 && conv.method == Method::Copy { 3 } else { 2 };
        let shared_bytes = steps.min(stages) * (size[0] + size[1]) * 128;
        let out = &conv.operands.out.layout.shape;
        let run = conv.depthwise.as_ref().map_or(1, Depthwise::run_length);
        let runs = out[2].div_ceil(run);
        let positions = out[0] * out[1] * runs * run;
        Self {
            tile,
            size,
            runs,
            positions,
            column_tiles,
            tiles: column_tiles * positions.div_ceil(size[0]),
            steps,
            stages,
            shared_bytes,
        }
    }

    /// Rough cycles: enough to pick the few variants that are timed.
    fn estimate(&self, conv: &Convolution, parts: usize, card: &Card) -> f64 {
        let [rows, columns] = self.size.map(|size| size as f64);
        let turns = (self.tiles * parts * conv.packing.groups).div_ceil(card.multiprocessors) as f64;
        let multiply = rows * columns * if conv.packing.passes > 0 { conv.packing.passes as f64 / 16.0 } else { 0.35 };
        let copy = (rows * if conv.method == Method::Copy { 3.0 } else { 8.0 }) + columns * 3.0;
        let latency = self.steps as f64 * 900.0 / (self.stages - 1) as f64;
        let joining = if parts > 1 { 2500.0 + parts as f64 * rows * columns / 12.0 } else { 0.0 };
        3000.0 + joining + latency.max(turns * (self.steps as f64 * (multiply + copy) + rows * columns / 8.0))
    }
}

pub fn variants(conv: &Convolution, card: &Card) -> Vec<(Variant, f64)> {
    let every = (0..TILES.len() as u8).flat_map(|tile| {
        splits(conv.packing.steps(), &[1, 2, 3, 4, 6, 8, 12, 16, 32]).map(move |parts| Variant {
            tile,
            parts,
            resident: 0,
            shifted: false,
        })
    });
    let rate = |variant: Variant| {
        let cut = Cut::new(conv, variant);
        let parts = usize::from(variant.parts);
        let may_split = cut.tiles * conv.packing.groups * parts <= (4 * card.multiprocessors).min(COUNTERS);
        let fits =
            cut.shared_bytes + LIST_BYTES <= card.shared_bytes && cut.size[1] < 2 * conv.packing.padded_filters();
        (fits && (parts == 1 || may_split)).then(|| (variant, cut.estimate(conv, parts, card) / 1700.0))
    };
    every.filter_map(rate).collect()
}

pub fn launch(conv: &Convolution, variant: Variant) -> Result<Launch> {
    let cut = Cut::new(conv, variant);
    let packing = &conv.packing;
    let parts = usize::from(variant.parts);
    let images = &conv.operands.images;
    let out = &conv.operands.out.layout.shape;
    let strides: Vec<isize> = images.layout.axes().map(|(size, stride)| if size == 1 { 0 } else { stride }).collect();
    let [_, height, width, channels] = four(&images.layout.shape);
    // Offsets within a window have 32 bits.
    let shape = vec![conv.window[0].span(), conv.window[1].span(), channels];
    let (low, high) = Layout { shape, strides: strides[1..].to_vec(), offset: 0 }.bounds();
    ensure!(i32::try_from(high - low).is_ok(), LimitExceeded, "a window spans too much memory for the GPU's kernels");

    let mut params = Params::default();
    let mut kernel = conv
        .finish
        .describe(Kernel::new("conv_tiles"), &mut params, &conv.operands, conv.is_aligned())
        .define("IN", images.element.name())
        .define("OPERAND", packing.element.name())
        .define("PASSES", packing.passes)
        .define("GATHER", conv.method == Method::Gather)
        .define("DEPTHWISE", conv.method == Method::Compute)
        .define("WARP_ROWS", cut.tile.warps[0])
        .define("WARP_COLUMNS", cut.tile.warps[1])
        .define("SLABS", cut.tile.slabs)
        .define("COLUMNS", cut.tile.columns)
        .define("STAGES", cut.stages);
    params.pointer(images.address()).pointer(conv.finish.addresses[0]);
    params.pointer(Address::from(Space::Scratch)).pointer(Address::from(Space::Counters));
    params.longs([strides[0]]).ints(strides[1..].iter().copied());
    params.window(conv.window[0], height, out[1]).window(conv.window[1], width, cut.runs);
    params.divisors([packing.channels, packing.taps[1], cut.column_tiles]);
    params.ints([
        cut.positions,
        packing.filters,
        packing.padded_filters(),
        packing.depth(),
        packing.steps(),
        cut.steps,
    ]);
    if let Some(depthwise) = &conv.depthwise {
        let [weights, bias, _] = depthwise.finish.addresses;
        let [low, high] = depthwise.finish.arguments;
        params.pointer(weights).pointer(bias).value(low).value(high).ints([out[2]]);
        kernel = depthwise.describe(kernel, lane_width(4, &[images]));
    }

    let threads = 32 * cut.tile.warps[0] * cut.tile.warps[1];
    let mut launch = Launch::new(kernel, params, [cut.tiles, parts, packing.groups], [threads, 1])?;
    launch.shared_bytes = cut.shared_bytes;
    let scratch = if parts > 1 { cut.tiles * packing.groups * parts * cut.size[0] * cut.size[1] * 4 } else { 0 };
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
    let split = if parts > 1 { format!(" split {parts}") } else { String::new() };
    Ok(launch.with_scratch(scratch).labelled(format!("conv {path} {}x{}{source}{split}", cut.size[0], cut.size[1])))
}
