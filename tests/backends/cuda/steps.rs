//! Networks in which a launch costs more than its work, as in a decoder's step.

use mxpred::Result;
use mxpred::graph::{Activation, BinaryOp, DType, UnaryOp, Value};

use super::networks::dense;
use crate::harness::Net;

/// A gated feed-forward block with its normalisation and its residual.
pub fn gated_block(net: &Net, x: &Value, hidden: usize) -> Result<Value> {
    let width = x.shape()[1];
    let shifts = net.weights(&[width]);
    let shifts = net.pick(&[Some(&shifts), None]);
    let y = x.normalize(&[1], 1e-5, net.pick(&[true, false]), Some(&net.weights(&[width])), shifts)?;
    let gated = dense(net, &y, hidden)?.activate(Activation::SILU)?.mul(dense(net, &y, hidden)?)?;
    dense(net, &gated, width)?.add(x)
}

pub fn few_rows(net: &Net) -> Result<Vec<Value>> {
    let (width, hidden) = net.pick(&[(7, 33), (64, 200), (576, 70), (1100, 40), (24, 7001), (16, 9000)]);
    let y = gated_block(net, &net.input(&[net.pick(&[1, 1, 2, 4]), width]), hidden)?;
    Ok(vec![dense(net, &y, 21)?.binary(BinaryOp::PRelu, net.weights(&[21]))?])
}

/// Rotary embedding of `[1, heads, 1, 16]`, as exports spell it.
fn rotated(x: &Value, cosines: &Value, sines: &Value) -> Result<Value> {
    let turned = Value::concat(&[x.slice(3, 8..16)?.unary(UnaryOp::Neg)?, x.slice(3, 0..8)?], 3)?;
    x.mul(cosines)?.add(turned.mul(sines)?)
}

/// From a token's state to its rotated queries, and caches of 300 places that get one more.
pub fn projections(net: &Net) -> Result<Vec<Value>> {
    let slack = net.fed(net.uniform(DType::I64, &[], 0.0, 9.0));
    let [cosines, sines] = [(); 2].map(|()| net.input(&[16]));
    let x = net.input(&[1, 48]).normalize(&[1], 1e-5, false, Some(&net.weights(&[48])), None)?;
    let project = |heads: usize| dense(net, &x, heads * 16)?.reshape(&[1, heads, 1, 16]);
    let appended = |new: &Value| net.input(&[1, 2, 300, 16]).slice(2, 0..290)?.append(new, 2, &slack)?.relu();
    Ok(vec![
        rotated(&project(4)?, &cosines, &sines)?,
        appended(&rotated(&project(2)?, &cosines, &sines)?)?,
        appended(&project(2)?)?,
    ])
}

/// Late positions have more bits than any reduced precision keeps. The frequencies are constant, or computed.
pub fn rotary_angles(net: &Net) -> Result<Vec<Value>> {
    let positions = net.fed(net.uniform(DType::F32, &[1, 1, 9], 1000.0, 3000.0));
    let frequencies = [net.weights(&[1, 16, 1]), net.input(&[1, 16, 1])];
    frequencies.iter().map(|it| it.matmul(&positions)?.unary(UnaryOp::Cos)).collect()
}
