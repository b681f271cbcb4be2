//! Products and activations with their neighbours folded in. They are taken apart, and the optimiser joins them again.

use crate::Result;
use crate::graph::{Activation, Value};
use crate::import::onnx::call::Call;
use crate::import::onnx::operators::Lowering::One;
use crate::import::onnx::operators::elementwise::{
    SELU_ALPHA, SELU_GAMMA, hard_sigmoid, leaky_relu, swish, thresholded_relu,
};
use crate::import::onnx::operators::{Table, linear, windows};

pub const OPERATORS: Table = &[
    ("com.microsoft.BiasGelu", One(|call| biased(call)?.activate(Activation::Gelu))),
    ("com.microsoft.CDist", One(distances)),
    ("com.microsoft.FastGelu", One(|call| biased(call)?.activate(Activation::GeluTanh))),
    ("com.microsoft.FusedConv", One(fused_conv)),
    ("com.microsoft.FusedGemm", One(fused_gemm)),
    ("com.microsoft.FusedMatMul", One(fused_matmul)),
    ("com.microsoft.Gelu", One(|call| call.input(0)?.activate(Activation::Gelu))),
    ("com.microsoft.QuickGelu", One(|call| swish(call.input(0)?, call.attribute_or("alpha", 1.702)?))),
    ("com.microsoft.TransposeMatMul", One(fused_matmul)),
];

fn biased(call: &Call) -> Result<Value> {
    let x = call.input(0)?;
    call.optional_input(1)?.map_or(Ok(x.clone()), |bias| x.add(bias.broadcast_to(x.shape())?))
}

/// Applies the operator that the attribute `activation` names, with its first two attributes.
fn activated(call: &Call, x: &Value, first: Option<f64>, second: Option<f64>) -> Result<Value> {
    match call.attribute_or("activation", "")? {
        "" => Ok(x.clone()),
        "Clip" => x.clamp(first.unwrap_or(f64::NEG_INFINITY), second.unwrap_or(f64::INFINITY)),
        "Elu" => x.elu(first.unwrap_or(1.0)),
        "HardSigmoid" => hard_sigmoid(x, first, second),
        "HardSwish" => x.activate(Activation::HardSwish),
        "LeakyRelu" => leaky_relu(x, first),
        "ParametricSoftplus" => x.mul(second.unwrap_or(1.0))?.softplus()?.mul(first.unwrap_or(1.0)),
        "Relu" => x.relu(),
        "ScaledTanh" => x.mul(second.unwrap_or(1.0))?.tanh()?.mul(first.unwrap_or(1.0)),
        "Selu" => x.elu(first.unwrap_or(SELU_ALPHA))?.mul(second.unwrap_or(SELU_GAMMA)),
        "Sigmoid" => x.sigmoid(),
        "Softplus" => x.softplus(),
        "Softsign" => x.softsign(),
        "Tanh" => x.tanh(),
        "ThresholdedRelu" => thresholded_relu(x, first),
        other => bail!(Unsupported, "attribute 'activation' is '{other}'"),
    }
}

fn fused_conv(call: &Call) -> Result<Value> {
    let mut sums = windows::conv(call)?;
    if let Some(residual) = call.optional_input(3)? {
        sums = sums.add(residual.broadcast_to(sums.shape())?)?;
    }
    let parameters: &[f32] = call.attribute_or("activation_params", &[][..])?;
    let parameter = |index: usize| parameters.get(index).map(|&number| number.into());
    activated(call, &sums, parameter(0), parameter(1))
}

fn fused_gemm(call: &Call) -> Result<Value> {
    let second = call.attribute("activation_beta")?.or(call.attribute("activation_gamma")?);
    activated(call, &linear::gemm(call)?, call.attribute("activation_alpha")?, second)
}

fn fused_matmul(call: &Call) -> Result<Value> {
    let operand = |index, rows_come_first, is_transposed| {
        let mut x = call.input(index)?.clone();
        if call.flag(rows_come_first)? {
            x = x.move_axis(0, x.axis(-2)?)?;
        }
        if call.flag(is_transposed)? && x.rank() > 1 { x.transposed() } else { Ok(x) }
    };
    let product = operand(0, "transBatchA", "transA")?.matmul(&operand(1, "transBatchB", "transB")?)?;
    let alpha = call.attribute_or("alpha", 1.0)?;
    if alpha == 1.0 { Ok(product) } else { product.mul(alpha) }
}

/// Between each row of one matrix and each row of another.
fn distances(call: &Call) -> Result<Value> {
    let left = call.input(0)?;
    let right = call.input(1)?;
    ensure!(left.dims::<2>()?[1] == right.dims::<2>()?[1], InvalidModel, "cannot compare {left:?} with {right:?}");
    let squares = left.unsqueeze(1)?.sub(right)?.square()?.sum(&[2], false)?;
    if call.choice("metric", &[("sqeuclidean", false), ("euclidean", true)])? { squares.sqrt() } else { Ok(squares) }
}
