//! Checks that a graph keeps the promises of `op.rs` and `network.rs`. Kernels index raw memory on the strength of it.
//!
//! It runs for every compilation, so it takes linear time and reads no tensor's elements.

mod quantized;

use super::quantized::is_bytes;
use super::{
    BinaryOp, Conv, DType, Graph, Instr, Layout, Map, Node, NodeId, Op, PoolKind, Port, Recurrence, ReduceOp, Tensor,
    UnaryOp, View, element_count,
};
use crate::Result;

/// The types that reductions, sorts and scatters come in.
const WIDE_TYPES: [DType; 3] = [DType::F32, DType::F64, DType::I64];

impl Graph {
    /// Checks the order of the nodes, the bounds of every view, and the shapes and types of each primitive's operands.
    /// A failure is a fault of the importer or the optimiser, never of the model.
    pub fn verify(&self) -> Result<()> {
        let mut is_set_by_caller = vec![false; self.nodes.len()];
        for input in &self.inputs {
            let node = self.nodes.get(input.node);
            let fits = node.is_some_and(|node| matches!(node.op, Op::Input) && holds(node, &input.port));
            ensure!(fits && !is_set_by_caller[input.node], Internal, "input '{}' has no node", input.port.name);
            is_set_by_caller[input.node] = true;
        }
        for (id, node) in self.nodes.iter().enumerate() {
            let outcome =
                verify_order(self, id, &is_set_by_caller).and_then(|()| Operands { graph: self, node }.verify());
            outcome
                .map_err(|error| error.context(format_args!("node {id} ({}) of {:?}", node.op.name(), node.layers)))?;
        }
        self.verify_results()
    }

    fn verify_results(&self) -> Result<()> {
        let mut is_result = vec![false; self.nodes.len()];
        for id in self.results() {
            let is_computed = self.nodes.get(id).is_some_and(Node::is_computed);
            ensure!(is_computed && !is_result[id], Internal, "result node {id} is not computed, or is shared");
            is_result[id] = true;
        }
        for check in &self.checks {
            let node = &self[check.node];
            ensure!(node.dtype == DType::Bool && node.len() == 1, Internal, "a check is not one boolean");
        }
        for output in &self.outputs {
            ensure!(
                holds(&self[output.node], &output.port),
                Internal,
                "output '{}' misfits its node",
                output.port.name
            );
        }
        Ok(())
    }
}

fn holds(node: &Node, port: &Port) -> bool {
    node.dtype == port.dtype && node.len() == port.len()
}

fn verify_order(graph: &Graph, id: NodeId, is_set_by_caller: &[bool]) -> Result<()> {
    for &View { node: source, .. } in &graph[id].inputs {
        ensure!(source < id, Internal, "it reads node {source}, which does not come before it");
        let has_value = is_set_by_caller[source] || !matches!(graph[source].op, Op::Input);
        ensure!(has_value, Internal, "it reads node {source}, which nothing sets");
    }
    Ok(())
}

/// Whether every element of a layout lies in a buffer of `len` elements.
fn is_within(layout: &Layout, len: usize) -> bool {
    let mut lowest = layout.offset as i128;
    let mut highest = lowest;
    for (size, stride) in layout.axes() {
        let reach = stride as i128 * (size as i128 - 1);
        lowest += reach.min(0);
        highest += reach.max(0);
    }
    layout.is_empty() || lowest >= 0 && highest < len as i128
}

fn has_unit_stride(layout: &Layout, axis: usize) -> bool {
    layout.shape[axis] == 1 || layout.strides[axis] == 1
}

/// One node, all of whose operands come before it.
struct Operands<'a> {
    graph: &'a Graph,
    node: &'a Node,
}

impl Operands<'_> {
    fn verify(&self) -> Result<()> {
        let node = self.node;
        Tensor::byte_count(node.dtype, &node.shape)?;
        for (index, view) in node.inputs.iter().enumerate() {
            let layout = &view.layout;
            ensure!(layout.strides.len() == layout.rank(), Internal, "operand {index} lacks strides: {layout:?}");
            element_count(&layout.shape)?;
            // A map knows which of its operands it only gathers from, at clamped positions.
            if !matches!(node.op, Op::Map(_)) {
                self.expect_within(index)?;
            }
            let may_be_empty = matches!(node.op, Op::Map(_) | Op::Concat { .. } | Op::Scatter(_));
            ensure!(may_be_empty || !layout.is_empty(), Internal, "operand {index} is empty");
        }
        match &node.op {
            Op::Input => self.expect_count(0, 0),
            Op::Constant(tensor) => {
                let fits = tensor.dtype() == node.dtype && tensor.len() == node.len();
                ensure!(fits, Internal, "it holds {tensor:?}, not {} {:?}", node.dtype, node.shape);
                self.expect_count(0, 0)
            }
            Op::Map(map) => self.map(map),
            Op::Concat { axis } => self.concat(*axis),
            Op::Conv(conv) => self.conv(conv),
            Op::QuantizedConv(op) => self.quantized_conv(op),
            Op::Pool(pool) => {
                self.expect_count(1, 1)?;
                pool.window.iter().try_for_each(|window| window.validate())?;
                let dtype = if pool.kind == PoolKind::Max && is_bytes(node.dtype) { node.dtype } else { DType::F32 };
                let [batch, _, _, channels] = self.dense(0, dtype)?;
                let [_, height, width, _] = self.result_shape()?;
                self.expect_result(dtype, &[batch, height, width, channels])
            }
            Op::MatMul => self.matmul(),
            Op::Softmax { .. } => {
                self.expect_count(1, 1)?;
                self.expect_result(DType::F32, &self.dense::<2>(0, DType::F32)?)
            }
            Op::Normalize { .. } => {
                self.expect_count(3, 3)?;
                let [rows, len] = self.dense(0, DType::F32)?;
                self.expect(1, DType::F32, &[len])?;
                self.expect(2, DType::F32, &[len])?;
                self.expect_result(DType::F32, &[rows, len])
            }
            Op::Attention(op) => self.attention(op.is_padded),
            Op::Append { axis, end } => self.append(*axis, *end),
            Op::Sort { .. } => {
                self.expect_count(1, 1)?;
                let [rows, len] = self.dense(0, self.wide_type(0)?)?;
                let [_, kept] = self.result_shape()?;
                self.expect_result(DType::I64, &[rows, kept.min(len)])
            }
            Op::Scatter(_) => {
                self.expect_count(3, 3)?;
                let dtype = self.wide_type(0)?;
                let positions = self.dense::<1>(1, DType::I64)?;
                ensure!(self.dense(2, dtype)? == positions, Internal, "it has not one update for each position");
                self.expect_result(dtype, &self.dense::<1>(0, dtype)?)
            }
            Op::CumulativeSum => {
                self.expect_count(1, 1)?;
                let dtype = self.wide_type(0)?;
                self.expect_result(dtype, &self.dense::<3>(0, dtype)?)
            }
            Op::Nms(_) => {
                self.expect_count(2, 2)?;
                let [batch, boxes] = self.dense(1, DType::F32)?;
                ensure!(self.dense(0, DType::F32)? == [batch, boxes, 4], Internal, "its boxes and classes differ");
                let [_, kept] = self.result_shape()?;
                self.expect_result(DType::I64, &[batch, kept])
            }
            Op::SelectBoxes(_) => {
                self.expect_count(2, 3)?;
                let [batch, classes, boxes] = self.dense(1, DType::F32)?;
                ensure!(self.dense(0, DType::F32)? == [batch, boxes, 4], Internal, "its boxes and scores differ");
                if node.inputs.len() == 3 {
                    self.expect(2, DType::F32, &[])?;
                }
                let [_, _, kept, _] = self.result_shape()?;
                self.expect_result(DType::I64, &[batch, classes, kept, 3])
            }
            Op::Recurrence(layer) => self.recurrence(layer),
            Op::RegionPool(_) => {
                self.expect_count(2, 2)?;
                let [_, _, _, channels] = self.dense(0, DType::F32)?;
                let [regions, fields] = self.dense(1, DType::F32)?;
                ensure!(fields == 9, Internal, "a region has {fields} fields, not 9");
                self.expect_result(DType::F32, &[regions, channels])
            }
        }
    }

    fn map(&self, map: &Map) -> Result<()> {
        let node = self.node;
        let code = &map.expr.code;
        self.expect_count(0, Map::MOST_INPUTS)?;
        ensure!((1..=Map::MOST_INSTRUCTIONS).contains(&code.len()), Internal, "it has {} instructions", code.len());
        let reduced = map.reduction.as_ref().map_or(&[][..], |reduction| &reduction.shape);
        ensure!(!reduced.contains(&0), Internal, "it reduces an empty axis");
        for (index, view) in node.inputs.iter().enumerate() {
            let fits = view.shape().iter().eq(node.shape.iter().chain(reduced));
            ensure!(fits, Internal, "operand {index} is {:?}, not {:?}", view.shape(), node.loop_shape());
        }
        for (register, &(instr, dtype)) in code.iter().enumerate() {
            let reads_earlier = instr.operands().all(|operand| operand < register);
            let is_valid = reads_earlier && self.is_well_typed(instr, dtype, code);
            ensure!(is_valid, Internal, "instruction {register}, {instr:?} of {dtype}, misfits its operands");
            match instr {
                Instr::Load(input) => self.expect_within(input)?,
                Instr::Gather { input, .. } => {
                    let has_elements = !self.graph[node.inputs[input].node].is_empty();
                    ensure!(has_elements || node.is_empty(), Internal, "it gathers from an empty buffer");
                }
                _ => {}
            }
        }
        let value = map.expr.dtype();
        let fits = match map.reduction.as_ref().map(|reduction| reduction.op) {
            None => node.dtype.widened() == value,
            Some(ReduceOp::ArgMax | ReduceOp::ArgMin) => WIDE_TYPES.contains(&value) && node.dtype == DType::I64,
            Some(_) => WIDE_TYPES.contains(&value) && node.dtype == value,
        };
        ensure!(fits, Internal, "it stores {value} as {}", node.dtype);
        Ok(())
    }

    /// Whether an instruction gives `dtype` from the registers of `code` that it reads.
    fn is_well_typed(&self, instr: Instr, dtype: DType, code: &[(Instr, DType)]) -> bool {
        let of = |register: usize| code[register].1;
        let loads = |input: usize| input < self.node.inputs.len() && self.dtype(input).widened() == dtype;
        dtype != DType::F16
            && match instr {
                Instr::Load(input) => loads(input),
                Instr::Gather { input, offset } => loads(input) && of(offset) == DType::I64,
                Instr::Const(_) | Instr::Cast(_) => true,
                Instr::RoundToF16(x) => of(x) == DType::F32 && dtype == DType::F32,
                Instr::Unary(UnaryOp::Neg | UnaryOp::Abs | UnaryOp::Sign, x) => of(x) == dtype,
                Instr::Unary(_, x) | Instr::Activate(_, x) => of(x) == dtype && dtype.is_float(),
                Instr::Binary(op, a, b) if op.is_comparison() => of(a) == of(b) && dtype == DType::Bool,
                Instr::Binary(BinaryOp::Pow | BinaryOp::Atan2 | BinaryOp::Hypot | BinaryOp::PRelu, a, b) => {
                    of(a) == dtype && of(b) == dtype && dtype.is_float()
                }
                Instr::Binary(_, a, b) => of(a) == dtype && of(b) == dtype,
                Instr::Select(condition, a, b) => of(condition) == DType::Bool && of(a) == dtype && of(b) == dtype,
            }
    }

    fn concat(&self, axis: usize) -> Result<()> {
        let node = self.node;
        ensure!(axis < node.shape.len() && !node.is_empty(), Internal, "{:?} has no axis {axis} to fill", node.shape);
        let mut expected = node.shape.clone();
        let mut total = 0usize;
        for (index, view) in node.inputs.iter().enumerate() {
            expected[axis] = view.shape().get(axis).copied().unwrap_or(0);
            self.expect(index, node.dtype, &expected)?;
            total = total.saturating_add(expected[axis]);
        }
        expected[axis] = total;
        self.expect_result(node.dtype, &expected)
    }

    fn conv(&self, conv: &Conv) -> Result<()> {
        self.expect_count(2, 3)?;
        self.expect(1, DType::F32, &self.filter_shape(conv, DType::F32)?)?;
        if self.node.inputs.len() == 3 {
            self.expect_residual(2, DType::F32)?;
        }
        self.expect_result(DType::F32, &self.node.shape)
    }

    fn expect_residual(&self, index: usize, dtype: DType) -> Result<()> {
        let layout = &self.node.inputs[index].layout;
        let fits = self.dtype(index) == dtype && layout.is_dense() && layout.len() == self.node.len();
        ensure!(fits, Internal, "its residual is {} {layout:?}", self.dtype(index));
        Ok(())
    }

    /// The shape that a convolution's weights must have, once its images, epilogue and result have been found to fit.
    fn filter_shape(&self, conv: &Conv, images: DType) -> Result<[usize; 4]> {
        let [batch, height, width, channels] = self.dense(0, images)?;
        let [_, _, _, filters] = self.result_shape()?;
        let [vertical, horizontal] = conv.window;
        let groups = conv.groups;
        let is_divisible = groups > 0 && channels.is_multiple_of(groups) && filters.is_multiple_of(groups);
        ensure!(is_divisible, Internal, "{channels} channels and {filters} filters do not form {groups} groups");
        let epilogue = &conv.epilogue;
        for tensor in [&epilogue.scale, &epilogue.bias, &epilogue.slopes].into_iter().flatten() {
            let fits = tensor.dtype() == DType::F32 && tensor.len() == filters;
            ensure!(fits, Internal, "its epilogue has {tensor:?} for {filters} filters");
        }
        ensure!(epilogue.slopes.is_none() || epilogue.activation.is_none(), Internal, "it has two activations");
        self.expect_result(self.node.dtype, &[batch, vertical.count(height)?, horizontal.count(width)?, filters])?;
        Ok([filters, vertical.size, horizontal.size, channels / groups])
    }

    fn matmul(&self) -> Result<()> {
        self.expect_count(2, 2)?;
        let node = self.node;
        let (&[ref batch @ .., rows, columns], &[.., depth]) = (&node.shape[..], node.inputs[0].shape()) else {
            bail!(Internal, "its operands are not matrices");
        };
        for (index, matrix) in [[rows, depth], [depth, columns]].iter().enumerate() {
            self.expect(index, node.dtype, &[batch, matrix].concat())?;
            let layout = &node.inputs[index].layout;
            let is_usable = has_unit_stride(layout, batch.len()) || has_unit_stride(layout, batch.len() + 1);
            ensure!(is_usable, Internal, "operand {index} has no stride of 1: {layout:?}");
        }
        self.expect_result(DType::F32, &node.shape)
    }

    fn append(&self, axis: usize, end: usize) -> Result<()> {
        let node = self.node;
        self.expect_count(3, 3)?;
        let [cache, new] = [&node.inputs[0], &node.inputs[1]];
        let count = new.shape().get(axis).copied().unwrap_or(usize::MAX);
        let has_room = count <= end && node.shape.get(axis).is_some_and(|&capacity| end <= capacity);
        ensure!(has_room, Internal, "{:?} has no room for {:?} before {end}", node.shape, new.shape());
        ensure!(self.graph.is_whole(cache) && new.layout.is_dense(), Internal, "an operand is not dense");
        let mut expected = node.shape.clone();
        expected[axis] = count;
        self.expect(0, node.dtype, &node.shape)?;
        self.expect(1, node.dtype, &expected)?;
        self.expect(2, DType::I64, &[])
    }

    fn attention(&self, is_padded: bool) -> Result<()> {
        let slacks = usize::from(is_padded);
        self.expect_count(3 + slacks, 4 + slacks)?;
        let [batch, heads, queries, depth] = self.shape(0, DType::F32)?;
        let [_, key_heads, keys, width] = self.shape(2, DType::F32)?;
        ensure!(heads.is_multiple_of(key_heads), Internal, "{heads} heads cannot share {key_heads}");
        self.expect(1, DType::F32, &[batch, key_heads, keys, depth])?;
        self.expect(2, DType::F32, &[batch, key_heads, keys, width])?;
        if is_padded {
            self.expect(self.node.inputs.len() - 1, DType::I64, &[])?;
        }
        if self.node.inputs.len() == 4 + slacks {
            self.expect(3, DType::F32, &[batch, heads, queries, keys])?;
        }
        let has_dense_rows = self.node.inputs[..3].iter().all(|view| has_unit_stride(&view.layout, 3));
        ensure!(has_dense_rows, Internal, "the rows of an operand have gaps");
        self.expect_result(DType::F32, &[batch, queries, heads, width])
    }

    fn recurrence(&self, layer: &Recurrence) -> Result<()> {
        let dtype = self.node.dtype;
        ensure!(matches!(dtype, DType::F32 | DType::F64), Internal, "its result is {dtype}");
        let indices = layer.inputs(|index| index);
        let count = indices.into_vec().len();
        self.expect_count(count, count)?;
        let [steps, batch, rows] = self.shape(indices.gate_inputs, dtype)?;
        let [_, width] = self.shape(indices.weights, dtype)?;
        let gates = layer.cell.gates();
        let hidden = rows / gates.len();
        let has_blocks = rows.is_multiple_of(gates.len()) && gates.iter().all(|&block| block < gates.len());
        ensure!(has_blocks, Internal, "{rows} rows do not hold the gates {gates:?}");
        ensure!(layer.has_projection || width == hidden, Internal, "its state is {width} wide, not {hidden}");
        let expected: [(Option<usize>, DType, &[usize]); 7] = [
            (Some(indices.weights), dtype, &[rows, width]),
            (Some(indices.state), dtype, &[batch, width]),
            (indices.memory, dtype, &[batch, hidden]),
            (indices.state_bias, dtype, &[rows]),
            (indices.peepholes, dtype, &[3, hidden]),
            (indices.projection, dtype, &[width, hidden]),
            (indices.lengths, DType::I64, &[batch]),
        ];
        for (index, dtype, shape) in expected {
            index.map_or(Ok(()), |index| self.expect(index, dtype, shape))?;
        }
        ensure!(self.node.inputs.iter().all(|view| view.layout.is_dense()), Internal, "an operand is not dense");
        let memory = if layer.cell.has_memory() { batch * hidden } else { 0 };
        self.expect_result(dtype, &[element_count(&[steps + 1, batch, width])? + memory])
    }

    fn dtype(&self, index: usize) -> DType {
        self.graph[self.node.inputs[index].node].dtype
    }

    fn wide_type(&self, index: usize) -> Result<DType> {
        let dtype = self.dtype(index);
        ensure!(WIDE_TYPES.contains(&dtype), Internal, "operand {index} is {dtype}, not one of {WIDE_TYPES:?}");
        Ok(dtype)
    }

    /// The shape of an operand that must have this type and rank.
    fn shape<const RANK: usize>(&self, index: usize, dtype: DType) -> Result<[usize; RANK]> {
        let shape = self.node.inputs[index].shape();
        self.expect(index, dtype, shape)?;
        shape.try_into().map_err(|_| error!(Internal, "operand {index} is {shape:?}, not of rank {RANK}"))
    }

    /// As [`Self::shape`], for an operand that must also be dense.
    fn dense<const RANK: usize>(&self, index: usize, dtype: DType) -> Result<[usize; RANK]> {
        let layout = &self.node.inputs[index].layout;
        ensure!(layout.is_empty() || layout.is_dense(), Internal, "operand {index} is not dense: {layout:?}");
        self.shape(index, dtype)
    }

    fn result_shape<const RANK: usize>(&self) -> Result<[usize; RANK]> {
        let shape = &self.node.shape[..];
        shape.try_into().map_err(|_| error!(Internal, "its result is {shape:?}, not of rank {RANK}"))
    }

    fn expect_count(&self, fewest: usize, most: usize) -> Result<()> {
        let count = self.node.inputs.len();
        ensure!((fewest..=most).contains(&count), Internal, "it has {count} operands, not {fewest} to {most}");
        Ok(())
    }

    fn expect_within(&self, index: usize) -> Result<()> {
        let View { node, layout } = &self.node.inputs[index];
        let len = self.graph[*node].len();
        ensure!(is_within(layout, len), Internal, "operand {index} leaves its buffer of {len} elements: {layout:?}");
        Ok(())
    }

    fn expect(&self, index: usize, dtype: DType, shape: &[usize]) -> Result<()> {
        let actual = self.node.inputs[index].shape();
        let fits = self.dtype(index) == dtype && actual == shape;
        ensure!(fits, Internal, "operand {index} is {} {actual:?}, not {dtype} {shape:?}", self.dtype(index));
        Ok(())
    }

    fn expect_result(&self, dtype: DType, shape: &[usize]) -> Result<()> {
        let node = self.node;
        let fits = node.dtype == dtype && node.shape == shape;
        ensure!(fits, Internal, "its result is {} {:?}, not {dtype} {shape:?}", node.dtype, node.shape);
        Ok(())
    }
}
