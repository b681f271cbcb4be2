//! No back end compiles a graph that would make a kernel leave its buffers.

use mxpred::backend::{self, Device, Options};
use mxpred::graph::{DType, Graph, Instr, Node, Op, PoolKind, Tensor, Window};

use crate::harness::{Net, optimized};

fn network() -> Graph {
    let net = Net::new(0);
    let window = [Window { size: 3, stride: 1, dilation: 1, pad_before: 1, pad_after: 1 }; 2];
    let image = net.input(&[1, 4, 6, 6]).conv(&net.weights(&[5, 4, 3, 3]), &window, 1).unwrap();
    let rows = image.pool(PoolKind::Max, &window, &[6, 6]).unwrap().reshape(&[30, 6]).unwrap();
    let scores = rows.matmul(&net.input(&[6, 7])).unwrap().softmax(1, false).unwrap();
    optimized(net.finish(&[scores.sqrt().unwrap()]).0)
}

fn node<'a>(graph: &'a mut Graph, name: &str) -> &'a mut Node {
    graph.nodes.iter_mut().rfind(|node| node.op.name() == name).unwrap()
}

fn replace_last_instruction(graph: &mut Graph, instr: Instr) {
    let Op::Map(map) = &mut node(graph, "map").op else { unreachable!() };
    map.expr.code.last_mut().unwrap().0 = instr;
}

fn shorten_bias(graph: &mut Graph) {
    let Op::Conv(conv) = &mut node(graph, "conv").op else { unreachable!() };
    conv.epilogue.bias = Some(Tensor::from_slice(&[4], &[0f32; 4]).unwrap());
}

#[test]
fn each_broken_promise_is_named() {
    type Damage = fn(&mut Graph);
    let damages: [(Damage, &str); 14] = [
        (|graph| node(graph, "pool").inputs[0].layout.offset += 1, "leaves its buffer"),
        (|graph| node(graph, "map").inputs[0].layout.strides[0] = -1, "leaves its buffer"),
        (|graph| node(graph, "map").inputs[0].layout.strides[0] = isize::MAX, "leaves its buffer"),
        (|graph| node(graph, "conv").inputs[0].node = graph.nodes.len() - 1, "does not come before it"),
        (|graph| node(graph, "pool").retire(), "which nothing sets"),
        (|graph| node(graph, "pool").inputs[0].layout.strides[2] = 0, "is not dense"),
        (|graph| node(graph, "pool").dtype = DType::F16, "its result is"),
        (|graph| node(graph, "conv").shape[1] += 1, "its result is"),
        (|graph| node(graph, "matmul").inputs[1].layout.shape[0] -= 1, "operand 1 is"),
        (|graph| node(graph, "softmax").inputs.clear(), "0 operands"),
        (shorten_bias, "its epilogue"),
        (|graph| replace_last_instruction(graph, Instr::Load(9)), "instruction"),
        (|graph| replace_last_instruction(graph, Instr::Gather { input: 0, offset: 0 }), "instruction"),
        (|graph| graph.outputs[0].port.shape[0] += 1, "output 'output'"),
    ];
    network().verify().unwrap();
    for (damage, message) in damages {
        let mut graph = network();
        damage(&mut graph);
        for device in [Device::Reference, Device::Cpu] {
            let error = backend::open(device, &Options::default()).unwrap().compile(&graph).err().expect(message);
            assert!(error.to_string().contains(message), "{error} lacks {message:?}");
        }
    }
}
