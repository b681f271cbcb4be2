//! The launch of a recurrent layer's time loop.

use crate::Result;
use crate::backend::cuda::driver::Card;
use crate::backend::cuda::element::Element;
use crate::backend::cuda::kernel::Kernel;
use crate::backend::cuda::launch::{Address, COUNTERS, Launch, Params, Space};
use crate::backend::cuda::operand::Operand;
use crate::graph::{Cell, MemoryClip, Node, Recurrence, RecurrenceSizes};

/// The units of a tile, each of which has a warp.
const WARPS: usize = 8;
/// The elements of the states that a block stages in shared memory.
const STAGED: usize = 8 * 512;
/// What the driver and the kernel's other variables take of a block's shared memory.
const RESERVED_BYTES: usize = 2048;
/// Each of two loops that run side by side has a cache line at the end of the counters, which no other kernel reaches.
const COUNTER_LINE_BYTES: usize = 128;

/// Loops run side by side in pairs, such as the two directions of a layer, and each leaves half a multiprocessor free.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Partner {
    First = 1,
    Second = 2,
}

pub fn launch(
    card: &Card,
    recurrence: &Recurrence,
    node: &Node,
    inputs: &[Operand],
    out: &Operand,
    partner: Partner,
) -> Result<Launch> {
    let RecurrenceSizes { steps, batch, hidden, width } = recurrence.sizes(node);
    let cell = &recurrence.cell;
    let (kind, first_gates) = match cell {
        Cell::Simple { .. } => ("SIMPLE", 1),
        Cell::Lstm { .. } => (if recurrence.has_projection { "PROJECTED_LSTM" } else { "LSTM" }, 4),
        Cell::Gru { reset_after: true, .. } => ("GRU_RESET_AFTER", 3),
        Cell::Gru { reset_after: false, .. } => ("GRU_RESET_BEFORE", 2),
    };
    let unit_tiles = hidden.div_ceil(WARPS);
    let part_rows = batch.div_ceil((card.multiprocessors / unit_tiles).max(1));
    let row_parts = batch.div_ceil(part_rows);
    let element_bytes = out.element.size();
    let column_bytes = WARPS * first_gates * element_bytes;
    let room = (card.shared_bytes / 2).saturating_sub(STAGED * element_bytes + RESERVED_BYTES);
    let held = width.min(room / column_bytes);

    let inputs = recurrence.inputs(|index| inputs[index].address());
    let counters = Address::from(Space::Counters).plus((4 * COUNTERS - partner as usize * COUNTER_LINE_BYTES) as isize);
    let mut params = Params::default();
    params.pointer(out.address()).pointer(inputs.gate_inputs).pointer(inputs.weights).pointer(inputs.state);
    for input in [inputs.memory, inputs.state_bias, inputs.peepholes, inputs.projection, inputs.lengths] {
        params.pointer(input);
    }
    params.pointer(Address::from(Space::Scratch)).pointer(counters);
    params.longs([steps]).ints([batch, hidden, width, row_parts, part_rows, held]);
    write_cell(&mut params, recurrence, out.element);

    let functions: Vec<_> = cell.activations().iter().map(|activation| format!("{:?}", activation.function)).collect();
    let kernel = Kernel::new("recurrence")
        .define("REAL", out.element.name())
        .define("KIND", kind)
        .define("FUNCTIONS", functions.join(", "));
    let blocks = card.multiprocessors.min(unit_tiles * row_parts);
    let mut launch = Launch::new(kernel, params, [blocks, 1, 1], [32 * WARPS, 1])?;
    launch.shared_bytes = held * column_bytes;
    if recurrence.has_second_product() {
        launch.scratch_bytes = 2 * batch * hidden * element_bytes;
    } else if partner == Partner::First {
        // A user of the scratch space waits for all earlier launches, and so for the pair before.
        launch.scratch_bytes = COUNTER_LINE_BYTES;
    }
    Ok(launch)
}

/// The kernel's parameters from `reverse` on.
fn write_cell(params: &mut Params, recurrence: &Recurrence, element: Element) {
    let cell = &recurrence.cell;
    let (coupled, clip) = if let Cell::Lstm { coupled, clip, .. } = *cell { (coupled, clip) } else { (false, None) };
    let clip = clip.unwrap_or(MemoryClip { low: f64::NEG_INFINITY, high: f64::INFINITY, replaces_nan: false });
    params.ints([recurrence.reverse, coupled, clip.replaces_nan]);
    // The arrays have room for an LSTM, and other cells fill them up by repetition.
    params.ints(cell.gates().iter().copied().cycle().take(4));
    let activations = cell.activations().iter().cycle().take(3);
    let reals = activations.flat_map(|activation| [activation.alpha, activation.beta, activation.clip]);
    for real in reals.chain([clip.low, clip.high]) {
        if element == Element::FLOAT {
            params.value(real as f32);
        } else {
            params.value(real);
        }
    }
}
