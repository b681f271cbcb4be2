//! Decoders: one plan for a range of cache lengths, caches that grow in place, and standing links.
//!
//! A predictor that was created for a step's very shapes has a plan of its own for them, and is the oracle.

use mxpred::DType::{self, Bool, F16, F32, I32, I64};
use mxpred::ErrorCode::{InvalidArgument, InvalidModel, RunFailed};
use mxpred::runtime::{Device, Precision, Predictor, Run, Tensor, TensorRef, available_isas};

use crate::writer::{Onnx, message};
use crate::{agree, assert_fails, predictor};

const CACHES: [&str; 2] = ["past_k", "past_v"];
const HEADS: usize = 4;
const KEY_HEADS: usize = 2;

/// The inputs of one attention layer. `q`, `k` and `v` are `[batch, new, heads * depth]`.
fn layer(opset: i64, dtype: DType, depth: usize) -> Onnx {
    let cache = format!("batch,{KEY_HEADS},past,{depth}");
    let model = Onnx::new(opset).input("q", dtype, &format!("batch,new,{}", HEADS * depth));
    let model = ["k", "v"]
        .iter()
        .fold(model, |model, name| model.input(name, dtype, &format!("batch,new,{}", KEY_HEADS * depth)));
    model.input("mask", I64, "batch,total").input("past_k", dtype, &cache).input("past_v", dtype, &cache)
}

/// The outputs are the last node's `y`, and then the caches.
fn with_caches(model: Onnx, nodes: &str) -> Onnx {
    ["keys", "values"].iter().fold(model.graph(nodes), |model, name| model.field(12, message().bytes(1, name)))
}

/// Splits the heads, appends, and repeats the key heads, as PyTorch exports that.
fn spelled_heads(depth: usize) -> String {
    let split =
        |name: &str| format!("{name}4=Reshape {name} [0,0,-1,{depth}]; {name}h=Transpose {name}4 perm=[0,2,1,3]");
    let repeat = |name: &str| {
        format!("{name}5=Unsqueeze {name} [2]; {name}e=Expand {name}5 wide; {name}r=Reshape {name}e merged")
    };
    format!(
        "{}; {}; {}; keys=Concat past_k kh axis=2; values=Concat past_v vh axis=-2; \
         shape=Shape keys; batch=Slice shape [0] [1]; total=Slice shape [2] [3]; \
         stated=Concat batch [{KEY_HEADS},2] total [-1] axis=0; kept=Equal stated -1; wide=Where kept 1 stated; \
         merged=Concat batch [{HEADS}] total [{depth}] axis=0; {}; {}; \
         before=Shape past_k; past=Gather before 2; count=Squeeze total; \
         turned=Transpose keysr perm=[0,1,3,2]; products=MatMul qh turned",
        split("q"),
        split("k"),
        split("v"),
        repeat("keys"),
        repeat("values"),
    )
}

/// Ways to give `scores` from `products`.
const MASKINGS: [&str; 4] = [
    // Comparing positions.
    "at=Range 0 count 1; own=Range past count 1; column=Unsqueeze own [1]; causal=LessOrEqual at column; \
     row=Unsqueeze mask [1,2]; on=Greater row 0; both=And causal on; bias=Where both 0.0 -3.4e38; \
     scaled=Mul products 0.25; scores=Add scaled bias",
    // A window that moves over a stored triangle, as in GPT-2.
    "first=Unsqueeze past [0]; ones=ConstantOfShape [1100,1100] value=bool(1)[1]; triangle=Trilu ones upper=0; \
     rows=Slice triangle first total [0]; causal=Slice rows [0] total [1]; scores=Where causal products -3.4e38",
    // Indexing the mask, and a bias that counts its ones.
    "at=Range 0 count 1; seen=Gather mask at axis=1; sums=CumSum seen 1; last=Slice sums [-1] [99999] [1]; \
     back=Sub sums last; real=Cast back to=1; slope=Mul real 0.1; bias=Unsqueeze slope [1,2]; scores=Add products bias",
    // Assigning to a slice.
    "at=Range 0 count 1; tuples=Unsqueeze at [1]; zeros=ConstantOfShape total; first=Gather mask 0; \
     real=Cast first to=1; bias=ScatterND zeros tuples real; scores=Add products bias",
];

fn spelled(depth: usize, masking: &str) -> Onnx {
    let nodes = format!("{}; {masking}; weights=Softmax scores; y=MatMul weights valuesr", spelled_heads(depth));
    with_caches(layer(17, F32, depth), &nodes)
}

fn grouped(dtype: DType, attributes: &str) -> Onnx {
    let table = if dtype == F16 { "!f16(300,8)" } else { "!f32(300,8)" };
    layer(17, dtype, 16).graph(&format!(
        "ones=ReduceSum mask [1] keepdims=0; last=Sub ones 1; ends=Cast last to=6; \
         shape=Shape mask; count=Gather shape 1; total=Cast count to=6; \
         y,keys,values=com.microsoft.GroupQueryAttention q k v past_k past_v ends total {table} {table} \
         num_heads={HEADS} kv_num_heads={KEY_HEADS} do_rotary=1 {attributes}"
    ))
}

/// A predictor whose caches are linked, and the values that they should have.
struct Conversation {
    predictor: Predictor,
    caches: Vec<Tensor>,
    rng: fastrand::Rng,
    /// The place of a key that the last sample's mask hides.
    hidden: Option<usize>,
}

impl Conversation {
    fn new(model: &Onnx) -> Self {
        Self::linking(predictor(model).unwrap().threads(3).build().unwrap())
    }

    fn linking(predictor: Predictor) -> Self {
        for (index, name) in CACHES.iter().enumerate() {
            predictor.link_state(name, index + 1).unwrap();
        }
        Self::going_on(predictor)
    }

    fn going_on(predictor: Predictor) -> Self {
        let empty =
            |name| predictor.input_port(name).map(|port| Tensor::from_bytes(port.dtype, &port.shape, &[]).unwrap());
        let caches = CACHES.map(|name| empty(name).unwrap()).into();
        Self { predictor, caches, rng: fastrand::Rng::with_seed(5), hidden: None }
    }

    fn random(&mut self, name: &str, shape: &[usize]) -> Tensor {
        Tensor::from_fn(self.predictor.input_port(name).unwrap().dtype, shape, |_| self.rng.f64() - 0.5).unwrap()
    }

    fn start_from(&mut self, batch: usize, length: usize) {
        let shape = [batch, KEY_HEADS, length, self.caches[0].shape()[3]];
        self.caches = CACHES.map(|name| self.random(name, &shape)).into();
        for (name, cache) in CACHES.iter().zip(&self.caches) {
            set(&self.predictor, name, cache);
        }
    }

    /// Sets the inputs of a step, and gives them together with the caches.
    fn prepare(&mut self, new: usize) -> Vec<(&'static str, Tensor)> {
        let [batch, _, past, depth] = self.caches[0].shape().try_into().unwrap();
        let total = past + new;
        let hidden = self.hidden.map(|place| (batch - 1) * total + place);
        let mask = Tensor::from_fn(I64, &[batch, total], |at| i64::from(Some(at) != hidden)).unwrap();
        let mut inputs = vec![("mask", mask)];
        inputs.retain(|(name, _)| self.predictor.input_port(name).is_ok());
        for (name, heads) in [("q", HEADS), ("k", KEY_HEADS), ("v", KEY_HEADS)] {
            inputs.push((name, self.random(name, &[batch, new, heads * depth])));
        }
        for (name, tensor) in &inputs {
            set(&self.predictor, name, tensor);
        }
        inputs.extend(CACHES.into_iter().zip(self.caches.clone()));
        inputs
    }

    /// Holds a step to the oracle. Gives its run and its kernels.
    #[track_caller]
    fn step(&mut self, new: usize) -> (Run, Vec<String>) {
        let inputs = self.prepare(new);
        let shapes: Vec<_> = inputs.iter().map(|(name, tensor)| (*name, tensor.shape())).collect();
        let oracle = self.predictor.reshape(&shapes).unwrap();
        for (name, tensor) in &inputs {
            set(&oracle, name, tensor);
        }
        let expected = outputs(&oracle.forward().unwrap());
        let kernels = self.predictor.steps().unwrap().into_iter().map(|step| step.kernel).collect();
        let run = self.predictor.forward().unwrap();
        assert_eq!(run.output_shape(1).unwrap(), expected[1].shape());
        assert!(is_close(&outputs(&run), &expected), "{new} tokens after {:?}", self.caches[0]);
        run.wait().unwrap();
        self.caches = outputs(&run).split_off(1);
        (run, kernels)
    }

    /// A step that must append in place, and attend in one kernel if `fuses`.
    #[track_caller]
    fn ranged_step(&mut self, new: usize, fuses: bool) -> Run {
        let (run, kernels) = self.step(new);
        let count = |name: &str| kernels.iter().filter(|kernel| kernel.starts_with(name)).count();
        // A GPU writes both caches in one launch, where they are ready together.
        let is_joined = kernels.iter().any(|kernel| kernel.contains("append") && kernel.ends_with("joined"));
        assert!(is_joined || count("append") == 2, "{kernels:?}");
        assert_eq!(count("attention"), usize::from(fuses), "{kernels:?}");
        run
    }
}

fn set(predictor: &Predictor, name: &str, tensor: &Tensor) {
    predictor.set_input_tensor(TensorRef::from_bytes(name, tensor.dtype(), tensor.shape(), tensor.bytes())).unwrap();
}

fn outputs(run: &Run) -> Vec<Tensor> {
    (0..3).map(|index| run.output_tensor(index).unwrap()).collect()
}

/// Float16 is rounded at other places by the two plans.
fn is_close(actual: &[Tensor], expected: &[Tensor]) -> bool {
    let is_near = |(a, b): (&Tensor, &Tensor)| {
        a.shape() == b.shape() && a.scalars().zip(b.scalars()).all(|(a, b)| (a.as_f64() - b.as_f64()).abs() < 3e-3)
    };
    if expected[0].dtype() == F16 { actual.iter().zip(expected).all(is_near) } else { agree(actual, expected) }
}

/// A prompt, then steps of several sizes at both ends of the first range and in the second.
#[track_caller]
fn converse(mut conversation: Conversation, fuses: bool) {
    conversation.step(2);
    for new in [1, 1, 3, 11, 1] {
        conversation.ranged_step(new, fuses);
    }
    conversation.start_from(2, 254);
    for new in [1, 1, 1, 9] {
        conversation.ranged_step(new, fuses);
    }
}

#[test]
fn spelled_out_attention_serves_a_range_of_lengths() {
    for masking in MASKINGS {
        for depth in [16, 6] {
            converse(Conversation { hidden: Some(1), ..Conversation::new(&spelled(depth, masking)) }, true);
        }
    }
}

#[test]
fn every_family_of_kernels_attends_to_a_cache() {
    for isa in available_isas() {
        for depth in [16, 144] {
            let built = predictor(&spelled(depth, MASKINGS[0])).unwrap().cpu_isa(isa).threads(1).build().unwrap();
            converse(Conversation::linking(built), true);
        }
    }
}

#[test]
fn attention_operators_serve_a_range_of_lengths() {
    converse(Conversation::new(&grouped(F32, "")), true);
    converse(Conversation::new(&grouped(F16, "")), true);
    converse(Conversation::new(&grouped(F32, "local_window_size=5")), true);
    converse(Conversation::new(&grouped(F32, "softcap=2.0")), false);
    let standard = format!(
        "row=Unsqueeze mask [1,2]; on=Greater row 0; \
         y,keys,values=Attention q k v on past_k past_v q_num_heads={HEADS} kv_num_heads={KEY_HEADS} is_causal=1"
    );
    converse(Conversation { hidden: Some(1), ..Conversation::new(&layer(23, F32, 16).graph(&standard)) }, true);
    let multi_head = format!(
        "half=Slice q [0] [32] [2]; on=Cast mask to=6; y,keys,values=com.microsoft.MultiHeadAttention half k v _ on _ \
         past_k past_v num_heads={KEY_HEADS} unidirectional=1"
    );
    converse(Conversation { hidden: Some(1), ..Conversation::new(&layer(17, F32, 16).graph(&multi_head)) }, true);
}

#[test]
fn bound_outputs_get_every_step() {
    // The attention's result, and a cache.
    for index in [0, 1] {
        let mut memory = vec![0.0f32; 1024];
        let mut conversation = Conversation::new(&grouped(F32, ""));
        conversation.start_from(1, 7);
        let count = [HEADS * 16, KEY_HEADS * 8 * 16][index];
        conversation.prepare(1);
        // SAFETY: the memory outlives the predictor, and is read only after the run.
        unsafe { conversation.predictor.bind_output(index, memory.as_mut_ptr() as u64, 4 * count) }.unwrap();
        let run = conversation.predictor.forward().unwrap();
        run.wait().unwrap();
        assert_eq!(run.output_tensor(index).unwrap().elements::<f32>(), &memory[..count]);
    }
}

#[test]
fn samples_of_different_lengths_get_their_own_plan() {
    let mut conversation = Conversation::new(&grouped(F32, ""));
    conversation.start_from(2, 7);
    conversation.step(1);
    conversation.hidden = Some(3);
    conversation.step(1);
    conversation.hidden = None;
    conversation.ranged_step(1, true);
}

#[test]
fn what_changes_unevenly_with_the_length_is_never_guessed() {
    // Each scales the scores by a `number` that follows from the length.
    let numbers = [
        ("long=Greater count 40; number=Where long 3 1", true),
        ("number=Min count 40", true),
        ("number=Mod count 7", true),
        ("square=Mul count count; number=Div square 900", true),
        ("cut=Slice mask [0] [40] [1]; sizes=Shape cut; number=Gather sizes 1", true),
        ("odd=Slice mask [1] [9999] [1] [2]; number=Size odd", false),
        ("twice=Concat mask mask axis=1; number=Size twice", false),
        ("places=Range 0 count 1; number=ReduceMax places", false),
    ];
    for (number, is_ranged) in numbers {
        let masking = format!("{number}; real=Cast number to=1; factor=Mul real 0.1; scores=Mul products factor");
        let mut conversation = Conversation::new(&spelled(16, &masking));
        conversation.start_from(1, 36);
        for _ in 0..7 {
            conversation.step(1);
        }
        conversation.start_from(1, 100);
        assert_eq!(conversation.step(1).1.contains(&"append".into()), is_ranged, "{number}");
    }
}

#[test]
fn a_merged_decoder_takes_the_branch_that_it_is_told() {
    let nodes = format!("{}; weights=Softmax products; y=MatMul weights valuesr", spelled_heads(16));
    let model = layer(17, F32, 16).input("cached", Bool, "1").body("with", "", &nodes, "y,keys,values");
    let model = model.body("without", "", "a=Neg q; b=Neg past_k; c=Neg past_v", "a,b,c");
    let mut conversation =
        Conversation::new(&model.graph("result,k2,v2=If cached then_branch=$with else_branch=$without"));
    conversation.start_from(1, 5);
    for cached in [1u8, 1, 0, 1] {
        conversation.predictor.set_input("cached", &[cached]).unwrap();
        conversation.ranged_step(1, true);
    }
}

#[test]
fn growing_in_place_changes_no_earlier_value() {
    let mut conversation = Conversation::new(&grouped(F32, ""));
    conversation.step(4);
    let fork = conversation.ranged_step(1, true);
    let at_fork = conversation.caches.clone();

    // Another conversation goes on from the same caches, before the first does and after.
    let mut other = Conversation::going_on(conversation.predictor.try_clone().unwrap());
    for (index, name) in CACHES.iter().enumerate() {
        other.predictor.set_input_from_output(name, &conversation.predictor, index + 1).unwrap();
    }
    other.caches.clone_from(&at_fork);
    let mut runs = vec![(fork, at_fork)];
    for _ in 0..3 {
        for talker in [&mut other, &mut conversation] {
            runs.push((talker.ranged_step(1, true), talker.caches.clone()));
        }
    }
    for (run, caches) in runs {
        assert!(outputs(&run)[1..].iter().zip(&caches).all(|(now, then)| now.bytes() == then.bytes()));
    }
}

#[test]
fn a_failed_step_leaves_the_conversation_usable() {
    let mut conversation = Conversation::new(&grouped(F32, ""));
    conversation.start_from(1, 296);
    conversation.ranged_step(1, true);
    conversation.prepare(4);
    let past_the_table = conversation.predictor.forward().unwrap();
    let behind_it = conversation.predictor.forward().unwrap();
    for run in [past_the_table, behind_it] {
        assert_fails(run.wait(), RunFailed, &["GroupQueryAttention", "a position is out of range: there are 300"]);
    }
    conversation.ranged_step(3, true);

    conversation.prepare(1);
    set(&conversation.predictor, "k", &Tensor::from_fn(F32, &[2, 1, 32], |_| 0.0).unwrap());
    assert_fails(conversation.predictor.forward().unwrap().wait(), InvalidModel, &["GroupQueryAttention"]);

    conversation.predictor.reset_state().unwrap();
    let mut fresh = Conversation::going_on(conversation.predictor);
    fresh.step(3);
    fresh.ranged_step(1, true);
}

fn linked_state(device: Device) {
    let model =
        Onnx::new(17).input("x", F32, "2").input("sum", F32, "2").input("count", I32, "1").input("wide", F32, "3");
    let built = predictor(&model.graph("y=Add x sum")).unwrap().input("x", &[2]).input("sum", &[2]);
    let built =
        built.input("count", &[1]).input("wide", &[3]).device(device).precision(Precision::F32).build().unwrap();
    assert_fails(built.link_state("total", 0), InvalidArgument, &["\"total\""]);
    assert_fails(built.link_state("sum", 1), InvalidArgument, &["output 1"]);
    assert_fails(built.link_state("count", 0), InvalidArgument, &["\"count\"", "int32"]);
    assert_fails(built.link_state("wide", 0), InvalidArgument, &["\"wide\"", "3 elements"]);
    built.link_state("sum", 0).unwrap();
    built.set_input("x", &[1.0f32, 10.0]).unwrap();
    let runs = [(); 3].map(|()| built.forward().unwrap());
    assert_eq!(runs.map(|run| run.output::<f32>(0).unwrap()), [[1.0, 10.0], [2.0, 20.0], [3.0, 30.0]]);
    // A request reads the state, and leaves it.
    let request = built.submit(&[TensorRef::new("x", &[2], &[5.0f32, 5.0])], None).unwrap();
    assert_eq!(request.output::<f32>(0).unwrap(), [8.0, 35.0]);
    assert_eq!(built.forward().unwrap().output::<f32>(0).unwrap(), [4.0, 40.0]);
    built.reset_state().unwrap();
    assert_eq!(built.forward().unwrap().output::<f32>(0).unwrap(), [1.0, 10.0]);
}

#[test]
fn a_link_carries_any_state() {
    linked_state(Device::Cpu);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_caches_grow_in_place() {
    linked_state(Device::Cuda(0));
    let on_gpu = |model: &Onnx, hidden| {
        let built = predictor(model).unwrap().device(Device::Cuda(0)).precision(Precision::F32).build().unwrap();
        Conversation { hidden, ..Conversation::linking(built) }
    };
    for (masking, depth) in MASKINGS.into_iter().zip([16, 6, 144, 64]) {
        converse(on_gpu(&spelled(depth, masking), Some(1)), true);
    }
    converse(on_gpu(&grouped(F32, "local_window_size=5"), None), true);
    // Keys in several stretches.
    let mut long = on_gpu(&spelled(64, MASKINGS[0]), Some(1));
    long.start_from(2, 1300);
    long.ranged_step(2, true);
    converse(on_gpu(&grouped(F16, ""), None), true);
    converse(on_gpu(&grouped(F32, "softcap=2.0"), None), false);
}
