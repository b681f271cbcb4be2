//! Has a gather of a few elements read what its table is a copy of. Exporters write `x[i, j]` as a lookup in `x`
//! flattened, which is a copy wherever `x` is not in row-major order.

use super::tidy;
use crate::graph::{BinaryOp, DType, Expr, Graph, Instr, Layout, Map, NodeId, Op, Reg, Scalar, View};

/// Working out where one element lies takes about as long as copying so many.
const COPIES_PER_LOOKUP: usize = 64;

pub fn run(graph: &mut Graph) {
    for id in 0..graph.nodes.len() {
        for input in 0..graph[id].inputs.len() {
            if let Some((expr, view)) = without_copy(graph, id, input)
                && let Op::Map(map) = &mut graph[id].op
            {
                map.expr = expr;
                graph[id].inputs[input] = view;
                tidy::drop_unused(&mut graph[id]);
                break;
            }
        }
    }
}

/// The map's expression and that input, if the input is a table that need not be copied.
fn without_copy(graph: &Graph, id: NodeId, input: usize) -> Option<(Expr, View)> {
    let Op::Map(map) = &graph[id].op else { return None };
    let table = &graph[id].inputs[input];
    let copy = &graph[table.node];
    let source = copy.copied_view().filter(|source| graph[source.node].dtype == copy.dtype)?;
    let is_flat_lookup = table.layout.offset == 0 && table.layout.distinct_len() == 1;
    let is_loaded = map.expr.code.iter().any(|&(instr, _)| instr == Instr::Load(input));
    if !is_flat_lookup
        || is_loaded
        || copy.is_empty()
        || table.layout.len().saturating_mul(COPIES_PER_LOOKUP) > copy.len()
    {
        return None;
    }
    let mut expr = Expr::default();
    let mut renamed = Vec::<Reg>::new();
    for &(instr, dtype) in &map.expr.code {
        let instr = match instr.renumbered(|reg| renamed[reg], |input| input) {
            Instr::Gather { input: gathered, offset } if gathered == input => {
                Instr::Gather { input, offset: source_offset(&mut expr, offset, &source.layout) }
            }
            other => other,
        };
        renamed.push(expr.push(instr, dtype));
    }
    let layout = Layout { offset: source.layout.offset, ..table.layout.clone() };
    (expr.code.len() <= Map::MOST_INSTRUCTIONS).then_some((expr, View { node: source.node, layout }))
}

/// How far from the layout's first element the one at a row-major position lies.
fn source_offset(expr: &mut Expr, position: Reg, layout: &Layout) -> Reg {
    let with_number = |expr: &mut Expr, op: BinaryOp, operand: Reg, number: i64| {
        let number = expr.push(Instr::Const(Scalar::Int(number)), DType::I64);
        expr.push(Instr::Binary(op, operand, number), DType::I64)
    };
    // As the gather would have clamped it to the copy.
    let position = with_number(expr, BinaryOp::Max, position, 0);
    let mut rest = with_number(expr, BinaryOp::Min, position, layout.len() as i64 - 1);
    let mut offset = expr.push(Instr::Const(Scalar::Int(0)), DType::I64);
    for (size, stride) in layout.axes().rev() {
        let coordinate = with_number(expr, BinaryOp::Rem, rest, size as i64);
        let distance = with_number(expr, BinaryOp::Mul, coordinate, stride as i64);
        offset = expr.push(Instr::Binary(BinaryOp::Add, offset, distance), DType::I64);
        rest = with_number(expr, BinaryOp::Div, rest, size as i64);
    }
    offset
}
