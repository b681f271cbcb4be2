//! Runs a [`Map`] in a vector interpreter: each instruction in turn over a tile of about a thousand elements, whose
//! registers stay in the first-level cache. Nothing is generated at run time.

mod access;
mod bytecode;
mod codes;
mod floats;
mod order;
mod reduce;
mod registers;
mod tiling;
mod wide;

use std::ops::Range;

use smallvec::SmallVec;

use super::kernel::{Context, Kernel, Target};
use super::simd::Simd;
use crate::Result;
use crate::backend::WeightCache;
use crate::graph::quantized::is_bytes;
use crate::graph::{DType, Graph, Map, Node, Op, ReduceOp, View};
use crate::weak_table::wide_hash;
use bytecode::{Bytecode, Operation, Timing};
use reduce::Reducer;
pub(super) use registers::Class;
use registers::{Register, SLOT_BYTES};
use tiling::{Tile, Tiling};
pub(super) use wide::{Held, for_class};

/// The layers of a transformer have the same maps, and so have its plans for other lengths, if they are of single numbers.
#[derive(Default)]
pub struct SharedMaps(WeightCache<u128, MapKernel>);

impl SharedMaps {
    pub fn prepare(&self, graph: &Graph, node: &Node, target: Target) -> Result<Box<dyn Kernel>> {
        let Op::Map(map) = &node.op else { bail!(Internal, "a {} is not a map", node.op.name()) };
        let buffer = |view: &View| InputBuffer { dtype: graph[view.node].dtype, len: graph[view.node].len() };
        let inputs: SmallVec<[_; 4]> = node.inputs.iter().map(|view| (buffer(view), &view.layout)).collect();
        let key = wide_hash(&(map, inputs, &node.shape, node.dtype, target.threads));
        let kernel = || MapKernel::new(node, node.inputs.iter().map(buffer).collect(), target);
        Ok(Box::new(self.0.get_or_pack(key, kernel)?))
    }
}

/// The buffer behind an input.
#[derive(Clone, Copy, Hash)]
pub(super) struct InputBuffer {
    pub dtype: DType,
    pub len: usize,
}

pub(super) struct MapKernel {
    simd: Simd,
    tiling: Tiling,
    bytecode: Bytecode,
    buffers: Vec<InputBuffer>,
    dtype: DType,
    reduction: Option<ReduceOp>,
}

impl MapKernel {
    pub fn new(node: &Node, buffers: Vec<InputBuffer>, Target { simd, threads }: Target) -> Result<Self> {
        let Op::Map(map) = &node.op else { bail!(Internal, "a {} is not a map", node.op.name()) };
        let fits = map.expr.code.len() <= Map::MOST_INSTRUCTIONS && buffers.len() <= Map::MOST_INPUTS;
        ensure!(fits, Internal, "a map is too long");
        let tiling = Tiling::new(node, threads);
        let bytecode = Bytecode::new(&map.expr, &tiling);
        let reduction = map.reduction.as_ref().map(|r| r.op);
        Ok(Self { simd, tiling, bytecode, buffers, dtype: node.dtype, reduction })
    }

    /// # Safety
    /// As [`Kernel::run`], with `scratch` this thread's own.
    unsafe fn run_groups(&self, context: &Context<'_>, groups: Range<usize>, scratch: *mut u8) {
        let slot = |index: usize| scratch.wrapping_add(index * SLOT_BYTES);
        let mut interpreter = Interpreter { kernel: self, context, scratch, registers: [Register::UNSET; REGISTERS] };
        let spare = self.bytecode.slots;
        // SAFETY: tiles stay within the node's loop nest, and the scratch space holds every slot.
        unsafe {
            interpreter.execute(Timing::Once, &self.tiling.fullest_tile(), None);
            for group in groups {
                let tiles = group * self.tiling.tiles_per_group..(group + 1) * self.tiling.tiles_per_group;
                let first = self.tiling.tile(tiles.start);
                let output = context.output::<u8>().offset(first.output * self.dtype.size() as isize);
                let Some(op) = self.reduction else {
                    let direct = self.tiling.output.contiguous && Class::of(self.dtype).dtype() == self.dtype;
                    let value = interpreter.execute(Timing::EachTile, &first, direct.then_some(output));
                    if is_bytes(self.dtype) && value.class == Class::F32 {
                        codes::store(self.simd, value, &self.tiling.output, &first, output);
                    } else if value.data != output {
                        access::store(self.simd, value, &self.tiling.output, &first, self.dtype, output);
                    }
                    continue;
                };
                let mut reducer = Reducer::new(self.simd, op, &self.tiling, &first, [slot(spare), slot(spare + 1)]);
                for index in tiles.clone() {
                    let tile = if index == tiles.start { first } else { self.tiling.tile(index) };
                    reducer.add(interpreter.execute(Timing::EachTile, &tile, None), tile.len());
                }
                reducer.finish(output);
            }
        }
    }
}

impl Kernel for MapKernel {
    fn name(&self) -> String {
        if self.reduction.is_some() { "reduce" } else { "map" }.into()
    }

    fn scratch_bytes(&self) -> usize {
        (self.bytecode.slots + 2) * SLOT_BYTES
    }

    unsafe fn run(&self, context: &Context<'_>) {
        let cycles = self.tiling.fullest_tile().len() * self.tiling.tiles_per_group * self.bytecode.cost / 16;
        context.parallel_ranges(self.tiling.groups, cycles, |groups, scratch| {
            // SAFETY: passed on to the caller; groups write disjoint parts of the output.
            unsafe { self.run_groups(context, groups, scratch.start()) }
        });
    }
}

const REGISTERS: usize = Map::MOST_INSTRUCTIONS;

/// One thread's registers.
struct Interpreter<'a> {
    kernel: &'a MapKernel,
    context: &'a Context<'a>,
    scratch: *mut u8,
    registers: [Register; REGISTERS],
}

impl Interpreter<'_> {
    /// Runs the instructions of one timing, and gives the expression's value. The last writes to `output`, if given.
    ///
    /// # Safety
    /// The tile is one of the kernel's, the instructions timed `Once` have run first, and `output` holds the tile.
    unsafe fn execute(&mut self, timing: Timing, tile: &Tile, output: Option<*mut u8>) -> Register {
        let MapKernel { simd, tiling, bytecode, buffers, .. } = self.kernel;
        let simd = *simd;
        let len = tile.len();
        let last = bytecode.instructions.len() - 1;
        for (index, instruction) in
            bytecode.instructions.iter().enumerate().filter(|(_, instruction)| instruction.timing == timing)
        {
            let own = self.scratch.wrapping_add(instruction.slot * SLOT_BYTES);
            let mut target =
                Register { data: output.filter(|_| index == last).unwrap_or(own), class: instruction.class };
            let registers = &self.registers;
            let operand = |input: usize| access::Operand {
                buffer: self.context.input(input),
                source: buffers[input],
                access: &tiling.inputs[input],
                start: tile.inputs[input],
            };
            // SAFETY: operands were computed for this tile or for the fullest, in slots other than the target's.
            unsafe {
                match instruction.operation {
                    Operation::Load(input) => target = operand(input).load(simd, tile, target),
                    Operation::LoadBytes(input) => codes::load(simd, &operand(input), tile, target),
                    Operation::Truncate(x) => {
                        codes::truncate(simd, registers[x].elements(len), target.elements_mut(len))
                    }
                    Operation::Quantize(it) => {
                        let zero_points = it.zero_point.map(|register| registers[register].elements(len));
                        it.apply(simd, registers[it.steps].elements(len), zero_points, target.elements_mut(len));
                    }
                    Operation::Gather { input, offsets } => {
                        operand(input).gather(tile, registers[offsets].elements(len), target);
                    }
                    Operation::GatherRows { input, offsets } => {
                        target = operand(input).gather_rows(simd, tile, &operand(offsets), target);
                    }
                    Operation::Power { base, exponent } => {
                        floats::power(simd, registers[base].elements(len), exponent, target.elements_mut(len));
                    }
                    Operation::Compute(instr) => {
                        if !floats::compute(simd, instr, registers, target, len) {
                            wide::compute(instr, instruction.dtype, registers, target, len);
                        }
                    }
                }
            }
            self.registers[index] = target;
        }
        self.registers[last]
    }
}
