//! Optimised plans against the reference on the graph as it was lowered. `MXPRED_TEST_GRAPHS` sets how many.

use std::fs;
use std::path::Path;

use crate::generator::Network;
use crate::harness::{Subject, assert_close, optimized};
use crate::support::{lower, params, run};

fn networks() -> impl Iterator<Item = (u64, Network)> {
    let count = std::env::var("MXPRED_TEST_GRAPHS").map_or(200, |count| count.parse().unwrap());
    (0..count).map(|seed| (seed, Network::random(seed)))
}

fn agree_with_the_reference(subjects: &[Subject]) {
    for (seed, network) in networks() {
        let graph = lower(&network.symbol(), &params(&network.weights), &network.inputs).unwrap();
        let expected = run(&Subject::reference(), &graph, &network.inputs).unwrap();
        let graph = optimized(graph);
        for subject in subjects {
            let place = format!("seed {seed} on {:?} {:?}", subject.device, subject.options.cpu_isa);
            let outputs = run(subject, &graph, &network.inputs).unwrap_or_else(|error| panic!("{place}: {error}"));
            for (actual, expected) in outputs.iter().zip(&expected) {
                assert_close(actual, expected, &place);
            }
        }
    }
}

on_every_backend!(agree_with_the_reference);

#[test]
#[ignore = "writes the files that tools/mxnet_oracle/graphs.py reads"]
fn write_the_graphs() {
    for (seed, network) in networks() {
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("random-graphs/{seed:05}"));
        fs::create_dir_all(&folder).unwrap();
        fs::write(folder.join("symbol.json"), network.symbol().to_string()).unwrap();
        fs::write(folder.join("weights.params"), params(&network.weights)).unwrap();
        fs::write(folder.join("inputs.params"), params(&network.inputs)).unwrap();
    }
}
