//! GELU, Swish and HardSwish. Exporters order and group their factors in many ways, so a formula is first multiplied
//! out to `p(x) + q(x) * gate(r(x))`, with polynomials `p`, `q` and `r`, and compared in that form.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use super::terms::{self, Operation, Patterns, Term};
use crate::graph::{Activation, BinaryOp, Graph, Instr, NodeId, Op, UnaryOp, View};

/// The longest spelling in use has 10 operations.
const MOST_OPERATIONS: usize = 14;
/// Exporters give constants such as `sqrt(2)` to five digits or more.
const TOLERANCE: f64 = 2e-5;
const SQRT_2_OVER_PI: f64 = FRAC_2_SQRT_PI * FRAC_1_SQRT_2;

/// The coefficients of `1`, `x`, `x^2` and `x^3`.
type Polynomial = [f64; 4];

#[derive(Clone, Copy, PartialEq)]
enum Gate {
    Erf,
    Tanh,
    /// To the range from 0 to 1.
    Clamp,
}

#[derive(Clone, Copy)]
struct Form {
    plain: Polynomial,
    gated: Polynomial,
    gate: Option<(Gate, Polynomial)>,
}

const fn linear(slope: f64) -> Polynomial {
    [0.0, slope, 0.0, 0.0]
}

const fn gated_half(gate: Gate, argument: Polynomial) -> Form {
    Form { plain: linear(0.5), gated: linear(0.5), gate: Some((gate, argument)) }
}

const KNOWN: [(Activation, Form); 4] = [
    (Activation::Gelu, gated_half(Gate::Erf, linear(FRAC_1_SQRT_2))),
    (Activation::GeluTanh, gated_half(Gate::Tanh, [0.0, SQRT_2_OVER_PI, 0.0, 0.044715 * SQRT_2_OVER_PI])),
    (Activation::SILU, gated_half(Gate::Tanh, linear(0.5))),
    (
        Activation::HardSwish,
        Form { plain: [0.0; 4], gated: linear(1.0), gate: Some((Gate::Clamp, [0.5, 1.0 / 6.0, 0.0, 0.0])) },
    ),
];

fn product(left: Polynomial, right: Polynomial) -> Option<Polynomial> {
    let coefficient =
        |degree: usize| (0..=degree).filter_map(|i| Some(left.get(i)? * right.get(degree - i)?)).sum::<f64>();
    (4..7).all(|degree| coefficient(degree) == 0.0).then(|| std::array::from_fn(coefficient))
}

impl Form {
    const X: Self = Self { plain: linear(1.0), gated: [0.0; 4], gate: None };

    fn number(number: f64) -> Self {
        Self { plain: [number, 0.0, 0.0, 0.0], ..Self::X }
    }

    /// `self * factor + shift`.
    fn affine(self, factor: f64, shift: f64) -> Self {
        let mut plain = self.plain.map(|coefficient| coefficient * factor);
        plain[0] += shift;
        Self { plain, gated: self.gated.map(|coefficient| coefficient * factor), ..self }
    }

    /// The one of two forms that may have a gate, and the other's polynomial.
    fn with_polynomial(self, other: Self) -> Option<(Self, Polynomial)> {
        if other.gate.is_none() {
            Some((self, other.plain))
        } else {
            self.gate.is_none().then_some((other, self.plain))
        }
    }

    fn plus(self, other: Self) -> Option<Self> {
        let (form, addend) = self.with_polynomial(other)?;
        Some(Self { plain: std::array::from_fn(|degree| form.plain[degree] + addend[degree]), ..form })
    }

    fn times(self, other: Self) -> Option<Self> {
        let (form, factor) = self.with_polynomial(other)?;
        Some(Self { plain: product(form.plain, factor)?, gated: product(form.gated, factor)?, ..form })
    }

    fn through(self, gate: Gate) -> Option<Self> {
        self.gate.is_none().then_some(Self {
            plain: [0.0; 4],
            gated: Self::number(1.0).plain,
            gate: Some((gate, self.plain)),
        })
    }

    fn is_close_to(&self, known: &Self) -> bool {
        let close = |a: Polynomial, b: Polynomial| a.iter().zip(b).all(|(a, b)| (a - b).abs() <= TOLERANCE * b.abs());
        let same_gate = self.gate.zip(known.gate).is_some_and(|(a, b)| a.0 == b.0 && close(a.1, b.1));
        same_gate && close(self.plain, known.plain) && close(self.gated, known.gated)
    }
}

struct Expansion<'a> {
    patterns: &'a Patterns<'a>,
    variable: Option<View>,
    operations_left: usize,
}

impl Expansion<'_> {
    /// The variable is read at least twice, and the steps between it and the result once each.
    fn operand(&mut self, term: &Term) -> Option<Form> {
        match term {
            Term::Number(number) => Some(Form::number(*number)),
            _ if self.patterns.reader_count(term) == 1 => self.operation(term),
            Term::View(view) => (self.variable.get_or_insert_with(|| view.clone()) == view).then_some(Form::X),
            Term::Nested { .. } => None,
        }
    }

    fn operation(&mut self, term: &Term) -> Option<Form> {
        self.operations_left = self.operations_left.checked_sub(1)?;
        let operation = self.patterns.open(term)?;
        if let Some((x, factor)) = operation.scaling() {
            return Some(self.operand(x)?.affine(factor, 0.0));
        }
        match &operation {
            Operation::Binary(BinaryOp::Add, a, b) => self.operand(a)?.plus(self.operand(b)?),
            Operation::Binary(BinaryOp::Mul, a, b) => self.operand(a)?.times(self.operand(b)?),
            Operation::Binary(BinaryOp::Pow, x, Term::Number(power)) if [2.0, 3.0].contains(power) => {
                let x = self.operand(x)?;
                (1..*power as usize).try_fold(x, |product, _| product.times(x))
            }
            Operation::Unary(UnaryOp::Erf, x) => self.operand(x)?.through(Gate::Erf),
            Operation::Activate(Activation::Tanh, x) => self.operand(x)?.through(Gate::Tanh),
            Operation::Activate(Activation::Sigmoid, x) => {
                Some(self.operand(x)?.affine(0.5, 0.0).through(Gate::Tanh)?.affine(0.5, 0.5))
            }
            Operation::Activate(Activation::Clamp { low, high }, x) => {
                let width = f64::from(high - low);
                let low = f64::from(*low);
                Some(self.operand(x)?.affine(1.0 / width, -low / width).through(Gate::Clamp)?.affine(width, low))
            }
            _ => None,
        }
    }
}

pub struct ActivationMatch {
    activation: Activation,
    input: View,
}

pub fn find(patterns: &Patterns<'_>, id: NodeId) -> Option<ActivationMatch> {
    let Op::Map(map) = &patterns.graph[id].op else { return None };
    let Some((Instr::Binary(BinaryOp::Mul | BinaryOp::Div, ..), _)) = map.expr.code.last() else { return None };
    let mut expansion = Expansion { patterns, variable: None, operations_left: MOST_OPERATIONS };
    let form = expansion.operation(&patterns.root(id))?;
    let half_slope = form.gate?.1[1];
    let swish = (Activation::Swish { slope: 2.0 * half_slope as f32 }, gated_half(Gate::Tanh, linear(half_slope)));
    let &(activation, _) = KNOWN.iter().chain([&swish]).find(|(_, known)| form.is_close_to(known))?;
    Some(ActivationMatch { activation, input: expansion.variable? })
}

impl ActivationMatch {
    pub fn replace(self, graph: &mut Graph, id: NodeId) {
        graph[id].op = terms::map(&[Instr::Load(0), Instr::Activate(self.activation, 0)]);
        graph[id].inputs = vec![self.input];
    }
}
