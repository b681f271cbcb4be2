//! ONNX Runtime's quantised forms of float operators: each dequantises, calls that operator, and may quantise again.

use super::super::Lowering::{Many, One};
use super::super::Table;
use super::{Scales, as_operator, checked_scale, dequantized, dynamic_scale, per_axis, quantized, single, zero_point};
use crate::Result;
use crate::graph::Value;
use crate::import::onnx::call::Call;
use crate::import::script::Item;

pub const OPERATORS: Table = &[
    ("com.microsoft.DynamicQuantizeLSTM", Many(lstm)),
    ("com.microsoft.NhwcMaxPool", One(|call| pool(call, "MaxPool", call.input(0)?, true))),
    ("com.microsoft.QAttention", Many(attention)),
    ("com.microsoft.QEmbedLayerNormalization", Many(embed_layer_norm)),
    ("com.microsoft.QLinearAdd", One(|call| binary(call, |left, right| left.add(right)))),
    ("com.microsoft.QLinearAveragePool", One(|call| average(call, "AveragePool"))),
    ("com.microsoft.QLinearConcat", One(concat)),
    ("com.microsoft.QLinearGlobalAveragePool", One(|call| average(call, "GlobalAveragePool"))),
    ("com.microsoft.QLinearLeakyRelu", One(|call| unary(call, &|x| first_result(call, "LeakyRelu", x)))),
    ("com.microsoft.QLinearMul", One(|call| binary(call, |left, right| left.mul(right)))),
    ("com.microsoft.QLinearSigmoid", One(|call| unary(call, &Value::sigmoid))),
    ("com.microsoft.QLinearSoftmax", One(softmax)),
    ("com.microsoft.QLinearWhere", One(select)),
];

fn first_result(call: &Call, name: &str, x: &Value) -> Result<Value> {
    Ok(as_operator(call, name, vec![Item::Tensor(x.clone())])?.swap_remove(0))
}

fn unary(call: &Call, function: &dyn Fn(&Value) -> Result<Value>) -> Result<Value> {
    quantized(call, &function(&dequantized(call, 0, 1)?)?, 3, call.input(0)?.dtype())
}

fn binary(call: &Call, function: fn(&Value, &Value) -> Result<Value>) -> Result<Value> {
    quantized(call, &function(&dequantized(call, 0, 1)?, &dequantized(call, 3, 4)?)?, 6, call.input(0)?.dtype())
}

fn pool(call: &Call, name: &str, x: &Value, channels_last: bool) -> Result<Value> {
    let channels = x.axis(if channels_last { -1 } else { 1 })?;
    first_result(call, name, &x.move_axis(channels, 1)?)?.move_axis(1, channels)
}

fn average(call: &Call, name: &str) -> Result<Value> {
    unary(call, &|x| pool(call, name, x, call.flag("channels_last")?))
}

fn softmax(call: &Call) -> Result<Value> {
    /// From this version of the standard on, the axes after `axis` no longer join it.
    const SINGLE_AXIS_OPSET: i64 = 13;
    unary(call, &|x| {
        let axis = call.axis(x, -1)?;
        let end = if call.required::<i64>("opset")? < SINGLE_AXIS_OPSET { x.rank() } else { axis + 1 };
        x.merge_axes(axis..end)?.softmax(axis, false)?.reshape(x.shape())
    })
}

fn concat(call: &Call) -> Result<Value> {
    let count = call.inputs()?.len();
    let fits = count >= 5 && count % 3 == 2;
    ensure!(fits, InvalidModel, "it has {count} inputs, not a scale and a zero point and then three for each part");
    let parts = (2..count).step_by(3).map(|codes| dequantized(call, codes, codes + 1)).collect::<Result<Vec<_>>>()?;
    let joined = Value::concat(&parts, parts[0].axis(call.required("axis")?)?)?;
    quantized(call, &joined, 0, call.input(2)?.dtype())
}

fn select(call: &Call) -> Result<Value> {
    let chosen = dequantized(call, 1, 2)?.keep_where(call.input(0)?, dequantized(call, 4, 5)?)?;
    quantized(call, &chosen, 7, call.input(1)?.dtype())
}

/// The state is not quantised at each step, as ONNX Runtime's is, so results are closer to those of the float model.
fn lstm(call: &Call) -> Result<Vec<Value>> {
    let weights = |codes: usize, scale: usize| -> Result<Item> {
        let codes = call.input(codes)?;
        let [directions, _, columns] = codes.dims()?;
        let per_column = |parameter: &Value| match *parameter.shape() {
            [count] if count == directions => parameter.reshape(&[directions, 1, 1]),
            [count, each] if [count, each] == [directions, columns] => parameter.unsqueeze(1),
            _ => bail!(InvalidModel, "its scales or zero points {parameter:?} do not fit the weights {codes:?}"),
        };
        let scales = per_column(&checked_scale(call, scale, Scales::Positive)?)?;
        let zero_points = per_column(&zero_point(call, scale + 1, codes.dtype())?)?;
        Ok(Item::Tensor(codes.dequantize(&scales, &zero_points)?.transposed()?))
    };
    let [codes, scale, zero_point] = call.input(0)?.quantize_by_range()?;
    let mut inputs = vec![Item::Tensor(codes.dequantize(&scale, &zero_point)?), weights(1, 8)?, weights(2, 10)?];
    inputs.extend((3..8).map(|index| call.item(index).clone()));
    as_operator(call, "LSTM", inputs)
}

/// The real values of the codes in one input, with one scale and one zero point or one of each for each column.
fn dequantized_columns(call: &Call, codes: usize, scale: usize, zero_point_input: usize) -> Result<Item> {
    let Some(codes) = call.optional_input(codes)? else { return Ok(Item::Absent) };
    let scales = per_axis(&checked_scale(call, scale, Scales::Positive)?, codes, -1)?;
    let zero_points = per_axis(&zero_point(call, zero_point_input, codes.dtype())?, codes, -1)?;
    Ok(Item::Tensor(codes.dequantize(&scales, &zero_points)?))
}

fn attention(call: &Call) -> Result<Vec<Value>> {
    let codes = call.input(0)?;
    let x = codes.dequantize(&single(&dynamic_scale(call, 3)?)?, &single(&zero_point(call, 6, codes.dtype())?)?)?;
    let mut inputs = vec![Item::Tensor(x), dequantized_columns(call, 1, 4, 7)?];
    inputs.extend([2, 5, 8].map(|bias_mask_or_past| call.item(bias_mask_or_past).clone()));
    as_operator(call, "com.microsoft.Attention", inputs)
}

/// The three tables, the scale and the bias are codes, whose scales and then zero points follow the mask.
fn embed_layer_norm(call: &Call) -> Result<Vec<Value>> {
    let mut inputs: Vec<Item> = (0..8).map(|index| call.item(index).clone()).collect();
    for (codes, input) in inputs.iter_mut().enumerate().take(7).skip(2) {
        *input = dequantized_columns(call, codes, codes + 6, codes + 11)?;
    }
    as_operator(call, "com.microsoft.EmbedLayerNormalization", inputs)
}
