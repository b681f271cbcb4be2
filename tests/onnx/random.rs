//! The random operators, by their distributions.

use mxpred::runtime::{Builder, Predictor};

use crate::predictor;
use crate::writer::Onnx;

const DRAWS: usize = 40_000;

fn drawing(nodes: &str) -> Builder {
    predictor(&Onnx::new(17).graph(nodes)).unwrap()
}

fn draw(predictor: &Predictor) -> Vec<f64> {
    predictor.forward().unwrap().output_tensor(0).unwrap().scalars().map(|x| x.as_f64()).collect()
}

fn mean(values: impl Iterator<Item = f64>) -> f64 {
    values.sum::<f64>() / DRAWS as f64
}

#[test]
fn draws_have_their_distributions_and_ignore_their_neighbours() {
    for (nodes, expected_mean, deviation) in [
        ("y=RandomUniform shape=[200,200] low=1.0 high=3.0", 2.0, 0.57735),
        ("y=RandomUniformLike f32(40000)", 0.5, 0.28868),
        ("y=RandomNormal shape=[40000] mean=-1.0 scale=2.0", -1.0, 2.0),
        ("a=RandomNormalLike f32(40000); b=RandomNormalLike a; y=Sub a b", 0.0, std::f64::consts::SQRT_2),
        ("p=Expand 0.2 [40000]; y=Bernoulli p", 0.2, 0.4),
        ("y=Multinomial !f32(1,3)[0,-100,1.0986123] sample_size=40000", 1.5, 0.86603),
    ] {
        let values = draw(&drawing(nodes).seed(1).build().unwrap());
        let scores: Vec<f64> = values.iter().map(|x| (x - expected_mean) / deviation).collect();
        assert_eq!(scores.len(), DRAWS);
        assert!(mean(scores.iter().copied()).abs() < 0.02, "the mean of {nodes}");
        assert!((mean(scores.iter().map(|x| x * x)) - 1.0).abs() < 0.04, "the variance of {nodes}");
        assert!(mean(scores.windows(2).map(|pair| pair[0] * pair[1])).abs() < 0.02, "the neighbours of {nodes}");
    }
}

#[test]
fn runs_and_trips_differ_and_a_seed_repeats_them() {
    let two_runs = |builder: Builder| {
        let built = builder.build().unwrap();
        [draw(&built), draw(&built)]
    };
    let plain = || drawing("y=RandomUniform shape=[4]");
    let seeded = two_runs(plain().seed(7));
    assert_ne!(seeded[0], seeded[1]);
    assert_eq!(seeded, two_runs(plain().seed(7)));
    assert_ne!(seeded, two_runs(plain().seed(8)));
    assert_ne!(two_runs(plain()), two_runs(plain()));
    let own_seed = || drawing("y=RandomUniform shape=[4] seed=3.0");
    assert_eq!(two_runs(own_seed()), two_runs(own_seed()));

    let model = Onnx::new(17).body("body", "i,on", "z=RandomUniform shape=[1]", "on,z").graph("y=Loop 3 _ body=$body");
    let trips = draw(&predictor(&model).unwrap().seed(1).build().unwrap());
    assert!(trips[0] != trips[1] && trips[1] != trips[2]);
}
