//! Element-wise programs, views, gathers and reductions.

use mxpred::Result;
use mxpred::graph::{Activation, BinaryOp, DType, PadMode, ReduceOp, Tensor, UnaryOp, Value};

use crate::harness::{Net, Subject, check};

on_every_backend!(
    unary_operations,
    binary_operations,
    casts,
    view_chains,
    reductions,
    gathers_and_pads,
    joins,
    odd_outputs
);

/// Sizes on both sides of the widths of vectors and tiles.
const SIZES: [usize; 12] = [1, 2, 3, 4, 7, 15, 16, 17, 33, 64, 130, 1100];

fn shape(net: &Net, rank: usize) -> Vec<usize> {
    loop {
        let shape: Vec<usize> = (0..rank).map(|_| net.pick(&SIZES)).collect();
        if shape.iter().product::<usize>() < 20_000 {
            return shape;
        }
    }
}

fn shuffled(net: &Net, x: &Value) -> Result<Value> {
    let mut order = x.all_axes();
    net.rng.borrow_mut().shuffle(&mut order);
    x.permute(&order)
}

/// Ordinary numbers, then the special ones.
fn samples(net: &Net, dtype: DType) -> Value {
    let special = [0.0, 1.0, -1.0, 0.5, -0.5, 2.5, -1.5, 1e-8, 60.0, -60.0, f64::INFINITY, f64::NEG_INFINITY, f64::NAN];
    let ordinary = net.uniform(DType::F64, &[200], -6.0, 6.0);
    let element = |index: usize| if index < 200 { ordinary.get(index).as_f64() } else { special[index - 200] };
    net.fed(Tensor::from_fn(dtype, &[200 + special.len()], element).unwrap())
}

fn unary_operations(subjects: &[Subject]) {
    use UnaryOp::*;
    let ops = [
        Neg,
        Abs,
        Sign,
        Floor,
        Ceil,
        Trunc,
        RoundHalfEven,
        RoundHalfAway,
        Sqrt,
        Cbrt,
        Exp,
        Expm1,
        Log,
        Log1p,
        Sin,
        Cos,
        Tan,
        Asin,
        Acos,
        Atan,
        Sinh,
        Cosh,
        Asinh,
        Acosh,
        Atanh,
        Erf,
        ErfInv,
        LogGamma,
    ];
    let activations = [
        Activation::RELU,
        Activation::LeakyRelu { slope: 0.25 },
        Activation::Sigmoid,
        Activation::Tanh,
        Activation::SILU,
        Activation::Swish { slope: 1.702 },
        Activation::HardSwish,
        Activation::Gelu,
        Activation::GeluTanh,
    ];
    for dtype in [DType::F32, DType::F64] {
        check(subjects, 1, |net| {
            let x = samples(net, dtype);
            let finite = net.fed(net.uniform(dtype, &[300], -30.0, 30.0));
            let angles = net.fed(net.uniform(dtype, &[500], -5000.0, 5000.0));
            let functions = ops.iter().map(|&op| x.unary(op)).chain(activations.iter().map(|&a| finite.activate(a)));
            let powers = [2.0, 3.0, 0.5, -0.5, -1.0, -0.75, 5.0].map(|exponent| finite.pow(exponent));
            functions.chain(powers).chain([angles.unary(Sin), angles.unary(Cos), finite.abs()?.unary(Gamma)]).collect()
        });
    }
}

fn binary_operations(subjects: &[Subject]) {
    use BinaryOp::*;
    for dtype in DType::ALL {
        check(subjects, 1, |net| {
            let x = samples(net, dtype);
            let y = samples(net, dtype).slice(0, 190..x.len())?.unsqueeze(1)?;
            let exact = [Add, Sub, Mul, Div, Rem, Max, Min, Equal, NotEqual, Less, LessEqual];
            let floats = [Pow, Atan2, Hypot, PRelu].into_iter().filter(|_| matches!(dtype, DType::F32 | DType::F64));
            let results = exact.into_iter().chain(floats).map(|op| x.binary(op, &y));
            results.chain([x.keep_where(&y.less(&x)?, &y), x.neg(), x.abs()]).collect()
        });
    }
}

fn casts(subjects: &[Subject]) {
    check(subjects, 1, |net| {
        let sources = DType::ALL.map(|dtype| net.fed(net.uniform(dtype, &[70], -300.0, 300.0)));
        let results = sources.iter().flat_map(|x| DType::ALL.map(|dtype| x.cast(dtype)));
        results.chain([sources[0].cast(DType::F16)?.cast(DType::F32)?.sub(&sources[0])]).collect()
    });
}

fn random_view(net: &Net, x: &Value) -> Result<Value> {
    let axis = net.between(0, x.rank() - 1);
    let size = x.shape()[axis];
    match net.between(0, 6) {
        0 => shuffled(net, x),
        1 => x.flip(axis),
        2 => {
            let start = net.between(0, size - 1) / 2;
            let step = net.between(1, 2);
            x.slice_by(axis, start, (size - start).div_ceil(step), step as isize)
        }
        3 if x.rank() > 1 => x.merge_axes(axis.max(1) - 1..axis.max(1) + 1),
        4 if size.is_multiple_of(2) => x.reshape_axes(axis..axis + 1, &net.pick(&[[2, size / 2], [size / 2, 2]])),
        5 if x.len() < 5000 => x.repeat(axis, 2),
        6 if x.len() < 5000 => x.tile(axis, 3),
        _ => Ok(x.clone()),
    }
}

fn view_chains(subjects: &[Subject]) {
    check(subjects, 150, |net| {
        let mut x = net.input(&shape(net, net.between(1, 4)));
        for _ in 0..net.between(1, 6) {
            x = random_view(net, &x)?;
            let spread: Vec<usize> = x.shape().iter().map(|&size| net.pick(&[1, size])).collect();
            x = match net.between(0, 4) {
                0 => x.add(net.input(&spread))?,
                1 => x.mul(net.weights(&spread))?,
                2 => x.mul(x.sigmoid()?)?,
                3 => x.sub(x.flip(0)?)?,
                _ => x,
            };
        }
        Ok(vec![x])
    });
}

fn reductions(subjects: &[Subject]) {
    use ReduceOp::*;
    check(subjects, 200, |net| {
        let dtype = net.pick(&[DType::F32, DType::F32, DType::F32, DType::F64, DType::I32]);
        let op = net.pick(&[Sum, Mean, Max, Min, ArgMax, ArgMin, Product]);
        let (low, high) = if op == Product { (0.999, 1.001) } else { (-9.0, 11.0) };
        let x = shuffled(net, &net.fed(net.uniform(dtype, &shape(net, net.between(1, 4)), low, high)))?;
        let mut axes = x.all_axes();
        net.rng.borrow_mut().shuffle(&mut axes);
        axes.truncate(net.between(1, x.rank()));
        let x = match (op, net.between(0, 2)) {
            (Max | Min | ArgMax | ArgMin, 0) => x.floor()?.replace_where(&x.greater(10.9)?, f64::NAN)?,
            (Sum | Mean, 0) => x.square()?,
            _ => x,
        };
        Ok(vec![x.reduce(op, &axes, net.pick(&[true, false]))?])
    });
}

fn gathers_and_pads(subjects: &[Subject]) {
    check(subjects, 60, |net| {
        let dtype = net.pick(&[DType::F32, DType::F32, DType::F16, DType::I64, DType::U8]);
        let x = shuffled(net, &net.fed(net.uniform(dtype, &shape(net, 3), 0.0, 99.0)))?;
        let axis = net.between(0, 2);
        let indices = |shape: &[usize]| net.fed(net.uniform(DType::F32, shape, -2.0, x.shape()[axis] as f64 + 2.0));
        let widths: Vec<_> =
            x.shape().iter().map(|_| (net.between(0, 2) as i64, net.between(0, 2) as i64 - 1)).collect();
        let mode = net.pick(&[PadMode::Constant(7.into()), PadMode::Edge, PadMode::Reflect, PadMode::Wrap]);
        Ok(vec![x.take(axis, &indices(&[2, 3]))?, x.gather(&[(axis, &indices(x.shape()))])?, x.pad(&widths, mode)?])
    });
}

fn joins(subjects: &[Subject]) {
    check(subjects, 40, |net| {
        let dtype = net.pick(&[DType::F32, DType::F32, DType::I32, DType::F16]);
        let x = shuffled(net, &net.fed(net.uniform(dtype, &shape(net, 3), -9.0, 9.0)))?;
        let axis = net.between(0, 2);
        let shared = x.abs()?;
        let inner = Value::concat(&[x.neg()?, x.full_like(3)?, shared.clone()], axis)?;
        let outer = Value::concat(&[x.flip(0)?, inner, shared.clone(), shared.clone()], axis)?;
        Ok(vec![outer.add(1)?, Value::stack(&[x.add(2)?, shared], net.between(0, 3))?])
    });
}

fn odd_outputs(subjects: &[Subject]) {
    check(subjects, 1, |net| {
        let x = net.input(&[3, 5]);
        let _unused = net.input(&[2]);
        let y = x.exp()?;
        Ok(vec![
            x.clone(),
            y.clone(),
            y.clone(),
            y.neg()?,
            net.weights(&[4]).exp()?,
            x.slice(0, 0..0)?,
            x.full_like(2)?,
        ])
    });
}
