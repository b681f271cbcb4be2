//! Arithmetic, logic and activations.

use super::Lowering::One;
use super::Table;
use crate::Result;
use crate::graph::{Activation, BinaryOp, UnaryOp, Value};
use crate::import::onnx::call::Call;

pub const OPERATORS: Table = &[
    ("Abs", One(|call| call.input(0)?.abs())),
    ("Acos", One(|call| call.input(0)?.unary(UnaryOp::Acos))),
    ("Acosh", One(|call| call.input(0)?.unary(UnaryOp::Acosh))),
    ("Add", One(|call| call.input(0)?.add(call.input(1)?))),
    ("And", One(|call| call.input(0)?.and(call.input(1)?))),
    ("Asin", One(|call| call.input(0)?.unary(UnaryOp::Asin))),
    ("Asinh", One(|call| call.input(0)?.unary(UnaryOp::Asinh))),
    ("Atan", One(|call| call.input(0)?.unary(UnaryOp::Atan))),
    ("Atanh", One(|call| call.input(0)?.unary(UnaryOp::Atanh))),
    ("Ceil", One(|call| call.input(0)?.ceil())),
    ("Celu", One(celu)),
    ("Clip", One(clip)),
    ("Cos", One(|call| call.input(0)?.unary(UnaryOp::Cos))),
    ("Cosh", One(|call| call.input(0)?.unary(UnaryOp::Cosh))),
    ("Div", One(|call| call.input(0)?.div(call.input(1)?))),
    ("Elu", One(|call| call.input(0)?.elu(call.attribute_or("alpha", 1.0)?))),
    ("Equal", One(|call| call.input(0)?.equal(call.input(1)?))),
    ("Erf", One(|call| call.input(0)?.unary(UnaryOp::Erf))),
    ("Exp", One(|call| call.input(0)?.exp())),
    ("Expm1", One(|call| call.input(0)?.unary(UnaryOp::Expm1))),
    ("Floor", One(|call| call.input(0)?.floor())),
    ("GeGLU", One(|call| gelu(call)?.mul(call.input(1)?))),
    ("Gelu", One(gelu)),
    ("Greater", One(|call| call.input(0)?.greater(call.input(1)?))),
    ("GreaterOrEqual", One(|call| call.input(0)?.greater_equal(call.input(1)?))),
    ("HardSigmoid", One(|call| hard_sigmoid(call.input(0)?, call.attribute("alpha")?, call.attribute("beta")?))),
    ("HardSwish", One(|call| call.input(0)?.activate(Activation::HardSwish))),
    ("IsInf", One(is_inf)),
    ("IsNaN", One(|call| call.input(0)?.is_nan())),
    ("LeakyRelu", One(|call| leaky_relu(call.input(0)?, call.attribute("alpha")?))),
    ("Less", One(|call| call.input(0)?.less(call.input(1)?))),
    ("LessOrEqual", One(|call| call.input(0)?.less_equal(call.input(1)?))),
    ("Log", One(|call| call.input(0)?.log())),
    ("Log1p", One(|call| call.input(0)?.unary(UnaryOp::Log1p))),
    ("Max", One(|call| fold(call, BinaryOp::Max))),
    ("Mean", One(|call| fold(call, BinaryOp::Add)?.div(call.inputs()?.len() as f64))),
    ("Min", One(|call| fold(call, BinaryOp::Min))),
    ("Mish", One(|call| call.input(0)?.mish())),
    ("Mod", One(modulo)),
    ("Mul", One(|call| call.input(0)?.mul(call.input(1)?))),
    ("Neg", One(|call| call.input(0)?.neg())),
    ("Not", One(|call| call.input(0)?.not())),
    ("Or", One(|call| call.input(0)?.or(call.input(1)?))),
    ("PRelu", One(|call| call.input(0)?.binary(BinaryOp::PRelu, call.input(1)?))),
    ("Pow", One(pow)),
    ("Reciprocal", One(|call| call.input(0)?.reciprocal())),
    ("Relu", One(|call| call.input(0)?.relu())),
    ("Round", One(|call| call.input(0)?.unary(UnaryOp::RoundHalfEven))),
    ("Selu", One(selu)),
    ("Shrink", One(shrink)),
    ("Sigmoid", One(|call| call.input(0)?.sigmoid())),
    ("Sign", One(sign)),
    ("Sin", One(|call| call.input(0)?.unary(UnaryOp::Sin))),
    ("Sinh", One(|call| call.input(0)?.unary(UnaryOp::Sinh))),
    ("Softplus", One(|call| call.input(0)?.softplus())),
    ("Softsign", One(|call| call.input(0)?.softsign())),
    ("Sqrt", One(|call| call.input(0)?.sqrt())),
    ("Sub", One(|call| call.input(0)?.sub(call.input(1)?))),
    ("Sum", One(|call| fold(call, BinaryOp::Add))),
    ("SwiGLU", One(|call| swish(call.input(0)?, call.attribute_or("alpha", 1.0)?)?.mul(call.input(1)?))),
    ("Swish", One(|call| swish(call.input(0)?, call.attribute_or("alpha", 1.0)?))),
    ("Tan", One(|call| call.input(0)?.unary(UnaryOp::Tan))),
    ("Tanh", One(|call| call.input(0)?.tanh())),
    ("ThresholdedRelu", One(|call| thresholded_relu(call.input(0)?, call.attribute("alpha")?))),
    ("Where", One(|call| call.input(1)?.keep_where(call.input(0)?, call.input(2)?))),
    ("Xor", One(|call| call.input(0)?.not_equal(call.input(1)?))),
];

pub const SELU_ALPHA: f64 = 1.673_263_192_176_819;
pub const SELU_GAMMA: f64 = 1.050_701_022_148_132;

fn fold(call: &Call, op: BinaryOp) -> Result<Value> {
    let inputs = call.inputs()?;
    inputs[1..].iter().try_fold(inputs[0].clone(), |result, next| result.binary(op, next))
}

/// The exponent may be of another type than the base.
fn pow(call: &Call) -> Result<Value> {
    let base = call.input(0)?.to_float()?;
    base.pow(call.input(1)?.convert(base.dtype())?)?.convert(call.input(0)?.dtype())
}

fn modulo(call: &Call) -> Result<Value> {
    let x = call.input(0)?;
    let divisor = call.input(1)?;
    if call.flag("fmod")? { x.binary(BinaryOp::Rem, divisor) } else { x.floor_mod(divisor) }
}

fn clip(call: &Call) -> Result<Value> {
    let x = call.input(0)?;
    if call.opset() < 11 {
        return x.clamp(call.attribute_or("min", f64::NEG_INFINITY)?, call.attribute_or("max", f64::INFINITY)?);
    }
    let low = call.optional_input(1)?;
    let high = call.optional_input(2)?;
    if x.dtype().is_float() && low.into_iter().chain(high).all(Value::is_constant) {
        let bound = |index, role, default| {
            Ok::<_, crate::Error>(call.known_scalar(index, role)?.map_or(default, |x| x.as_f64()))
        };
        return x.clamp(bound(1, "min", f64::NEG_INFINITY)?, bound(2, "max", f64::INFINITY)?);
    }
    let x = low.map_or(Ok(x.clone()), |low| x.max(low.reshape(&[])?))?;
    high.map_or(Ok(x.clone()), |high| x.min(high.reshape(&[])?))
}

fn is_inf(call: &Call) -> Result<Value> {
    // Nothing equals NaN, so it stands for an infinity that is not looked for.
    let sought = |name, infinity| call.attribute_or(name, true).map(|detect| if detect { infinity } else { f64::NAN });
    let x = call.input(0)?.to_float()?;
    x.equal(sought("detect_positive", f64::INFINITY)?)?.or(&x.equal(sought("detect_negative", f64::NEG_INFINITY)?)?)
}

fn gelu(call: &Call) -> Result<Value> {
    call.input(0)?.activate(call.choice("approximate", &[("none", Activation::Gelu), ("tanh", Activation::GeluTanh)])?)
}

pub fn swish(x: &Value, alpha: f64) -> Result<Value> {
    x.activate(Activation::Swish { slope: alpha as f32 })
}

fn celu(call: &Call) -> Result<Value> {
    let x = call.input(0)?;
    let alpha = call.attribute_or("alpha", 1.0)?;
    x.relu()?.add(x.div(alpha)?.unary(UnaryOp::Expm1)?.mul(alpha)?.min(0.0)?)
}

fn selu(call: &Call) -> Result<Value> {
    call.input(0)?.elu(call.attribute_or("alpha", SELU_ALPHA)?)?.mul(call.attribute_or("gamma", SELU_GAMMA)?)
}

fn shrink(call: &Call) -> Result<Value> {
    let x = call.input(0)?.to_float()?;
    let bias = call.attribute_or("bias", 0.0)?;
    let threshold = call.attribute_or("lambd", 0.5)?;
    let above = x.sub(bias)?.keep_where(&x.greater(threshold)?, 0.0)?;
    x.add(bias)?.keep_where(&x.less(-threshold)?, above)?.convert(call.input(0)?.dtype())
}

pub fn hard_sigmoid(x: &Value, alpha: Option<f64>, beta: Option<f64>) -> Result<Value> {
    x.mul(alpha.unwrap_or(0.2))?.add(beta.unwrap_or(0.5))?.clamp(0.0, 1.0)
}

pub fn leaky_relu(x: &Value, alpha: Option<f64>) -> Result<Value> {
    x.activate(Activation::LeakyRelu { slope: alpha.unwrap_or(0.01) as f32 })
}

pub fn thresholded_relu(x: &Value, alpha: Option<f64>) -> Result<Value> {
    x.keep_where(&x.greater(alpha.unwrap_or(1.0))?, 0.0)
}

fn sign(call: &Call) -> Result<Value> {
    let x = call.input(0)?;
    x.keep_where(&x.is_nan()?, x.unary(UnaryOp::Sign)?)
}
