//! The arguments that name a model and say how to compile it.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use mxpred::runtime::{Builder, Device, Model, Port, Precision, Predictor, Tensor};
use mxpred::{DType, ErrorCode};

#[derive(Args)]
pub struct ModelArguments {
    /// An ONNX file, or an MXNet symbol such as net-symbol.json
    model: PathBuf,
    /// A symbol's .params or safetensors file [default: the last net-*.params beside it]
    #[arg(short, long, value_name = "FILE")]
    weights: Option<PathBuf>,
    /// An input's shape, such as data=1,3,224,224; the name may be left out for the first input
    #[arg(short, long = "shape", value_name = "NAME=SIZES", value_parser = named_shape)]
    shapes: Vec<(Option<String>, Vec<usize>)>,
    /// The size of every axis of this name, such as batch=4
    #[arg(long = "size", value_name = "AXIS=SIZE", value_parser = named_size)]
    sizes: Vec<(String, usize)>,
    /// An input's type, such as ids=int32
    #[arg(long = "type", value_name = "NAME=TYPE", value_parser = named_type)]
    types: Vec<(Option<String>, DType)>,
    /// An inner layer to use as an output
    #[arg(long = "layer", value_name = "NAME")]
    layers: Vec<String>,
    /// cpu, gpu or gpu:N
    #[arg(short, long, default_value = "cpu", value_parser = device)]
    device: Device,
    /// Threads that compute one run on the CPU [default: MXPRED_NUM_THREADS, or every core]
    #[arg(short, long, value_parser = clap::value_parser!(u16).range(1..))]
    threads: Option<u16>,
    /// The narrowest arithmetic to permit [default: MXPRED_PRECISION, or f32 on a CPU and tf32 on a GPU]
    #[arg(short, long, value_parser = PossibleValuesParser::new(["f32", "tf32", "f16", "bf16"]).map(precision))]
    precision: Option<Precision>,
    /// Makes random operators repeatable
    #[arg(long)]
    seed: Option<u64>,
    /// Leave the rows of -1 out of an output that comes straight from NonMaxSuppression
    #[arg(long)]
    true_box_count: bool,
}

/// Splits `NAME=REST`, where the name is optional.
pub fn split_name(text: &str) -> (Option<String>, &str) {
    text.split_once('=').map_or((None, text), |(name, rest)| (Some(name.to_owned()), rest))
}

fn named_shape(text: &str) -> Result<(Option<String>, Vec<usize>)> {
    let (name, sizes) = split_name(text);
    let sizes =
        sizes.trim_matches(['(', ')', '[', ']']).split([',', 'x']).map(str::trim).filter(|size| !size.is_empty());
    let sizes = sizes.map(|size| size.parse().with_context(|| format!("'{size}' is not a size")));
    Ok((name, sizes.collect::<Result<_>>()?))
}

fn named_size(text: &str) -> Result<(String, usize)> {
    let (axis, size) = text.rsplit_once('=').context("name the axis, as in batch=4")?;
    Ok((axis.into(), size.parse().with_context(|| format!("'{size}' is not a size"))?))
}

fn named_type(text: &str) -> Result<(Option<String>, DType)> {
    let (name, dtype) = split_name(text);
    let known = DType::ALL.map(DType::name).join(", ");
    Ok((name, DType::from_name(dtype).with_context(|| format!("the types are {known}"))?))
}

fn device(text: &str) -> Result<Device> {
    Ok(match text.split_once(':').unwrap_or((text, "0")) {
        ("cpu", "0") => Device::Cpu,
        ("gpu" | "cuda", index) => Device::Cuda(index.parse()?),
        _ => bail!("the devices are cpu, gpu and gpu:N"),
    })
}

fn precision(name: String) -> Precision {
    match &name[..] {
        "tf32" => Precision::Tf32,
        "f16" => Precision::F16,
        "bf16" => Precision::Bf16,
        _ => Precision::F32,
    }
}

/// An input that the model needs, with what the arguments or else the file say of it.
pub struct Input {
    pub name: String,
    pub dtype: Option<DType>,
    pub shape: Option<Vec<Option<usize>>>,
    /// The file's name for each axis, if it has any.
    pub axis_names: Vec<Option<String>>,
    shape_is_given: bool,
    /// Whether `--size` settled one of its axes.
    has_given_size: bool,
}

impl Input {
    /// The shape from `--shape`.
    pub fn given_shape(&self) -> Option<Vec<usize>> {
        self.shape.as_ref().filter(|_| self.shape_is_given)?.iter().copied().collect()
    }

    /// Whether this shape agrees with all that is known of the input's.
    pub fn accepts(&self, shape: &[usize]) -> bool {
        self.shape.as_ref().is_none_or(|own| {
            own.len() == shape.len() && own.iter().zip(shape).all(|(own, &size)| own.is_none_or(|own| own == size))
        })
    }

    /// Refuses an array that contradicts `--size`.
    pub fn check_given_sizes(&self, shape: &[usize]) -> Result<()> {
        let fits = !self.has_given_size || self.accepts(shape);
        ensure!(fits, "the array is {shape:?}, and with --size the input is {}", self.shape_text());
        Ok(())
    }

    /// The shape, if the arguments leave nothing open.
    fn chosen_shape(&self) -> Option<Vec<usize>> {
        self.shape.as_ref().filter(|_| self.shape_is_given || self.has_given_size)?.iter().copied().collect()
    }

    /// The shape of one sample, if only the batch is open.
    fn single_sample(&self) -> Option<Vec<usize>> {
        let [None, rest @ ..] = &self.shape.as_ref()?[..] else { return None };
        [Some(1)].iter().chain(rest).copied().collect()
    }

    /// Whether a predictor's port for this input has no shape yet. It then has 0 for each open size.
    pub fn is_open_in(&self, port: &Port) -> bool {
        match &self.shape {
            Some(shape) => shape.iter().zip(&port.shape).any(|(own, &size)| own.is_none() && size == 0),
            None => port.shape.is_empty() || port.shape.contains(&0),
        }
    }

    pub fn shape_text(&self) -> String {
        shape_text(self.shape.as_deref(), &self.axis_names)
    }
}

/// Such as `[batch, 3, ?, ?]`: an open size shows the name of its axis, if that has one.
pub fn shape_text(shape: Option<&[Option<usize>]>, axis_names: &[Option<String>]) -> String {
    let Some(shape) = shape else { return "?".into() };
    let size = |axis: usize| match shape[axis] {
        Some(size) => size.to_string(),
        None => axis_names.get(axis).cloned().flatten().unwrap_or("?".into()),
    };
    format!("[{}]", (0..shape.len()).map(size).collect::<Vec<_>>().join(", "))
}

/// Tensors by the index of their input.
pub type InputValues = BTreeMap<usize, Tensor>;

pub struct LoadedModel {
    pub model: Model,
    pub inputs: Vec<Input>,
    pub options: Builder,
}

impl ModelArguments {
    pub fn load(&self) -> Result<LoadedModel> {
        let model = match &self.weights {
            Some(weights) => Model::from_files(Some(&self.model), weights)?,
            None if self.model.extension().is_some_and(|extension| extension == "json") => {
                Model::from_files(Some(&self.model), &weights_beside(&self.model)?)?
            }
            None if self.model.extension().is_some_and(|extension| extension == "params") => {
                bail!("{} holds only weights: name the model's *-symbol.json", self.model.display())
            }
            None => Model::from_files(None, &self.model)?,
        };
        let mut options = model.predictor().device(self.device);
        for layer in &self.layers {
            options = options.output(layer);
        }
        if let Some(threads) = self.threads {
            options = options.threads(threads.into());
        }
        if let Some(precision) = self.precision {
            options = options.precision(precision);
        }
        if let Some(seed) = self.seed {
            options = options.seed(seed);
        }
        if self.true_box_count {
            options = options.true_box_count();
        }
        let declared = model.summary().inputs.into_iter();
        let inputs = declared.map(|input| Input {
            axis_names: model.axis_names(&input.name),
            name: input.name,
            dtype: input.dtype,
            shape: input.shape,
            shape_is_given: false,
            has_given_size: false,
        });
        let mut loaded = LoadedModel { inputs: inputs.collect(), model, options };
        for (axis, size) in &self.sizes {
            loaded.set_size(axis, *size)?;
        }
        for (name, shape) in &self.shapes {
            let index = loaded.input_index(name.as_deref())?;
            loaded.inputs[index].shape = Some(shape.iter().copied().map(Some).collect());
            loaded.inputs[index].shape_is_given = true;
        }
        for (name, dtype) in &self.types {
            let index = loaded.input_index(name.as_deref())?;
            loaded.inputs[index].dtype = Some(*dtype);
        }
        Ok(loaded)
    }
}

/// The checkpoint of the last epoch that MXNet saved with this symbol.
fn weights_beside(symbol: &Path) -> Result<PathBuf> {
    fs::metadata(symbol).with_context(|| format!("cannot read {}", symbol.display()))?;
    let stem = symbol.file_stem().unwrap_or_default().to_string_lossy();
    let prefix = stem.strip_suffix("-symbol").unwrap_or(&stem);
    let checkpoint = |path: PathBuf| {
        let epoch: u64 = match path.file_name()?.to_str()?.strip_prefix(prefix)?.strip_suffix(".params")? {
            "" => 0,
            rest => rest.strip_prefix('-')?.parse().ok()?,
        };
        Some((epoch, path))
    };
    let folder = fs::read_dir(symbol.with_file_name("."))?;
    let last = folder.filter_map(|entry| checkpoint(entry.ok()?.path())).max().map(|(_, path)| path);
    last.with_context(|| format!("there is no {prefix}-*.params beside {}: give --weights", symbol.display()))
}

impl LoadedModel {
    /// The input with this name, or the first.
    pub fn input_index(&self, name: Option<&str>) -> Result<usize> {
        let index = self.inputs.iter().position(|input| name.is_none_or(|name| name == input.name));
        index
            .with_context(|| format!("the model has no input '{}'; it has: {}", name.unwrap_or(""), self.input_names()))
    }

    pub fn input(&self, name: &str) -> Option<&Input> {
        self.inputs.iter().find(|input| input.name == name)
    }

    fn set_size(&mut self, axis: &str, size: usize) -> Result<()> {
        let names: BTreeSet<&str> =
            self.inputs.iter().flat_map(|input| &input.axis_names).filter_map(Option::as_deref).collect();
        ensure!(!names.is_empty(), "the model names none of its axes: give --shape");
        ensure!(names.contains(axis), "the model has no axis '{axis}'; it has: {}", Vec::from_iter(names).join(", "));
        for input in &mut self.inputs {
            for (own_size, name) in input.shape.iter_mut().flatten().zip(&input.axis_names) {
                if name.as_deref() == Some(axis) {
                    *own_size = Some(size);
                    input.has_given_size = true;
                }
            }
        }
        Ok(())
    }

    /// Refuses a predictor that has an input without a shape.
    pub fn ensure_shapes(&self, predictor: &Predictor, values: &InputValues) -> Result<()> {
        for (index, input) in self.inputs.iter().enumerate() {
            let port = predictor.inputs().iter().find(|port| port.name == input.name);
            let is_open = !values.contains_key(&index) && port.is_some_and(|port| input.is_open_in(port));
            ensure!(!is_open, "input '{}' has shape {}: give --size or --shape", input.name, input.shape_text());
        }
        Ok(())
    }

    pub fn input_names(&self) -> String {
        self.inputs.iter().map(|input| &input.name[..]).collect::<Vec<_>>().join(", ")
    }

    /// Compiles the model. An input's shape and type come from its value if it has one, else from the arguments.
    pub fn compile(&self, values: &InputValues) -> Result<Predictor> {
        self.builder(values).build().map_err(|error| {
            let is_about_shapes = error.code() == ErrorCode::InvalidArgument && error.message().contains("shape");
            if is_about_shapes && values.is_empty() { anyhow!("{error} (see --shape)") } else { error.into() }
        })
    }

    fn builder(&self, values: &InputValues) -> Builder {
        let mut builder = self.options.clone();
        let knows_no_shape = values.is_empty() && !self.inputs.iter().any(|input| input.shape_is_given);
        for (index, input) in self.inputs.iter().enumerate() {
            let value = values.get(&index);
            // Where another input has a shape, the batch may follow from that.
            let assumed = || input.single_sample().filter(|_| knows_no_shape);
            if let Some(shape) =
                value.map(|value| value.shape().to_vec()).or_else(|| input.chosen_shape()).or_else(assumed)
            {
                builder = builder.input(&input.name, &shape);
            }
            if let Some(dtype) = value.map(Tensor::dtype).or(input.dtype) {
                builder = builder.input_type(&input.name, dtype);
            }
        }
        builder
    }
}
