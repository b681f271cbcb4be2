//! Sorts, scatters, running sums, suppression and region pooling.

use mxpred::graph::{DType, Nms, RegionMode, ScatterOp, Value};

use crate::harness::{Net, Subject, assert_close, check, optimized};

on_every_backend!(sorts, scatters, running_sums, suppression, box_selection, regions);

const WIDE: [DType; 4] = [DType::F32, DType::F32, DType::F64, DType::I64];

fn sorts(subjects: &[Subject]) {
    check(subjects, 60, |net| {
        let len = net.pick(&[1, 2, 33, 1000, 5000]);
        let x = net.fed(net.uniform(net.pick(&WIDE), &[len, net.between(1, 3)], -20.0, 20.0));
        let x = if net.pick(&[true, false]) { x.ceil()?.replace_where(&x.greater(19)?, f64::NAN)? } else { x };
        Ok(vec![x.argsort(0, net.pick(&[true, false]), net.pick(&[1, len.div_ceil(20), len.div_ceil(3), len]))?])
    });
}

fn scatters(subjects: &[Subject]) {
    use ScatterOp::*;
    check(subjects, 20, |net| {
        let dtype = net.pick(&WIDE);
        let op = net.pick(&[Replace, Add, Mul, Max, Min]);
        let [base, updates] = [[40, 9], [60, 5]].map(|shape| net.fed(net.uniform(dtype, &shape, -3.0, 3.0)));
        let rows = net.fed(net.uniform(DType::I32, &[60, net.pick(&[1, 5])], -5.0, 45.0));
        Ok(vec![base.scatter(&[(0, &rows)], &updates, op)?])
    });
}

#[test]
fn whole_slices_are_replaced_as_their_elements_would_be() {
    for seed in 0..20 {
        let net = Net::new(seed);
        let dtype = net.pick(&[DType::F32, DType::F16, DType::I32, DType::Bool]);
        let axis = net.between(0, 2);
        let mut shape = [5, 4, 6];
        let base = net.fed(net.uniform(dtype, &shape, -3.0, 3.0));
        shape[axis] = net.between(1, 9);
        let updates = net.fed(net.uniform(dtype, &shape, -3.0, 3.0));
        let slices = net.fed(net.uniform(DType::I64, &[shape[axis]], -2.0, 8.0)).along(axis, 3).unwrap();
        let elements = slices.add(net.fed(net.uniform(DType::I64, &shape, 0.0, 0.0))).unwrap();
        let both =
            [slices, elements].map(|index| base.scatter(&[(axis, &index)], &updates, ScatterOp::Replace).unwrap());
        let (graph, inputs) = net.finish(&both);
        assert!(graph.nodes.iter().any(|node| node.op.name() == "scatter" && node.len() <= 6));
        let results = Subject::cpus()[0].run(&optimized(graph), &inputs).unwrap();
        assert_close(&results[0], &results[1], &format!("seed {seed}"));
    }
}

fn running_sums(subjects: &[Subject]) {
    check(subjects, 12, |net| {
        let x = net.fed(net.uniform(net.pick(&WIDE), &[3, net.pick(&[1, 50, 700]), net.pick(&[1, 5])], -2.0, 3.0));
        Ok(vec![x.cumulative_sum(net.between(0, 2))?])
    });
}

fn suppression(subjects: &[Subject]) {
    check(subjects, 12, |net| {
        let batch = net.between(1, 3);
        let len = net.pick(&[1, 17, 200, 1500]);
        // Whole coordinates make every overlap exact, so that no box is on the edge by rounding.
        let whole = |shape: &[usize], low, high| net.fed(net.uniform(DType::F32, shape, low, high)).floor();
        let corner = whole(&[batch, len, 2], 0.0, 40.0)?;
        let boxes = Value::concat(&[corner.clone(), corner.add(whole(&[batch, len, 2], -1.0, 16.0)?)?], 2)?;
        let rule = Nms { threshold: net.pick(&[0.25, 0.5]), inclusive: net.pick(&[true, false]) };
        Ok(vec![boxes.suppress_overlaps(&whole(&[batch, len], -1.0, 3.0)?, rule, net.pick(&[5, len, len + 3]))?])
    });
}

fn box_selection(subjects: &[Subject]) {
    check(subjects, 40, |net| {
        let batch = net.between(1, 2);
        let len = net.pick(&[0, 1, 33, 400, 2500]);
        let whole = |shape: &[usize], low, high| net.fed(net.uniform(DType::F32, shape, low, high)).floor();
        let corner = whole(&[batch, len, 2], 0.0, net.pick(&[4.0, 40.0]))?;
        let boxes = Value::concat(&[corner.clone(), corner.add(whole(&[batch, len, 2], -1.0, 16.0)?)?], 2)?;
        let boxes = boxes.replace_where(&boxes.equal(13)?, net.pick(&[13.0, f64::NAN, f64::INFINITY]))?;
        // Whole scores have many ties.
        let scores = whole(&[batch, net.pick(&[1, 3]), len], -50.0, 50.0)?;
        let scores = scores.replace_where(&scores.equal(7)?, f64::NAN)?;
        // As a detector's head leaves them: behind each box's coordinates.
        let classes = net.pick(&[2, 19]);
        let scores_by_box = whole(&[batch, len, 4 + classes], -50.0, 50.0)?.slice(2, 4..4 + classes)?.transposed()?;
        let scores = net.pick(&[&scores, &scores_by_box]).clone();
        let least = net.builder.full(DType::F32, &[1], net.pick(&[-45.0, 20.0, 48.0, 60.0]))?;
        let rule = Nms { threshold: net.pick(&[0.0, 0.25, 0.5]), inclusive: false };
        Ok(vec![boxes.select_boxes(
            &scores,
            net.pick(&[None, Some(&least), Some(&least)]),
            rule,
            net.pick(&[0, 3, 40, len]),
        )?])
    });
}

fn regions(subjects: &[Subject]) {
    use RegionMode::*;
    check(subjects, 24, |net| {
        let images = net.input(&[2, net.pick(&[1, 16, 37, 64, 150]), 9, 11]);
        // Quarters are exact in every order of summation.
        let field = |low, high| net.fed(net.uniform(DType::F32, &[30], low * 4.0, high * 4.0)).floor()?.div(4.0);
        let image = field(-0.5, 2.5)?;
        let start = field(-2.0, 10.0)?;
        let step = field(-1.0, 2.0)?;
        let count = field(0.0, 5.0)?;
        let shear = step.mul(net.pick(&[0.0, 1.0]))?;
        let fields =
            [&image, &start, &start.flip(0)?, &step, &shear.flip(0)?, &shear.neg()?, &step, &count, &count.flip(0)?];
        Ok(vec![images.pool_regions(net.pick(&[Max, Mean, BilinearMean, BilinearMean, BilinearMax]), fields)?])
    });
}
