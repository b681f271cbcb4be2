//! Chooses how a convolution or a product with constant weights runs.

use super::few_rows::{self, Normalization, RowShape, Rows};
use super::{Lowering, Work, codes, map};
use crate::Result;
use crate::backend::cuda::conv::{Convolution, Depthwise, ImageQuantizer, Layer, Operands};
use crate::backend::cuda::launch::Space;
use crate::backend::cuda::operand::Operand;
use crate::backend::cuda::row_order::RowOrder;
use crate::backend::cuda::target::Target;
use crate::graph::quantized::QuantizedConv;
use crate::graph::{DType, Node, NodeId, Op, View};

impl Lowering<'_> {
    pub(super) fn convolution(
        &mut self,
        id: NodeId,
        target: &Target,
        out: &Operand,
        order: RowOrder,
    ) -> Result<Vec<Work>> {
        let graph = self.graph;
        let node = &graph[id];
        let prologue = self.prologues.remove(&id);
        let own_inputs = &node.inputs[..node.inputs.len() - prologue.as_ref().map_or(0, |it| it.inputs.len())];
        let view = &node.inputs[0];
        let images = match prologue {
            // They are never stored, but their type decides that of the weights.
            Some(_) => {
                let element = self.placement.elements[view.node];
                Operand { base: Space::Arena.into(), element, layout: view.layout.clone() }
            }
            None => self.operand(view)?,
        };
        let residual = self.operands(&own_inputs[node.residual_position()..])?.pop();
        let operands =
            Operands { images, residual, out: out.clone(), order, multiplied: self.placement.multiplied[id] };
        let conv = match &node.op {
            Op::QuantizedConv(op) if codes::multiplies_codes(graph, node) => {
                let quantizer = ImageQuantizer {
                    scales: self.operand(&node.inputs[QuantizedConv::IMAGE_SCALES])?,
                    zero_point: self.operand(&node.inputs[QuantizedConv::IMAGE_ZERO_POINT])?,
                };
                Convolution::of_codes(target, graph, (node, op), operands, &quantizer, &mut self.constants)?
            }
            Op::QuantizedConv(op) => {
                Convolution::of_coded_weights(target, graph, (node, op), operands, &mut self.constants)?
            }
            _ => {
                let layer = Layer::of(graph, id).ok_or_else(|| error!(Internal, "the weights are not constant"))?;
                let layer = layer.followed_by(self.merged.remove(&id).unwrap_or_default());
                if layer.is_depthwise() {
                    let launch = Depthwise::new(&layer, &mut self.constants).launch(&target.card, &operands)?;
                    return Ok(vec![Work::Ready(launch)]);
                }
                let conv = Convolution::of_floats(target, &layer, self.fused.get(&id), operands, &mut self.constants);
                match self.gatings.get(&id) {
                    Some(gating) => conv.gated(gating, &mut self.constants),
                    None => conv,
                }
            }
        };
        if let Some(shape) = self.few_rows[id] {
            let rows = self.rows(shape, view, prologue)?;
            return Ok(vec![Work::Ready(few_rows::launch(&target.card, &conv, &rows)?)]);
        }
        let unpacking = conv.unpacking()?.map(Work::Ready);
        Ok(unpacking.into_iter().chain([Work::Convolution(Box::new(conv))]).collect())
    }

    fn rows(&mut self, shape: RowShape, images: &View, prologue: Option<Node>) -> Result<Rows> {
        let mut expr = map::identity(DType::F32);
        let mut normalization = None;
        let mut views = match prologue {
            Some(Node { op: Op::Normalize { epsilon, center }, mut inputs, .. }) => {
                let gains = self.operand(&inputs[1])?;
                normalization = Some(Normalization { epsilon, center, gains, shifts: self.operand(&inputs[2])? });
                inputs.truncate(1);
                inputs
            }
            Some(Node { op: Op::Map(map), inputs, .. }) => {
                expr = map.expr;
                inputs
            }
            _ => vec![images.clone()],
        };
        for view in &mut views {
            let matrix = view.layout.reshaped(&[shape.rows, shape.depth]);
            view.layout = matrix.ok_or_else(|| error!(Internal, "an operand of a product is no matrix"))?;
        }
        Ok(Rows { shape, expr, sources: self.map_inputs(&views)?, normalization })
    }
}
