//! Turns an expression into instructions for the interpreter, and gives each result a slot of the scratch space.

use super::codes::{Quantizing, clamped_source};
use super::registers::Class;
use super::tiling::Tiling;
use crate::graph::quantized::is_bytes;
use crate::graph::{Activation, BinaryOp, DType, Expr, Instr, Reg};

#[derive(Clone, Copy)]
pub enum Operation {
    Load(usize),
    /// An input of bytes, as floats.
    LoadBytes(usize),
    /// Floats converted to bytes that hold them all, and kept as floats.
    Truncate(Reg),
    /// The same with the rounding, the zero point and the clamp that come before it in a quantiser.
    Quantize(Quantizing),
    Gather {
        input: usize,
        offsets: Reg,
    },
    /// A gather whose offsets are an input that is the same all along a row.
    GatherRows {
        input: usize,
        offsets: usize,
    },
    /// A float32 to a constant power.
    Power {
        base: Reg,
        exponent: f32,
    },
    Compute(Instr),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Timing {
    /// Before the first tile: the value is the same for all.
    Once,
    EachTile,
    /// Another instruction has taken over its work.
    Never,
}

/// How to compute the expression's register with the same index.
pub struct Instruction {
    pub operation: Operation,
    pub timing: Timing,
    pub dtype: DType,
    pub class: Class,
    /// Never that of an operand.
    pub slot: usize,
}

impl Instruction {
    fn operands(&self) -> Vec<Reg> {
        match self.operation {
            Operation::Load(_) | Operation::LoadBytes(_) | Operation::GatherRows { .. } => Vec::new(),
            Operation::Truncate(operand) => vec![operand],
            Operation::Quantize(it) => [it.steps].into_iter().chain(it.zero_point).collect(),
            Operation::Gather { offsets: operand, .. } | Operation::Power { base: operand, .. } => vec![operand],
            Operation::Compute(instr) => instr.operands().collect(),
        }
    }

    /// Roughly the cycles for 16 elements.
    fn cost(&self) -> usize {
        match self.operation {
            _ if self.timing != Timing::EachTile => 0,
            Operation::Gather { .. } => 32,
            Operation::Compute(Instr::Activate(Activation::Clamp { .. }, _)) => 2,
            Operation::Compute(Instr::Unary(..) | Instr::Activate(..)) | Operation::Power { .. } => 20,
            _ if self.class != Class::F32 => 16,
            Operation::Load(_) | Operation::LoadBytes(_) | Operation::Truncate(_) | Operation::GatherRows { .. } => 6,
            Operation::Quantize(_) => 6,
            Operation::Compute(_) => 2,
        }
    }
}

pub struct Bytecode {
    pub instructions: Vec<Instruction>,
    pub slots: usize,
    /// Roughly the cycles for 16 elements.
    pub cost: usize,
}

impl Bytecode {
    pub fn new(expr: &Expr, tiling: &Tiling) -> Self {
        let mut instructions: Vec<Instruction> =
            (0..expr.code.len()).map(|register| instruction(expr, tiling, register)).collect();
        for index in 0..instructions.len() {
            let is_settled = |operand: Reg| instructions[operand].timing == Timing::Once;
            if matches!(instructions[index].operation, Operation::Compute(instr) if instr.operands().all(is_settled)) {
                instructions[index].timing = Timing::Once;
            }
        }
        let mut last_use = vec![None; instructions.len()];
        last_use[instructions.len() - 1] = Some(usize::MAX);
        for index in (0..instructions.len()).rev() {
            if last_use[index].is_none() {
                instructions[index].timing = Timing::Never;
            } else {
                for operand in instructions[index].operands() {
                    _ = last_use[operand].get_or_insert(index);
                }
            }
        }
        let mut slots = 0;
        let mut free = Vec::new();
        for index in 0..instructions.len() {
            if instructions[index].timing == Timing::Never {
                continue;
            }
            // A value that is computed once must not share a slot even with values that die before it in the code.
            let reused = if instructions[index].timing == Timing::EachTile { free.pop() } else { None };
            instructions[index].slot = reused.unwrap_or(slots);
            slots += usize::from(reused.is_none());
            for operand in instructions[index].operands() {
                if instructions[operand].timing == Timing::EachTile
                    && last_use[operand].take_if(|at| *at == index).is_some()
                {
                    free.push(instructions[operand].slot);
                }
            }
        }
        Self { cost: 6 + instructions.iter().map(Instruction::cost).sum::<usize>(), instructions, slots }
    }
}

fn instruction(expr: &Expr, tiling: &Tiling, register: Reg) -> Instruction {
    let (instr, dtype) = expr.code[register];
    let is_last = register + 1 == expr.code.len();
    let to_codes = |cast: Reg| match clamped_source(expr, cast) {
        Some(clamped) => Quantizing::of(expr, clamped).map_or(Operation::Truncate(clamped), Operation::Quantize),
        None => Operation::Compute(instr),
    };
    let operation = match instr {
        Instr::Cast(x) if dtype == DType::F32 && is_bytes(expr.code[x].1) => match expr.code[x].0 {
            Instr::Load(input) => Operation::LoadBytes(input),
            _ => to_codes(x),
        },
        Instr::Cast(_) if is_last => to_codes(register),
        Instr::Load(input) => Operation::Load(input),
        Instr::Gather { input, offset } => match expr.code[offset].0 {
            Instr::Load(offsets) if tiling.inputs[offsets].column_stride == 0 => {
                Operation::GatherRows { input, offsets }
            }
            _ => Operation::Gather { input, offsets: offset },
        },
        Instr::Binary(BinaryOp::Pow, base, exponent) if dtype == DType::F32 => match expr.code[exponent].0 {
            Instr::Const(exponent) => Operation::Power { base, exponent: exponent.as_f64() as f32 },
            _ => Operation::Compute(instr),
        },
        _ => Operation::Compute(instr),
    };
    let once =
        matches!(operation, Operation::Load(input) | Operation::LoadBytes(input) if tiling.inputs[input].stationary);
    Instruction {
        operation,
        timing: if once { Timing::Once } else { Timing::EachTile },
        dtype,
        class: if matches!(operation, Operation::Truncate(_) | Operation::Quantize(_)) {
            Class::F32
        } else {
            Class::of(dtype)
        },
        slot: 0,
    }
}
