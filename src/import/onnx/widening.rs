//! bfloat16, int16, uint16, uint32 and uint64, which tensors lack. Their values are held in a wider type.
//!
//! A pass over the parsed model follows these types from the weights and casts that bring them in, and puts a cast
//! after each integer operator so that it wraps as its own type would. An operator for which that is not enough is
//! renamed, as in `Loop on uint16`, and so refused. Like float16, bfloat16 is rounded at casts alone.
//!
//! A classifier's string labels are followed in the same way. Each is held as its position in its list, and may only be
//! moved about.

use std::collections::HashMap;
use std::sync::OnceLock;

use super::source::{Attribute, Body, Function, Node};
use crate::graph::DType;
use crate::import::arrays::Element;

/// An attribute of ours, with the number of a widened type: that of a node's tensor, or the one that a cast rounds to.
pub const MARK: &str = "_mxpred_widened";

/// The first result has the type of the first input, and is right once it is wrapped.
const SAME_TYPE: &str = "Abs Add BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor CenterCropPad Clip Compress Concat \
    CumProd CumSum DepthToSpace Div Einsum Expand Flatten Gather GatherElements GatherND Identity MatMul Max Min Mod Mul \
    Neg Pad Pow Range ReduceMax ReduceMin ReduceProd ReduceSum Relu Reshape ReverseSequence Sign Slice SpaceToDepth \
    Squeeze ai.onnx.ml.ArrayFeatureExtractor Sub Tile TopK Transpose Trilu Unique Unsqueeze";
/// The results have types of their own, and depend on the inputs' values alone.
const OTHER_TYPE: &str = "ArgMax ArgMin Cast Equal Greater GreaterOrEqual IsInf IsNaN Less LessOrEqual \
    NonZero Shape Size";

/// The first result is made of elements of the first input.
const MOVES_LABELS: &str = "ai.onnx.ml.ArrayFeatureExtractor Flatten Gather Identity Reshape Squeeze Unsqueeze";

#[derive(Clone, Copy, PartialEq)]
pub struct Widened {
    /// Its `TensorProto.DataType`.
    pub number: i64,
    pub name: &'static str,
    pub element: Element,
    /// The `TensorProto.DataType` that holds it.
    carrier: i64,
}

impl Widened {
    pub const LABEL: Self = Self { number: 8, name: "string", element: Element::Native(DType::I64), carrier: 7 };

    pub fn with_number(number: i64) -> Option<Self> {
        let (name, element, carrier) = match number {
            4 => ("uint16", Element::U16, 6),
            5 => ("int16", Element::I16, 6),
            8 => return Some(Self::LABEL),
            12 => ("uint32", Element::U32, 7),
            13 => ("uint64", Element::U64, 7),
            16 => ("bfloat16", Element::Bf16, 1),
            _ => return None,
        };
        Some(Self { number, name, element, carrier })
    }

    fn is_integer(self) -> bool {
        self.element != Element::Bf16
    }

    fn named_by(attributes: &[(String, Attribute)], wanted: &str) -> Option<Self> {
        match attributes.iter().find(|(name, _)| name == wanted)? {
            (_, Attribute::Int(number)) => Self::with_number(*number),
            _ => None,
        }
    }

    fn cast_attributes(self) -> Vec<(String, Attribute)> {
        vec![("to".into(), Attribute::Int(self.carrier)), (MARK.into(), Attribute::Int(self.number))]
    }
}

pub fn rewrite<'a>(main: &mut Body, functions: impl Iterator<Item = &'a mut Function>) {
    Scope::default().rewrite(main);
    for function in functions {
        // Nodes that take a default by reference would not learn its type.
        if Widened::named_by(&function.defaults, MARK).is_some_and(Widened::is_integer) {
            function.defaults.retain(|(_, value)| !matches!(value, Attribute::Tensor(_)));
        }
        Scope::default().rewrite_inner(&mut function.body);
    }
}

/// The widened values of one graph.
#[derive(Default)]
struct Scope<'a> {
    types: HashMap<String, Widened>,
    outer: Option<&'a Scope<'a>>,
}

impl Scope<'_> {
    fn type_of(&self, name: &str) -> Option<Widened> {
        self.types.get(name).copied().or_else(|| self.outer?.type_of(name))
    }

    fn rewrite(&mut self, body: &mut Body) {
        self.types.extend(body.widened_weights.iter().cloned());
        for mut node in std::mem::take(&mut body.nodes) {
            for (_, value) in &mut node.attributes {
                if let Attribute::Graph(subgraph) = value {
                    Scope { types: HashMap::new(), outer: Some(self) }.rewrite_inner(subgraph);
                }
            }
            let cast = self.rewrite_node(&mut node);
            body.nodes.push(node);
            body.nodes.extend(cast);
        }
    }

    /// Types are not followed out of a subgraph or a function, so no widened integer may leave one.
    fn rewrite_inner(&mut self, body: &mut Body) {
        self.rewrite(body);
        for output in &mut body.outputs {
            if let Some(widened) = self.type_of(output).filter(|widened| widened.is_integer()) {
                let operator = format!("an inner graph's output of {}", widened.name);
                let refused = format!("{output} (refused)");
                let input = std::mem::replace(output, refused.clone());
                body.nodes.push(unary_node(operator, input, refused, Vec::new()));
            }
        }
    }

    /// Notes the types of the node's results, and gives the cast that must follow it, if any.
    fn rewrite_node(&mut self, node: &mut Node) -> Option<Node> {
        let input_type = |index: usize| self.type_of(node.inputs.get(index)?);
        let is_among = |operators: &str| operators.split(' ').any(|operator| operator == node.operator);
        let marked = Widened::named_by(&node.attributes, MARK);
        let target = match node.operator.as_str() {
            "Cast" => Widened::named_by(&node.attributes, "to"),
            "CastLike" => input_type(1),
            _ => None,
        };
        let has_string_labels = node.attributes.iter().any(|(name, _)| name == "classlabels_strings");
        if has_string_labels && node.operator.ends_with("Classifier") {
            self.note(node.outputs.get(..1)?, Widened::LABEL);
            return None;
        }
        if (0..node.inputs.len()).any(|index| input_type(index) == Some(Widened::LABEL)) {
            if target == Some(Widened::LABEL) && input_type(0) == target {
                node.operator = "Identity".into();
                node.inputs.truncate(1);
                node.attributes.clear();
            } else if !is_among(MOVES_LABELS) {
                node.operator = format!("{} on strings", node.operator);
            }
            self.note(&node.outputs, Widened::LABEL);
            return None;
        }
        if let Some(target) = target.filter(|&target| target != Widened::LABEL) {
            node.operator = "Cast".into();
            node.inputs.truncate(1);
            node.attributes.retain(|(name, _)| name != "to");
            node.attributes.extend(target.cast_attributes());
            self.note(&node.outputs, target);
            return None;
        }
        if node.operator.ends_with("DequantizeLinear") {
            return None;
        }
        if node.operator.ends_with("QuantizeLinear") {
            let stated = Widened::named_by(&node.attributes, "output_dtype");
            let codes = stated.or(input_type(2))?;
            node.attributes.retain(|(name, _)| name != "output_dtype");
            node.attributes.push(("output_dtype".into(), Attribute::Int(codes.number)));
            self.note(&node.outputs, codes);
            return None;
        }
        let read: Vec<Widened> = (0..node.inputs.len()).filter_map(input_type).chain(marked).collect();
        if read.is_empty() || is_among(OTHER_TYPE) || node.operator == "CastLike" {
            return None;
        }
        let exact = match node.operator.as_str() {
            "Constant" | "ConstantOfShape" => marked,
            "OneHot" => input_type(2),
            "Split" => input_type(0),
            "Where" => input_type(1),
            _ => {
                let Some(integer) = read.iter().find(|widened| widened.is_integer()) else {
                    self.note(node.outputs.get(..1)?, input_type(0)?);
                    return None;
                };
                if !is_among(SAME_TYPE) {
                    node.operator = format!("{} on {}", node.operator, integer.name);
                    return None;
                }
                let widened = input_type(0)?;
                self.note(node.outputs.get(..1)?, widened);
                let result = node.outputs.first_mut().filter(|name| !name.is_empty() && widened.is_integer())?;
                let unwrapped = format!("{result} (before wrapping)");
                let wrapped = std::mem::replace(result, unwrapped.clone());
                return Some(unary_node("Cast".into(), unwrapped, wrapped, widened.cast_attributes()));
            }
        };
        self.note(&node.outputs, exact?);
        None
    }

    fn note(&mut self, names: &[String], widened: Widened) {
        self.types.extend(names.iter().filter(|name| !name.is_empty()).map(|name| (name.clone(), widened)));
    }
}

fn unary_node(operator: String, input: String, output: String, attributes: Vec<(String, Attribute)>) -> Node {
    /// Any in which `Cast` takes its type as a number.
    const OPSET: i64 = 13;
    let name = output.clone();
    Node {
        name,
        operator,
        opset: OPSET,
        inputs: vec![input],
        outputs: vec![output],
        attributes,
        tables: OnceLock::new(),
    }
}
