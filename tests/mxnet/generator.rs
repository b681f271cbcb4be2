//! Seeded random networks, rich in what the optimiser fuses and in views that change the order of memory.
//! Every layer is continuous, so that rounding cannot flip a result.

use fastrand::Rng;
use mxpred::graph::{DType, Tensor};
use serde_json::Value as Json;

use crate::support::{lower, params, symbol};

/// No value has more elements than this.
const LARGEST: usize = 20_000;

#[derive(Clone)]
struct Value {
    name: String,
    shape: Vec<usize>,
}

pub struct Network {
    rng: Rng,
    lines: String,
    values: Vec<Value>,
    heads: Vec<String>,
    pub inputs: Vec<(String, Tensor)>,
    pub weights: Vec<(String, Tensor)>,
}

fn tuple(items: &[usize]) -> String {
    format!("{items:?}").replace(' ', "")
}

impl Network {
    pub fn random(seed: u64) -> Self {
        let rng = Rng::with_seed(seed);
        let lines = String::new();
        let mut network = Self { rng, lines, values: vec![], heads: vec![], inputs: vec![], weights: vec![] };
        let mut shape = vec![network.rng.usize(1..=2), network.pick(&[1, 3, 4, 8, 16, 18, 32])];
        for _ in 0..network.pick(&[0, 1, 2, 2, 2, 2, 3]) {
            shape.push(network.rng.usize(1..=if shape.len() < 4 { 12 } else { 4 }));
        }
        let data = network.uniform(&shape, -1.0, 1.0);
        network.inputs.push(("data".into(), data));
        network.values.push(Value { name: "data".into(), shape });
        let depth = network.rng.usize(3..16);
        while network.values.len() <= depth {
            network.grow();
        }
        let inner = network.rng.usize(1..depth);
        network.heads = vec![network.values[depth].name.clone(), network.values[inner].name.clone()];
        network.heads.truncate(network.rng.usize(1..=2));
        network
    }

    pub fn symbol(&self) -> Json {
        symbol(&self.lines, &self.heads.iter().map(String::as_str).collect::<Vec<_>>())
    }

    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())].clone()
    }

    fn uniform(&mut self, shape: &[usize], low: f64, high: f64) -> Tensor {
        Tensor::from_fn(DType::F32, shape, |_| low + (high - low) * self.rng.f64()).unwrap()
    }

    fn weight(&mut self, shape: &[usize], low: f64, high: f64) -> String {
        let name = format!("w{}", self.weights.len());
        let tensor = self.uniform(shape, low, high);
        // MXNet does not take shapes from the weights file.
        self.lines += &format!("{name} = null() __shape__={}\n", tuple(shape));
        self.weights.push((format!("arg:{name}"), tensor));
        name
    }

    /// Weights that keep sums over their trailing axes near 1, and a bias.
    fn filters(&mut self, shape: &[usize], biases: usize) -> String {
        let bound = (3.0 / shape[1..].iter().product::<usize>() as f64).sqrt();
        format!("{}, {}", self.weight(shape, -bound, bound), self.weight(&[biases], -0.5, 0.5))
    }

    /// Proposes a layer, mostly on the newest value, and keeps it if its shapes fit.
    fn grow(&mut self) {
        let values = self.values.clone();
        let weights = self.weights.len();
        let text = self.lines.len();
        let x = if self.rng.u8(..4) > 0 { values[values.len() - 1].clone() } else { self.pick(&values) };
        let layer = match self.rng.u8(..10) {
            0..3 if x.shape.len() > 2 => self.window(&x),
            0..5 if x.shape.len() > 1 => self.channels(&x),
            0..6 => self.function(&x),
            6..8 => self.combination(&x),
            _ => self.rearrangement(&x),
        };
        let name = format!("layer{}", values.len());
        let lines = format!("{}{name} = {layer}\n", self.lines);
        match lower(&symbol(&lines, &[]), &params(&self.weights), &self.inputs) {
            Ok(graph)
                if (1..LARGEST).contains(&graph.outputs[0].port.len()) && graph.outputs[0].port.shape.len() < 6 =>
            {
                self.lines = lines;
                self.values.push(Value { name, shape: graph.outputs[0].port.shape.clone() });
            }
            _ => {
                self.weights.truncate(weights);
                self.lines.truncate(text);
            }
        }
    }

    fn window(&mut self, Value { name, shape }: &Value) -> String {
        let channels = shape[1];
        let rank = shape.len() - 2;
        let size = self.pick(&[1, 1, 2, 3, 3, 3, 5]);
        let kernel: Vec<usize> = (0..rank).map(|_| self.pick(&[size, size, size, 1])).collect();
        let pad: Vec<usize> = kernel.iter().map(|size| self.pick(&[0, size / 2, size / 2])).collect();
        let (stride, dilation) = self.pick(&[(1, 1), (1, 1), (1, 1), (2, 1), (1, 2)]);
        let window = format!("kernel={} pad={} stride={}", tuple(&kernel), tuple(&pad), tuple(&vec![stride; rank]));
        let groups = self.pick(&[1, 1, 1, 2 - channels % 2, channels]);
        let filters = if groups == channels && groups > 2 { channels } else { groups * self.pick(&[1, 4, 8, 16, 17]) };
        let rest = format!("{window} dilate={} num_filter={filters} num_group={groups}", tuple(&vec![dilation; rank]));
        match self.rng.u8(..8) {
            0..5 => {
                let weights = self.filters(&[&[filters, channels / groups], &kernel[..]].concat(), filters);
                format!("Convolution({name}, {weights}) {rest}")
            }
            5 if rank < 3 => {
                let weights = self.filters(&[&[channels, filters / groups], &kernel[..]].concat(), filters);
                format!("Deconvolution({name}, {weights}) {rest} no_bias=False")
            }
            _ => {
                let kind = self.pick(&["max", "avg", "avg count_include_pad=False", "avg global_pool=True", "sum"]);
                format!("Pooling({name}) {window} pool_type={kind}")
            }
        }
    }

    /// Layers with a parameter for each channel.
    fn channels(&mut self, Value { name, shape }: &Value) -> String {
        let channels = shape[1];
        let last = shape[shape.len() - 1];
        let affine =
            |this: &mut Self, size| format!("{}, {}", this.weight(&[size], 0.5, 1.5), this.weight(&[size], -0.5, 0.5));
        match self.rng.u8(..8) {
            0..3 => {
                let affine = affine(self, channels);
                let mean = self.weight(&[channels], -0.5, 0.5);
                let variance = self.weight(&[channels], 0.5, 1.5);
                let statistics = self.weights.len() - 2;
                for (key, _) in self.weights[statistics..].iter_mut() {
                    key.replace_range(..3, "aux");
                }
                format!("BatchNorm({name}, {affine}, {mean}, {variance}) fix_gamma={}", self.rng.bool())
            }
            3 => format!("LeakyReLU({name}, {}) act_type=prelu", self.weight(&[channels], -0.5, 0.5)),
            4 => format!("LayerNorm({name}, {}) eps=0.1", affine(self, last)),
            5 if shape.len() > 2 => format!("InstanceNorm({name}, {}) eps=0.1", affine(self, channels)),
            _ => {
                let units = self.pick(&[1, 5, 16, 33]);
                let flatten = self.rng.bool();
                let weights = self.filters(&[units, if flatten { shape[1..].iter().product() } else { last }], units);
                format!("FullyConnected({name}, {weights}) num_hidden={units} flatten={flatten}")
            }
        }
    }

    fn function(&mut self, Value { name, shape }: &Value) -> String {
        let axis = self.rng.usize(..shape.len());
        let layers = [
            "Activation(X) act_type=relu",
            "Activation(X) act_type=relu",
            "Activation(X) act_type=tanh",
            "Activation(X) act_type=softrelu",
            "LeakyReLU(X) act_type=leaky",
            "LeakyReLU(X) act_type=elu",
            "LeakyReLU(X) act_type=gelu",
            "sigmoid(X)",
            "hard_sigmoid(X)",
            "abs(X)",
            "sin(X)",
            "clip(X) a_min=-0.5 a_max=0.75",
            "_mul_scalar(X) scalar=-0.7",
            "_plus_scalar(X) scalar=0.3",
            "softmax(X) axis=A",
            "log_softmax(X) axis=A",
            "mean(X) axis=A keepdims=True",
            "max(X) axis=A",
            "sort(X) axis=A",
        ];
        self.pick(&layers).replace('X', name).replace("=A", &format!("={axis}"))
    }

    fn combination(&mut self, Value { name, shape }: &Value) -> String {
        let peers: Vec<Value> = self.values.iter().filter(|other| other.shape.len() == shape.len()).cloned().collect();
        let other = match self.rng.u8(..3) {
            0 => {
                let broadcast: Vec<usize> = shape.iter().map(|&size| self.pick(&[1, size])).collect();
                self.weight(&broadcast, -1.0, 1.0)
            }
            _ => self.pick(&peers).name,
        };
        let inputs = if self.rng.bool() { format!("{name}, {other}") } else { format!("{other}, {name}") };
        match self.pick(&["add", "add", "sub", "mul", "maximum", "concat", "concat", "product"]) {
            "concat" => format!("Concat({inputs}) num_args=2 dim={}", self.rng.usize(..shape.len())),
            "product" if shape.len() == 3 => format!("batch_dot({name}, {name}) transpose_b=True"),
            "product" => format!("elemwise_add({inputs})"),
            operation => format!("broadcast_{operation}({inputs})"),
        }
    }

    fn rearrangement(&mut self, Value { name, shape }: &Value) -> String {
        let mut order = (0..shape.len()).collect::<Vec<_>>();
        let axis = self.rng.usize(..shape.len());
        self.rng.shuffle(&mut order);
        let begin = self.rng.usize(..shape[axis]);
        let mode = self.pick(&["constant", "edge"]);
        match self.rng.u8(..10) {
            0 | 1 => format!("transpose({name}) axes={}", tuple(&order)),
            2 => format!("Reshape({name}) shape={}", self.pick(&["(0,0,-1)", "(0,-1)", "(0,-4,2,-1,-2)", "(-3,-2)"])),
            3 => {
                format!("slice_axis({name}) axis={axis} begin={begin} end={}", self.rng.usize(begin + 1..=shape[axis]))
            }
            4 => format!("reverse({name}) axis={axis}"),
            5 => format!("repeat({name}) axis={axis} repeats=2"),
            6 => format!("Pad({name}) mode={mode} pad_width=(0,0,0,0,1,0,2,1)"),
            7 => format!("UpSampling({name}) scale=2 sample_type=nearest num_args=1"),
            8 => format!("_contrib_BilinearResize2D({name}) height=7 width=5"),
            _ => format!("expand_dims({name}) axis={axis}"),
        }
    }
}
