//! `com.microsoft` and `ai.onnx.ml`, beyond the answers that cases.txt records.

use mxpred::DType::F32;
use mxpred::ErrorCode::{InvalidModel, RunFailed, Unsupported};

use crate::writer::{Onnx, tensor_header};
use crate::{assert_fails, assert_outputs, outputs, predictor};

fn step_count(nodes: &str) -> usize {
    predictor(&Onnx::new(17).graph(nodes)).unwrap().build().unwrap().steps().unwrap().len()
}

#[test]
fn fused_operators_stay_fused() {
    let conv = "y=com.microsoft.FusedConv f32(1,4,1,1) !f32(4,4,1,1) !f32(4) f32(1,4,1,1) activation='Relu'";
    assert_eq!(step_count(conv), 1);
    assert_eq!(step_count("a=MatMul f32(1,5,8) !f32(8,8); y=com.microsoft.BiasGelu a !f32(8)"), 1);
    // The product with its bias and residual, and the normalisation.
    let skip =
        "a=MatMul f32(1,5,8) !f32(8,8); y=com.microsoft.SkipLayerNormalization a f32(1,5,8) !f32(8) !f32(8) !f32(8)";
    assert_eq!(step_count(skip), 2);
    // The projection, the mask and the attention.
    assert_eq!(step_count("y=com.microsoft.Attention f32(2,5,8) !f32(8,24) !f32(24) i32(2,5) num_heads=2"), 3);
}

#[test]
fn lengths_and_positions_beyond_their_tables_fail_the_run() {
    let step = |last: i32, rows: usize| {
        Onnx::new(17).graph(&format!(
            "y=com.microsoft.GroupQueryAttention f32(1,1,6) _ _ f32(1,1,2,2) f32(1,1,2,2) i32(1)[{last}] !i32()[3]
             !f32({rows},1) !f32({rows},1) num_heads=1 kv_num_heads=1 do_rotary=1"
        ))
    };
    outputs(&step(2, 3)).unwrap();
    assert_fails(outputs(&step(3, 9)), RunFailed, &["seqlens_k"]);
    assert_fails(outputs(&step(-1, 9)), RunFailed, &["GroupQueryAttention 'y'"]);
    assert_fails(outputs(&step(2, 2)), RunFailed, &["a position is out of range"]);
}

/// A tree of one split, with `more` attributes.
fn stump(input: &str, more: &str) -> String {
    format!(
        "y=ai.onnx.ml.TreeEnsembleRegressor {input} nodes_modes=['BRANCH_LEQ','LEAF','LEAF'] nodes_treeids=[0,0,0]
         nodes_nodeids=[0,1,2] nodes_featureids=[1,0,0] nodes_truenodeids=[1,0,0] nodes_values=[0.0,0.0,0.0]
         target_treeids=[0,0] target_nodeids=[1,2] target_ids=[0,0] {more}"
    )
}

#[test]
fn faults_in_a_tree_are_named() {
    for (input, next, phrase) in [
        ("f32(1,2)", "[0,0,0]", "cycle"),
        ("f32(1,2)", "[7,0,0]", "no node 7"),
        ("f32(1,2)", "[2]", "'nodes_falsenodeids' has 1 entries"),
        ("f32(1,1)", "[2,0,0]", "read 2 features"),
    ] {
        let nodes = stump(input, &format!("target_weights=[1.0,2.0] nodes_falsenodeids={next}"));
        assert_fails(outputs(&Onnx::new(17).graph(&nodes)), InvalidModel, &[phrase]);
    }
}

#[test]
fn a_tree_has_the_same_tables_for_every_batch_size() {
    use mxpred::import::{self, Request};
    let nodes = stump("x", "target_weights=[1.0,2.0] nodes_falsenodeids=[2,0,0]");
    let model = import::load(None, &Onnx::new(17).input("x", F32, "n,2").graph(&nodes).bytes()).unwrap();
    let lowerer = model.open(&Request::default()).unwrap().lowerer;
    let branch_table = |batch: usize| {
        let graph = lowerer.clone().first_stage(&[&[batch, 2]]).unwrap().graph;
        graph.nodes.iter().filter_map(|node| node.constant()).find(|table| table.shape() == [3, 4]).unwrap().clone()
    };
    let tables = [1, 5].map(branch_table);
    assert_eq!(tables[0].bytes().as_ptr(), tables[1].bytes().as_ptr());
}

#[test]
fn each_call_of_a_function_brings_its_own_tables() {
    let model = Onnx::new(18)
        .function("Tree", "x", "", &stump("x", "target_weights=@weights nodes_falsenodeids=[2,0,0]"))
        .graph("a=local.Tree f32(1,2) weights=[1.0,1.0]; b=local.Tree f32(1,2) weights=[4.0,4.0]; y=Add a b");
    assert_outputs(outputs(&model), "f32(1,1)[5]");
}

#[test]
fn string_labels_are_positions_and_can_only_be_moved() {
    let picking = |last: &str| {
        Onnx::new(17)
            .field(5, tensor_header("classes", 8, &[3]).each(6, ["10", "20", "30"]))
            .graph(&format!("a=ai.onnx.ml.ArrayFeatureExtractor classes i64(2)[2,0]; b=Reshape a [-1]; {last}"))
    };
    assert_outputs(outputs(&picking("y=Cast b to=8")), "[2,0]");
    assert_fails(outputs(&picking("y=Cast b to=7")), Unsupported, &["Cast on strings"]);
    assert_fails(outputs(&picking("y=Equal b b")), Unsupported, &["Equal on strings"]);
}
