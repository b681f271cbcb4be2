//! Shapes that the caller does not give, the choice of outputs, and what MXNet cannot run on a CPU to be recorded.

use mxpred::ErrorCode::{InvalidArgument, InvalidModel};
use mxpred::graph::{DType, Graph, Tensor};
use mxpred::import::{self, Request};

use crate::support::*;

fn data(shape: &[usize]) -> [(&'static str, Tensor); 1] {
    [("data", counting(DType::F32, shape))]
}

fn inputs(graph: &Graph) -> Vec<(&str, &[usize])> {
    graph.inputs.iter().map(|input| (&*input.port.name, &*input.port.shape)).collect()
}

#[test]
fn shapes_travel_backwards_to_unlisted_inputs() {
    let cases: [(&str, &[usize]); 9] = [
        ("y = relu(other)", &[2, 6]),
        ("y = transpose(other)", &[6, 2]),
        ("y = SwapAxis(other) dim1=0 dim2=1", &[6, 2]),
        ("y = FullyConnected(other, w) num_hidden=6 no_bias=True flatten=False", &[2, 4]),
        ("parts = SliceChannel(other) num_outputs=3\n y = tanh(parts:2)", &[2, 18]),
        ("y = SliceChannel(other) num_outputs=3 axis=0 squeeze_axis=1", &[3, 2, 6]),
        ("y = stack(other, other) axis=0", &[6]),
        ("other = null() __shape__=(0,3)\n y = Concat(other, other) dim=1", &[2, 3]),
        ("other = null() __shape__=(0,4)\n y = Reshape(other) shape=(2,6)", &[3, 4]),
    ];
    let weights = params(&[("w", counting(DType::F32, &[6, 4]))]);
    for (lines, shape) in cases {
        let graph = lower(&symbol(&format!("{lines}\n sum = elemwise_add(y, data)"), &[]), &weights, &data(&[2, 6]));
        assert_eq!(inputs(&graph.unwrap())[1], ("other", shape), "{lines}");
    }
}

#[test]
fn shapes_reach_picked_labels_and_reshaped_states() {
    let picked = lower(&symbol("y = pick(data, label)", &[]), &[], &data(&[2, 6])).unwrap();
    assert_eq!(inputs(&picked)[1], ("label", &[2][..]));
    let lines = "state = _zeros() shape=(0,4)\n step = Reshape(state) shape=(0,1,4)\n y = Concat(step, data) dim=1";
    assert_eq!(lower(&symbol(lines, &[]), &[], &data(&[2, 3, 4])).unwrap().outputs[0].port.shape, [2, 4, 4]);
}

#[test]
fn rare_forms_follow_mxnet() {
    let cases: [(&str, Tensor, &[f32]); 7] = [
        ("argmax(data) axis=0", floats(&[4], &[1.0, f32::NAN, 3.0, f32::NAN]), &[1.0]),
        ("argmin(data) axis=0", floats(&[3], &[1.0, f32::NAN, 0.0]), &[1.0]),
        ("SoftmaxOutput(data, label)", floats(&[2], &[3.0, 3.0]), &[0.5, 0.5]),
        ("Pad(data) mode=edge pad_width=(0,0,0,0,0,0,-1,1)", counting(DType::F32, &[1, 1, 1, 3]), &[2.0, 3.0, 3.0]),
        ("_contrib_BilinearResize2D(data) scale_width=3 height=1 width=2", floats(&[1, 1, 1, 1], &[7.0]), &[7.0, 7.0]),
        ("_contrib_quadratic(data) a=0.5 b=1", floats(&[1], &[5.0]).cast(DType::I32).unwrap(), &[17.0]),
        ("_PlusScalar(data) scalar=2 scalar_on_left=False", floats(&[1], &[1.0]), &[3.0]),
    ];
    for (layer, data, expected) in cases {
        assert_eq!(
            predict(&symbol(&format!("y = {layer}"), &[]), &[], &[("data", data)]).unwrap(),
            expected,
            "{layer}"
        );
    }
}

#[test]
fn later_layers_settle_the_shapes_of_constants() {
    let sum =
        |layer: &str| predict(&symbol(&format!("c = {layer}\n y = elemwise_add(c, data)"), &[]), &[], &data(&[3]));
    assert_eq!(sum("_ones() shape=(0,)").unwrap(), [2.0, 3.0, 4.0]);
    assert_eq!(sum("_arange() start=10 step=10 infer_range=True").unwrap(), [11.0, 22.0, 33.0]);
    assert_refused(lower(&symbol("state = _zeros() shape=(0,4)", &[]), &[], &data(&[3])), InvalidModel, &["\"state\""]);
}

#[test]
fn labels_are_inputs_where_they_can_be_and_are_never_needed() {
    let lowered = |lines: &str| lower(&symbol(lines, &[]), &[], &data(&[2, 3, 4])).unwrap();
    assert_eq!(inputs(&lowered("y = SoftmaxOutput(data, label) multi_output=True"))[1], ("label", &[2, 4][..]));
    assert_eq!(inputs(&lowered("y = LinearRegressionOutput(data, label)"))[1], ("label", &[2, 3, 4][..]));
    assert_eq!(inputs(&lowered("y = CTCLoss(data, label)"))[1], ("label", &[3, 1][..]));
    assert_eq!(inputs(&lowered("target = Custom(label)\n y = SoftmaxOutput(data, target)")).len(), 1);
}

#[test]
fn the_callers_shape_beats_the_declared_one() {
    let text = symbol("data = null() __shape__=(32,0) __dtype__=4\n y = relu(data)", &[]);
    assert_eq!(inputs(&lower(&text, &[], &data(&[2, 3])).unwrap()), [("data", &[2, 3][..])]);
    let declared = &import::load(Some(text.to_string().as_bytes()), &[]).unwrap().summary().inputs[0];
    assert_eq!((declared.dtype, &declared.shape), (Some(DType::I32), &Some(vec![Some(32), None])));
}

#[test]
fn outputs_are_chosen_by_layer_or_by_full_name() {
    let text = symbol("parts = SliceChannel(data) num_outputs=2\n sum = elemwise_add(parts:0, parts:1)", &[]);
    let model = import::load(Some(text.to_string().as_bytes()), &[]).unwrap();
    let names = |outputs: &[&str], every_layer| {
        let outputs = outputs.iter().map(|&name| name.into()).collect();
        let graph = model.lower(&Request { outputs, every_layer, ..request(&data(&[1, 2])) })?;
        Ok(graph.outputs.into_iter().map(|output| output.port.name).collect::<Vec<_>>())
    };
    assert_eq!(names(&["parts_output1", "sum", "data"], false).unwrap(), ["parts_output1", "sum_output", "data"]);
    assert_eq!(names(&[], true).unwrap(), ["sum_output", "parts_output0", "parts_output1", "sum_output"]);
    assert_refused(names(&["total"], false), InvalidArgument, &["\"total\""]);
}

#[test]
fn a_long_chain_waits_for_its_shape_without_recursion() {
    let length = 50_000;
    let link = |position: usize| format!(r#"{{"op":"negative","name":"n","inputs":[[{position},0]]}}"#);
    let links: Vec<String> = (1..=length).map(link).collect();
    let text = format!(
        r#"{{"heads":[[{},0]],"nodes":[{{"op":"null","name":"data"}},{{"op":"null","name":"other"}},{},
        {{"op":"elemwise_add","name":"sum","inputs":[[0,0],[{},0]]}}]}}"#,
        length + 2,
        links.join(","),
        length + 1
    );
    let lowering = std::thread::Builder::new().stack_size(256 << 10).spawn(move || lower(&text, &[], &data(&[2])));
    assert_eq!(inputs(&lowering.unwrap().join().unwrap().unwrap())[1], ("other", &[2][..]));
}

#[test]
fn convolutions_take_channels_last() {
    let weights = |shape: &[usize]| params(&[("w", counting(DType::F32, shape))]);
    for (operator, shape) in [("Convolution", [3, 2, 2, 2]), ("Deconvolution", [2, 2, 2, 3])] {
        let layer = "kernel=(2,2) num_filter=3 no_bias=True";
        let direct = format!("y = {operator}(data, w) {layer} layout=NHWC");
        let transposed = format!(
            "x = transpose(data) axes=(0,3,1,2)\n k = transpose(w) axes=(0,3,1,2)\n c = {operator}(x, k) {layer}\n \
             y = transpose(c) axes=(0,2,3,1)"
        );
        let [direct, transposed] =
            [direct, transposed].map(|lines| predict(&symbol(&lines, &[]), &weights(&shape), &data(&[1, 3, 4, 2])));
        assert_eq!(direct.unwrap(), transposed.unwrap());
    }
}

#[test]
fn recurrent_layers_take_lengths_and_clip_their_memory() {
    // With these weights a step adds its input to the state.
    let adder = params(&[("p", floats(&[4], &[1.0, 1.0, 0.0, 0.0]))]);
    let text = symbol(
        "y = RNN(data, p, state, lengths) mode=rnn_relu state_size=1 num_layers=1 use_sequence_length=True",
        &[],
    );
    let inputs = [("data", counting(DType::F32, &[3, 2, 1])), ("lengths", floats(&[2], &[3.0, 2.0]))];
    assert_eq!(predict(&text, &adder, &inputs).unwrap(), [1.0, 2.0, 4.0, 6.0, 9.0, 0.0]);

    // With every gate wide open, the memory grows by 1 in each of the three steps.
    let saturated = params(&[("p", floats(&[16], &[50.0; 16]))]);
    let layer = "y = RNN(data, p, state, cell) mode=lstm state_size=1 num_layers=1 state_outputs=True";
    let memory =
        |clip: &str| predict(&symbol(&format!("{layer} {clip}"), &["y:2"]), &saturated, &data(&[3, 1, 1])).unwrap();
    assert_eq!((memory(""), memory("lstm_state_clip_min=-1 lstm_state_clip_max=1.5")), (vec![3.0], vec![1.5]));
}
