//! Launches of `conv_wgmma.cu`.

use super::{COPY_LATENCY_CYCLES, CYCLES_PER_MICROSECOND, Convolution, LAUNCH_CYCLES, Variant, split_k_choices};
use crate::Result;
use crate::backend::cuda::driver::{Card, Taps, TensorMap};
use crate::backend::cuda::kernel::Wgmma;
use crate::backend::cuda::launch::{Launch, Params};
use crate::backend::cuda::operand::four;
use crate::graph::{Layout, Window};

/// Each of its warpgroups takes `64 * slabs` pixels by `columns` filters.
struct Tile {
    warpgroups: usize,
    slabs: usize,
    columns: usize,
    /// The blocks whose registers fit on a multiprocessor.
    resident: u8,
    /// Whether a block works on two tiles, so that the epilogue of one overlaps the products of the other.
    ping_pong: bool,
}

const fn ping_pong(slabs: usize, columns: usize) -> Tile {
    Tile { warpgroups: 1, slabs, columns, resident: 1, ping_pong: true }
}

const fn tile(warpgroups: usize, slabs: usize, columns: usize, resident: u8) -> Tile {
    Tile { warpgroups, slabs, columns, resident, ping_pong: false }
}

const TILES: [Tile; 18] = [
    tile(1, 1, 32, 4),
    tile(1, 1, 64, 4),
    tile(1, 1, 96, 3),
    tile(1, 1, 128, 3),
    tile(1, 2, 32, 4),
    tile(1, 2, 64, 3),
    tile(2, 1, 96, 2),
    tile(2, 1, 128, 2),
    tile(2, 1, 192, 1),
    tile(2, 1, 256, 1),
    tile(2, 2, 64, 2),
    tile(2, 2, 96, 1),
    tile(2, 2, 128, 1),
    tile(3, 1, 96, 1),
    tile(3, 1, 192, 1),
    ping_pong(2, 96),
    ping_pong(2, 128),
    ping_pong(2, 192),
];
const MOST_STAGES: usize = 16;
const BARRIER_BYTES: usize = 512;
/// What the driver keeps of a multiprocessor's shared memory for each block.
const RESERVED_BYTES: usize = 1024;

// For the estimate; see `CYCLES_PER_MICROSECOND`.
const L2_BYTES_PER_CYCLE: f64 = 40.0;
const STORED_BYTES_PER_CYCLE: f64 = 16.0;
/// The results that are requantised in a cycle, without a residual and with one.
const REQUANTIZED_PER_CYCLE: [f64; 2] = [24.0, 8.0];
/// The barriers of one stage, and the start and end of one tile.
const STAGE_CYCLES: f64 = 60.0;
const TILE_CYCLES: f64 = 600.0;
/// Adding up the partial sums of split-K within a cluster.
const EXCHANGE_CYCLES: f64 = 900.0;
const EXCHANGED_SUMS_PER_CYCLE: f64 = 8.0;
/// What a step costs beside its copy, as bytes of a row.
const STEP_OVERHEAD_BYTES: usize = 48;

impl Tile {
    fn rows(&self) -> usize {
        64 * self.slabs * self.warpgroups
    }

    /// Larger tiles never leave the card short of blocks.
    /// A gate and its linear factor would be added up in different blocks.
    fn may_split_k(&self, conv: &Convolution) -> bool {
        self.warpgroups == 1 && !self.ping_pong && conv.factors() == 1
    }

    fn threads(&self) -> usize {
        if self.ping_pong { 3 * 128 } else { 128 * self.warpgroups + 32 }
    }
}

/// TMA keeps the corners of windows in 8 signed bits, and strides in 3. It is slow on pixels under 32 bytes.
pub fn suits(windows: [Window; 2], pixel_bytes: usize) -> bool {
    let fits = |w: &Window| w.stride <= 8 && w.pad_before.max(w.pad_after) <= 120 && w.span() <= 120;
    pixel_bytes >= 32 && windows.iter().all(fits)
}

/// The chunk of channels that wastes least.
pub fn row_bytes(pixel_bytes: usize) -> usize {
    [128, 64, 32].into_iter().min_by_key(|&row| pixel_bytes.div_ceil(row) * (row + STEP_OVERHEAD_BYTES)).unwrap_or(128)
}

/// A convolution cut up by a variant.
struct Tiling {
    tile: &'static Tile,
    split_k: usize,
    /// The steps of a stage.
    shifts: usize,
    /// Positions that are added to each row of the result, and pixels to each copy.
    reach: usize,
    positions: usize,
    column_tiles: usize,
    tiles: usize,
    blocks: usize,
    /// Stages that a block fills for a tile.
    rounds: usize,
    stages: usize,
    pixel_bytes: usize,
    stage_bytes: usize,
    partial_bytes: usize,
}

impl Tiling {
    fn new(conv: &Convolution, variant: Variant, card: &Card) -> Self {
        let tile = &TILES[usize::from(variant.tile)];
        let packing = &conv.packing;
        let out = &conv.operands.out.layout.shape;
        let split_k = usize::from(variant.split_k);
        let resident = usize::from(variant.resident);
        let (shifts, reach) = if variant.shifted { (conv.window[1].size, conv.window[1].span() - 1) } else { (1, 0) };
        let positions = out[0] * out[1] * (out[2] + reach);
        let column_tiles = conv.sums().div_ceil(tile.columns);
        let tiles = positions.div_ceil(tile.rows()) * column_tiles;
        let places = (card.multiprocessors * resident).div_ceil(packing.groups);
        let blocks = if split_k > 1 { tiles } else { tiles.min(places) };
        let rounds = (packing.steps() / shifts).div_ceil(split_k);
        let pixel_bytes = ((tile.rows() + reach) * packing.row_bytes).next_multiple_of(1024);
        let stage_bytes = pixel_bytes + shifts * tile.columns * packing.row_bytes;
        let warp_store_bytes = 32 * packing.vector * 4;
        let partial_bytes =
            if split_k > 1 { (tile.rows() * tile.columns * 4).next_multiple_of(split_k * warp_store_bytes) } else { 0 };
        let room = ((card.shared_bytes + RESERVED_BYTES) / resident)
            .saturating_sub(RESERVED_BYTES + BARRIER_BYTES + partial_bytes);
        let stages = (room / stage_bytes).min(rounds * tiles.div_ceil(blocks)).min(MOST_STAGES);
        Self {
            tile,
            split_k,
            shifts,
            reach,
            positions,
            column_tiles,
            tiles,
            blocks,
            rounds,
            stages,
            pixel_bytes,
            stage_bytes,
            partial_bytes,
        }
    }

    fn shared_bytes(&self) -> usize {
        self.stages * self.stage_bytes + BARRIER_BYTES + self.partial_bytes
    }

    /// Rough cycles: enough to pick the few variants that are timed.
    fn estimate(&self, conv: &Convolution, card: &Card) -> f64 {
        let rows = self.tile.rows() as f64;
        let columns = self.tile.columns as f64;
        let rounds = self.rounds as f64;
        let turns = (self.tiles * self.split_k * conv.packing.groups).div_ceil(card.multiprocessors) as f64;
        let slices = (self.shifts * conv.packing.row_bytes / 32) as f64;
        // A product is bound by the tensor cores, or if it is narrow by reading its operands from shared memory.
        let product_cycles = (columns / 2.0).max(16.0 + columns / 4.0);
        let multiply = rounds * slices * rows / 64.0 * product_cycles;
        let stored = rows * columns * conv.operands.out.element.size() as f64 / (self.split_k * conv.factors()) as f64;
        let store_weight = if conv.operands.residual.is_some() { 3.0 } else { 2.0 };
        let traffic = (rounds * self.stage_bytes as f64 + stored * store_weight) / L2_BYTES_PER_CYCLE;
        let rate = REQUANTIZED_PER_CYCLE[usize::from(conv.operands.residual.is_some())];
        let requantize = if conv.packing.element.is_code() { rows * columns / rate / self.split_k as f64 } else { 0.0 };
        // A block on its own waits for memory and for its epilogue; others on the multiprocessor fill those gaps.
        let main_loop = multiply.max(rounds * COPY_LATENCY_CYCLES / self.stages as f64) + rounds * STAGE_CYCLES;
        let epilogue = TILE_CYCLES + stored / STORED_BYTES_PER_CYCLE + requantize;
        let own_tiles = self.tiles.div_ceil(self.blocks) as f64;
        let hidden = if self.tile.ping_pong { (own_tiles - 1.0) * main_loop.min(epilogue) } else { 0.0 };
        let alone = own_tiles * (main_loop + epilogue) - hidden;
        let exchange = EXCHANGE_CYCLES + rows * columns / EXCHANGED_SUMS_PER_CYCLE;
        let reduction = if self.split_k > 1 { exchange } else { 0.0 };
        LAUNCH_CYCLES + reduction + (turns * multiply.max(traffic).max(requantize)).max(alone)
    }
}

pub fn variants(conv: &Convolution, card: &Card) -> Vec<(Variant, f64)> {
    let x = conv.window[1];
    let mut variants = Vec::new();
    let suits = |tile: &Tile| conv.suits_columns(tile.columns) && !conv.is_too_narrow_for(tile.columns);
    for (index, tile) in TILES.iter().enumerate().filter(|(_, tile)| suits(tile)) {
        for shifted in [false, true].into_iter().filter(|&shifted| !shifted || x.stride == 1 && x.size > 1) {
            let steps = conv.packing.steps() / if shifted { x.size } else { 1 };
            for split_k in split_k_choices(steps, if tile.may_split_k(conv) { &[1, 2, 3, 4, 6, 8] } else { &[1] }) {
                let mut previous = None;
                for resident in 1..=tile.resident {
                    let variant = Variant { tile: index as u8, split_k, resident, shifted };
                    let tiling = Tiling::new(conv, variant, card);
                    let is_new =
                        previous.replace((tiling.blocks, tiling.stages)) != Some((tiling.blocks, tiling.stages));
                    let blocks = tiling.blocks * tiling.split_k * conv.packing.groups;
                    let one_wave = split_k == 1 || blocks <= card.multiprocessors * usize::from(resident);
                    previous = previous.filter(|_| one_wave);
                    if is_new && one_wave && tiling.stages >= tiling.rounds.min(2) {
                        variants.push((variant, tiling.estimate(conv, card) / CYCLES_PER_MICROSECOND));
                    }
                }
            }
        }
    }
    variants
}

pub fn launch(conv: &Convolution, variant: Variant, card: &Card) -> Result<Launch> {
    let tiling = Tiling::new(conv, variant, card);
    let packing = &conv.packing;
    let [y, x] = conv.window;
    let images = &conv.operands.images;
    let out = &conv.operands.out.layout.shape;
    let shape = four(&images.layout.shape);
    let tile = tiling.tile;
    let widened = out[2] + tiling.reach;
    let pointwise = conv.window == [Window::POINT; 2];
    let last_corner =
        |window: Window, outputs: usize, extent: usize| (window.source(outputs - 1, 0) - (extent as isize - 1)) as i32;
    let taps = || Taps {
        first: [-(x.pad_before as i32), -(y.pad_before as i32)],
        last: [last_corner(x, widened, shape[2]), last_corner(y, out[1], shape[1])],
        strides: [x.stride as u32, y.stride as u32],
    };
    let rows = tile.rows() + tiling.reach;
    let matrix = [shape[0] * shape[1] * shape[2], shape[3]];
    let layout = Layout::dense(if pointwise { &matrix } else { &shape });
    let map = TensorMap {
        element: packing.element,
        layout,
        row_bytes: packing.row_bytes,
        rows,
        taps: (!pointwise).then(taps),
    };

    let mut params = Params::default();
    params.tensor_map(map, images.address());
    let kernel = conv
        .kernel("conv_wgmma", &mut params)
        .define("OPERAND", packing.element.name())
        .define("ROW_BYTES", packing.row_bytes)
        .define("WARPGROUPS", tile.warpgroups)
        .define("PING_PONG", tile.ping_pong)
        .define("SLABS", tile.slabs)
        .define("COLUMNS", tile.columns)
        .define("RESIDENT", tile.resident)
        .define("SPLIT_K", tile.may_split_k(conv))
        .define("WGMMA(sums, a, b)", Wgmma::Add.instruction(tile.columns, packing.element));
    conv.describe_factors(&mut params);
    params.window(y, shape[1], out[1]).window(x, shape[2], widened);
    params.ints([
        out[2],
        tiling.positions,
        pointwise.into(),
        packing.channels,
        conv.filters(),
        packing.padded_filters(),
    ]);
    params.divisors([tiling.column_tiles, packing.chunks(), x.size, tiling.split_k]);
    params.ints([tiling.tiles, packing.steps(), tiling.rounds * tiling.shifts, tiling.shifts]);
    params.ints([
        tiling.stages,
        tiling.stage_bytes,
        tiling.pixel_bytes,
        (rows + tiling.shifts * tile.columns) * packing.row_bytes,
    ]);

    let mut launch = Launch::new(kernel, params, [tiling.blocks, tiling.split_k, packing.groups], [tile.threads(), 1])?;
    launch.cluster = tiling.split_k;
    launch.shared_bytes = tiling.shared_bytes();
    let shifted = if variant.shifted { " shifted" } else { "" };
    let split = if tiling.split_k > 1 { format!(" split-K {}", tiling.split_k) } else { String::new() };
    let turns = if tile.ping_pong { " ping-pong" } else { "" };
    let size = format!("{}x{}x{}", tile.rows(), tile.columns, tiling.stages);
    let label = format!("conv{} wgmma {size}{turns}{shifted}{split}", conv.arithmetic());
    Ok(launch.with_scratch(conv.unpacked_bytes()).labelled(label))
}
