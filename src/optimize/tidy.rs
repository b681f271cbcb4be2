//! Clean-ups of a single map, for the passes that rewrite them.

use smallvec::{SmallVec, smallvec};

use crate::graph::{BinaryOp, Expr, Instr, Layout, Node, Op, Reg, View, coalesce};

/// Something for each register or input of a map, without an allocation for the usual short ones.
type Table<T> = SmallVec<[T; 16]>;

/// The register that an instruction merely passes on.
fn passed_on(expr: &Expr, instr: Instr) -> Option<Reg> {
    let is = |reg: Reg, number: f64| matches!(expr.code[reg].0, Instr::Const(value) if value.as_f64() == number);
    match instr {
        Instr::Binary(BinaryOp::Mul | BinaryOp::Div | BinaryOp::Pow, x, one) if is(one, 1.0) => Some(x),
        Instr::Binary(BinaryOp::Mul, one, x) if is(one, 1.0) => Some(x),
        Instr::Binary(BinaryOp::Add | BinaryOp::Sub, x, zero) if is(zero, 0.0) => Some(x),
        Instr::Binary(BinaryOp::Add, zero, x) if is(zero, 0.0) => Some(x),
        Instr::Select(condition, x, _) if is(condition, 1.0) => Some(x),
        Instr::Select(condition, _, x) if is(condition, 0.0) => Some(x),
        _ => None,
    }
}

/// Drops the instructions that change nothing, load again or are not used, and the inputs that nothing reads.
pub fn drop_unused(node: &mut Node) {
    let Op::Map(map) = &mut node.op else { return };
    let first_alike = |input: usize| node.inputs.iter().position(|view| *view == node.inputs[input]).unwrap_or(input);
    let mut short = Expr { code: Vec::with_capacity(map.expr.code.len()) };
    let mut renamed = Table::<Reg>::new();
    let mut loaded: Table<_> = smallvec![None; node.inputs.len()];
    for &(instr, dtype) in &map.expr.code {
        let register = match instr.renumbered(|reg| renamed[reg], first_alike) {
            Instr::Load(input) => *loaded[input].get_or_insert_with(|| short.push(Instr::Load(input), dtype)),
            instr => passed_on(&short, instr).unwrap_or_else(|| short.push(instr, dtype)),
        };
        renamed.push(register);
    }
    short.code.truncate(renamed[renamed.len() - 1] + 1);

    let mut used: Table<_> = smallvec![false; short.code.len()];
    used[short.code.len() - 1] = true;
    for (reg, (instr, _)) in short.code.iter().enumerate().rev() {
        if used[reg] {
            for operand in instr.operands() {
                used[operand] = true;
            }
        }
    }
    let mut inputs = Vec::<View>::with_capacity(node.inputs.len());
    let mut kept_as: Table<_> = smallvec![None; node.inputs.len()];
    let mut keep = |input: usize| {
        *kept_as[input].get_or_insert_with(|| {
            inputs.push(node.inputs[input].clone());
            inputs.len() - 1
        })
    };
    map.expr.code.clear();
    for (reg, &(instr, dtype)) in short.code.iter().enumerate().filter(|&(reg, _)| used[reg]) {
        renamed[reg] = map.expr.push(instr.renumbered(|operand| renamed[operand], &mut keep), dtype);
    }
    node.inputs = inputs;
}

/// Gives a map the fewest loops that its inputs allow.
pub fn merge_loops(node: &mut Node) {
    if node.is_empty() {
        return;
    }
    let mut layouts: SmallVec<[Layout; 4]> = smallvec![Layout::dense(&node.loop_shape())];
    layouts.extend(node.inputs.iter().map(|input| input.layout.clone()));
    let kept = coalesce(&mut layouts, node.shape.len());
    set_loops(node, &layouts[0].shape, kept);
    for (input, layout) in node.inputs.iter_mut().zip(layouts.drain(1..)) {
        input.layout = layout;
    }
}

/// Sets the sizes of a map's loops, of which the first `kept` are not reduced.
pub fn set_loops(node: &mut Node, sizes: &[usize], kept: usize) {
    sizes[..kept].clone_into(&mut node.shape);
    if let Op::Map(map) = &mut node.op
        && let Some(reduction) = &mut map.reduction
    {
        reduction.shape = sizes[kept..].to_vec();
    }
}
