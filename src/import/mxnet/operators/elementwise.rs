//! Functions of one element, or of two that broadcast.

use std::f64::consts::{LOG2_E, LOG10_E, PI};

use super::{Attributes, Layer, Operator, multi, op};
use crate::Result;
use crate::graph::UnaryOp::{self, *};
use crate::graph::{Activation, BinaryOp, DType, Scalar, Value};
use crate::import::mxnet::inference::{self, Shapes};

const SELU_ALPHA: f64 = 1.673_263_242_354_377_3;
const SELU_SCALE: f64 = 1.050_700_987_355_480_5;

/// An operator whose output has the shape of its first input.
pub const fn map(names: &'static str, lower: fn(&Layer) -> Result<Value>) -> Operator {
    op(names, lower).infer(inference::like_first)
}

/// An operator whose inputs and output all have one shape.
const fn zip(names: &'static str, lower: fn(&Layer) -> Result<Value>) -> Operator {
    op(names, lower).infer(inference::same)
}

/// An operator between a tensor and a number.
pub const fn scalar(names: &'static str, lower: fn(&Layer) -> Result<Value>) -> Operator {
    map(names, lower).with("scalar is_int")
}

#[rustfmt::skip]
pub const OPERATORS: &[Operator] = &[
    map("_copy identity _copyto _npi_copyto _np_copy _npi_copy _CrossDeviceCopy", identity),
    map("BlockGrad stop_gradient _npx_stop_gradient", identity),
    map("cast_storage", identity).with("stype"),
    scalar("_contrib_gradientmultiplier", identity),
    zip("_identity_with_attr_like_rhs", identity),
    map("Dropout _npx_dropout", dropout).with("p mode axes"),
    map("Cast cast _npi_cast _npx_cast", |n| n.data()?.cast(n.required("dtype")?)).with("dtype"),
    map("amp_cast", |n| cast_floats(n.data()?, n.required("dtype")?)).with("dtype"),
    multi("amp_multicast", multicast).with("num_outputs cast_narrow"),

    map("abs _npi_absolute _npi_abs", |n| unary(n, Abs)),
    map("negative _npi_negative", |n| unary(n, Neg)),
    map("sign _npi_sign _contrib_sign_ste", |n| unary(n, Sign)),
    map("floor _npi_floor", |n| rounded(n, Floor)),
    map("ceil _npi_ceil", |n| rounded(n, Ceil)),
    map("trunc fix _npi_trunc _npi_fix", |n| rounded(n, Trunc)),
    map("round _contrib_round_ste", |n| rounded(n, RoundHalfAway)),
    map("rint _npi_rint", |n| in_floats(n, round_half_down)),
    map("square _npi_square", |n| n.data()?.square()),
    map("sqrt _npi_sqrt", |n| unary(n, Sqrt)),
    map("cbrt _npi_cbrt", |n| unary(n, Cbrt)),
    map("rsqrt", |n| in_floats(n, |x| x.sqrt()?.reciprocal())),
    map("rcbrt", |n| in_floats(n, |x| x.unary(Cbrt)?.reciprocal())),
    map("reciprocal _npi_reciprocal", |n| in_floats(n, Value::reciprocal)),
    map("exp _npi_exp", |n| unary(n, Exp)),
    map("expm1 _npi_expm1", |n| unary(n, Expm1)),
    map("log _npi_log", |n| unary(n, Log)),
    map("log1p _npi_log1p", |n| unary(n, Log1p)),
    map("log2 _npi_log2", |n| in_floats(n, |x| x.log()?.mul(LOG2_E))),
    map("log10 _npi_log10", |n| in_floats(n, |x| x.log()?.mul(LOG10_E))),
    map("sin _npi_sin", |n| unary(n, Sin)),
    map("cos _npi_cos", |n| unary(n, Cos)),
    map("tan _npi_tan", |n| unary(n, Tan)),
    map("arcsin _npi_arcsin", |n| unary(n, Asin)),
    map("arccos _npi_arccos", |n| unary(n, Acos)),
    map("arctan _npi_arctan", |n| unary(n, Atan)),
    map("sinh _npi_sinh", |n| unary(n, Sinh)),
    map("cosh _npi_cosh", |n| unary(n, Cosh)),
    map("tanh _npi_tanh", |n| n.data()?.tanh()),
    map("arcsinh _npi_arcsinh", |n| unary(n, Asinh)),
    map("arccosh _npi_arccosh", |n| unary(n, Acosh)),
    map("arctanh _npi_arctanh", |n| unary(n, Atanh)),
    map("degrees _npi_degrees", |n| in_floats(n, |x| x.mul(180.0 / PI))),
    map("radians _npi_radians", |n| in_floats(n, |x| x.mul(PI / 180.0))),
    map("erf _npx_erf", |n| unary(n, Erf)),
    map("erfinv _npx_erfinv", |n| unary(n, ErfInv)),
    map("gamma _npx_gamma", |n| unary(n, Gamma)),
    map("gammaln _npx_gammaln", |n| unary(n, LogGamma)),
    map("logical_not", |n| n.data()?.not()?.convert(n.data()?.dtype())),

    map("Activation _npx_activation", activation).with("act_type"),
    multi("LeakyReLU _npx_leaky_relu", leaky_relu)
        .with("act_type slope lower_bound upper_bound")
        .outputs("output mask")
        .weights(1..2)
        .infer(inference::like_first),
    map("relu _npx_relu", |n| n.data()?.relu()),
    map("sigmoid _npx_sigmoid", |n| n.data()?.sigmoid()),
    map("softsign", |n| in_floats(n, Value::softsign)),
    map("hard_sigmoid", hard_sigmoid).with("alpha beta"),
    map("clip _npi_clip", clip).with("a_min a_max"),
    scalar("smooth_l1 _npx_smooth_l1", smooth_l1),
    map("_contrib_quadratic", quadratic).with("a b c"),
    map("_contrib_div_sqrt_dim", div_sqrt_dim),

    zip("elemwise_add _Plus _plus _add _grad_add", |n| same_shape(n, ADD)),
    zip("elemwise_sub _Minus _minus _sub", |n| same_shape(n, SUB)),
    zip("elemwise_mul _Mul _mul", |n| same_shape(n, MUL)),
    zip("elemwise_div _Div _div", |n| same_shape(n, DIV)),
    zip("_mod _Mod", |n| same_shape(n, MOD)),
    zip("_power _Power", |n| same_shape(n, POW)),
    zip("_maximum _Maximum", |n| same_shape(n, MAX)),
    zip("_minimum _Minimum", |n| same_shape(n, MIN)),
    zip("_hypot _Hypot", |n| same_shape(n, HYPOT)),
    zip("_equal _Equal", |n| same_shape(n, EQUAL)),
    zip("_not_equal _Not_Equal", |n| same_shape(n, NOT_EQUAL)),
    zip("_greater _Greater", |n| same_shape(n, GREATER)),
    zip("_greater_equal _Greater_Equal", |n| same_shape(n, GREATER_EQUAL)),
    zip("_lesser _Lesser", |n| same_shape(n, LESS)),
    zip("_lesser_equal _Lesser_Equal", |n| same_shape(n, LESS_EQUAL)),
    zip("_logical_and _Logical_And", |n| same_shape(n, Value::and)),
    zip("_logical_or _Logical_Or", |n| same_shape(n, Value::or)),
    zip("_logical_xor _Logical_Xor", |n| same_shape(n, XOR)),
    zip("add_n ElementWiseSum", add_n),
    op("where", select).infer(infer_select),

    op("broadcast_add broadcast_plus _npi_add", |n| broadcast(n, ADD)),
    op("broadcast_sub broadcast_minus _npi_subtract", |n| broadcast(n, SUB)),
    op("broadcast_mul _npi_multiply", |n| broadcast(n, MUL)),
    op("broadcast_div", |n| broadcast(n, DIV)),
    op("broadcast_mod _npi_mod", |n| broadcast(n, MOD)),
    op("broadcast_power _npi_power", |n| broadcast(n, POW)),
    op("broadcast_maximum _npi_maximum", |n| broadcast(n, MAX)),
    op("broadcast_minimum _npi_minimum", |n| broadcast(n, MIN)),
    op("broadcast_hypot _npi_hypot", |n| broadcast(n, HYPOT)),
    op("broadcast_equal", |n| broadcast(n, EQUAL)),
    op("broadcast_not_equal", |n| broadcast(n, NOT_EQUAL)),
    op("broadcast_greater", |n| broadcast(n, GREATER)),
    op("broadcast_greater_equal", |n| broadcast(n, GREATER_EQUAL)),
    op("broadcast_lesser", |n| broadcast(n, LESS)),
    op("broadcast_lesser_equal", |n| broadcast(n, LESS_EQUAL)),
    op("broadcast_logical_and", |n| broadcast(n, Value::and)),
    op("broadcast_logical_or", |n| broadcast(n, Value::or)),
    op("broadcast_logical_xor", |n| broadcast(n, XOR)),

    scalar("_plus_scalar _PlusScalar _npi_add_scalar", |n| with_scalar(n, ADD)),
    scalar("_minus_scalar _MinusScalar _npi_subtract_scalar", |n| with_scalar(n, SUB)),
    scalar("_rminus_scalar _RMinusScalar _npi_rsubtract_scalar", |n| with_scalar(n, |x, s| SUB(s, x))),
    scalar("_mul_scalar _MulScalar _npi_multiply_scalar", |n| with_scalar(n, MUL)),
    scalar("_div_scalar _DivScalar", |n| with_scalar(n, DIV)),
    scalar("_rdiv_scalar _RDivScalar", |n| with_scalar(n, |x, s| DIV(s, x))),
    scalar("_mod_scalar _ModScalar _npi_mod_scalar", |n| with_scalar(n, MOD)),
    scalar("_rmod_scalar _RModScalar _npi_rmod_scalar", |n| with_scalar(n, |x, s| MOD(s, x))),
    scalar("_power_scalar _PowerScalar _npi_power_scalar", power_scalar),
    scalar("_rpower_scalar _RPowerScalar _npi_rpower_scalar", |n| with_scalar(n, |x, s| POW(s, x))),
    scalar("_maximum_scalar _MaximumScalar _npi_maximum_scalar", |n| with_scalar(n, MAX)),
    scalar("_minimum_scalar _MinimumScalar _npi_minimum_scalar", |n| with_scalar(n, MIN)),
    scalar("_hypot_scalar _HypotScalar _npi_hypot_scalar", |n| with_scalar(n, HYPOT)),
    scalar("_equal_scalar _EqualScalar", |n| with_scalar(n, EQUAL)),
    scalar("_not_equal_scalar _NotEqualScalar", |n| with_scalar(n, NOT_EQUAL)),
    scalar("_greater_scalar _GreaterScalar", |n| with_scalar(n, GREATER)),
    scalar("_greater_equal_scalar _GreaterEqualScalar", |n| with_scalar(n, GREATER_EQUAL)),
    scalar("_lesser_scalar _LesserScalar", |n| with_scalar(n, LESS)),
    scalar("_lesser_equal_scalar _LesserEqualScalar", |n| with_scalar(n, LESS_EQUAL)),
    scalar("_logical_and_scalar _LogicalAndScalar", |n| with_scalar(n, Value::and)),
    scalar("_logical_or_scalar _LogicalOrScalar", |n| with_scalar(n, Value::or)),
    scalar("_logical_xor_scalar _LogicalXorScalar", |n| with_scalar(n, XOR)),
];

/// A function of two values of one type.
pub type Binary = fn(&Value, &Value) -> Result<Value>;

const ADD: Binary = |a, b| a.add(b);
const SUB: Binary = |a, b| a.sub(b);
const MUL: Binary = |a, b| a.mul(b);
pub const DIV: Binary = |a, b| a.div(b);
/// MXNet's remainder of a division by zero is zero.
const MOD: Binary = |a, b| a.floor_mod(b)?.keep_where(b, 0);
const POW: Binary = |a, b| a.pow(b);
const MAX: Binary = |a, b| a.max(b);
const MIN: Binary = |a, b| a.min(b);
const HYPOT: Binary = |a, b| a.binary(BinaryOp::Hypot, b);
pub const EQUAL: Binary = |a, b| a.equal(b);
pub const NOT_EQUAL: Binary = |a, b| a.not_equal(b);
pub const GREATER: Binary = |a, b| a.greater(b);
pub const GREATER_EQUAL: Binary = |a, b| a.greater_equal(b);
pub const LESS: Binary = |a, b| a.less(b);
pub const LESS_EQUAL: Binary = |a, b| a.less_equal(b);
pub const XOR: Binary = |a, b| a.not()?.not_equal(b.not()?);

pub fn identity(n: &Layer) -> Result<Value> {
    n.data().cloned()
}

fn unary(n: &Layer, op: UnaryOp) -> Result<Value> {
    n.data()?.unary(op)
}

fn rounded(n: &Layer, op: UnaryOp) -> Result<Value> {
    if n.data()?.dtype().is_float() { unary(n, op) } else { identity(n) }
}

/// Applies a function of floats, and gives the result the type of the input.
fn in_floats(n: &Layer, function: impl Fn(&Value) -> Result<Value>) -> Result<Value> {
    function(&n.data()?.to_float()?)?.convert(n.data()?.dtype())
}

/// The result has the operands' type, even if it is a comparison's.
pub fn broadcast(n: &Layer, function: Binary) -> Result<Value> {
    let (left, right) = n.pair()?;
    function(&left, &right)?.convert(left.dtype())
}

fn same_shape(n: &Layer, function: Binary) -> Result<Value> {
    n.shaped(1, "a second operand", n.data()?.shape())?;
    broadcast(n, function)
}

/// The tensor and the number in one type: the tensor's, unless that is no float and the number is marked as one.
pub fn scalar_operands(n: &Layer) -> Result<(Value, Value)> {
    let dtype = match (n.data()?.dtype(), n.get("is_int", true)?) {
        (DType::Bool, true) => DType::I64,
        (dtype, false) if !dtype.is_float() => DType::F64,
        (dtype, _) => dtype,
    };
    let number = Scalar::Float(n.get("scalar", 1.0)?).cast(dtype);
    Ok((n.data()?.convert(dtype)?, n.builder.full(dtype, &[], number)?))
}

pub fn with_scalar(n: &Layer, function: Binary) -> Result<Value> {
    let (tensor, number) = scalar_operands(n)?;
    function(&tensor, &number)?.convert(tensor.dtype())
}

/// The common exponents are far cheaper than a general power.
fn power_scalar(n: &Layer) -> Result<Value> {
    match n.get("scalar", 1.0)? {
        2.0 => with_scalar(n, |x, _| x.square()),
        3.0 => with_scalar(n, |x, _| x.square()?.mul(x)),
        _ => with_scalar(n, POW),
    }
}

fn round_half_down(x: &Value) -> Result<Value> {
    let below = x.floor()?;
    below.keep_where(&x.sub(&below)?.less_equal(0.5)?, x.ceil()?)
}

fn dropout(n: &Layer) -> Result<Value> {
    if n.get("p", 0.5)? > 0.0 {
        // The mode "always" drops at random during inference too.
        n.choice("mode", &["training"])?;
    }
    identity(n)
}

fn cast_floats(x: &Value, dtype: DType) -> Result<Value> {
    if x.dtype().is_float() { x.cast(dtype) } else { Ok(x.clone()) }
}

fn multicast(n: &Layer) -> Result<Vec<Value>> {
    let floats = n.inputs.iter().map(Value::dtype).filter(|dtype| dtype.is_float());
    let size = |dtype: &DType| dtype.size();
    let dtype = if n.flag("cast_narrow")? { floats.min_by_key(size) } else { floats.max_by_key(size) };
    n.inputs.iter().map(|input| cast_floats(input, dtype.unwrap_or(DType::F32))).collect()
}

fn activation(n: &Layer) -> Result<Value> {
    let kinds = ["relu", "sigmoid", "tanh", "softrelu", "softsign", "log_sigmoid", "mish"];
    match n.required_choice("act_type", &kinds)? {
        "relu" => n.data()?.relu(),
        "sigmoid" => n.data()?.sigmoid(),
        "tanh" => n.data()?.tanh(),
        "softrelu" => in_floats(n, Value::softplus),
        "softsign" => in_floats(n, Value::softsign),
        "log_sigmoid" => in_floats(n, |x| x.neg()?.softplus()?.neg()),
        _ => in_floats(n, Value::mish),
    }
}

/// The randomised kind has its slopes as a second output.
fn leaky_relu(n: &Layer) -> Result<Vec<Value>> {
    let x = n.data()?;
    let slope = n.get("slope", 0.25)?;
    let leak = |slope: f64| x.activate(Activation::LeakyRelu { slope: slope as f32 });
    Ok(match n.choice("act_type", &["leaky", "prelu", "rrelu", "elu", "selu", "gelu"])? {
        "leaky" => vec![leak(slope)?],
        "rrelu" => {
            let mean_slope = (n.get("lower_bound", 0.125)? + n.get("upper_bound", 0.334)?) / 2.0;
            vec![leak(mean_slope)?, x.full_like(mean_slope)?]
        }
        "elu" => vec![x.elu(slope)?],
        "selu" => vec![x.elu(SELU_ALPHA)?.mul(SELU_SCALE)?],
        "gelu" => vec![x.activate(Activation::Gelu)?],
        _ => {
            let slopes = n.operand(1)?;
            let slopes = if slopes.rank() == 1 && x.rank() > 1 { slopes.along(1, x.rank())? } else { slopes };
            vec![x.binary(BinaryOp::PRelu, slopes.broadcast_to(x.shape())?)?]
        }
    })
}

fn hard_sigmoid(n: &Layer) -> Result<Value> {
    n.data()?.mul(n.get("alpha", 0.2)?)?.add(n.get("beta", 0.5)?)?.clamp(0.0, 1.0)
}

fn clip(n: &Layer) -> Result<Value> {
    let x = n.data()?;
    let low = n.required::<f64>("a_min")?;
    let high = n.required::<f64>("a_max")?;
    if low <= high { x.clamp(low, high) } else { x.max(low)?.replace_where(&x.greater(high)?, high) }
}

fn smooth_l1(n: &Layer) -> Result<Value> {
    let sharpness = n.get("scalar", 1.0)?.powi(2);
    in_floats(n, |x| {
        let magnitude = x.abs()?;
        let knee = sharpness.recip();
        magnitude.sub(knee / 2.0)?.keep_where(&magnitude.greater(knee)?, x.square()?.mul(sharpness / 2.0)?)
    })
}

fn quadratic(n: &Layer) -> Result<Value> {
    in_floats(n, |x| x.mul(n.get("a", 0.0)?)?.add(n.get("b", 0.0)?)?.mul(x)?.add(n.get("c", 0.0)?))
}

fn div_sqrt_dim(n: &Layer) -> Result<Value> {
    let x = n.data()?;
    x.div((x.size(x.axis(-1)?)? as f64).sqrt())
}

fn add_n(n: &Layer) -> Result<Value> {
    let first = n.data()?;
    (1..n.inputs.len()).try_fold(first.clone(), |sum, position| sum.add(n.shaped(position, "a term", first.shape())?))
}

/// A condition with one axis picks whole rows.
fn select(n: &Layer) -> Result<Value> {
    let condition = n.data()?;
    let chosen = n.input(1)?;
    let condition = if condition.rank() == 1 { condition.along(0, chosen.rank())? } else { condition.clone() };
    chosen.keep_where(&condition, n.input(2)?.convert(chosen.dtype())?)
}

fn infer_select(attributes: &Attributes, shapes: &mut Shapes) -> Result<()> {
    // A condition that picks rows has another rank, and says nothing of the others.
    let skipped = usize::from(shapes.input(0).len() == 1);
    let mut rest = Shapes { inputs: shapes.inputs.split_off(skipped), output: std::mem::take(&mut shapes.output) };
    inference::same(attributes, &mut rest)?;
    shapes.inputs.extend(rest.inputs);
    shapes.output = rest.output;
    Ok(())
}
