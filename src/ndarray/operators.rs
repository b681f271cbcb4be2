//! Single operators on arrays. Each call is a run of a model with one layer, on the CPU.

use std::collections::HashMap;
use std::fmt::Write;
use std::sync::{Arc, Mutex, OnceLock};

use super::array::{Array, Context};
use super::fills::Fill;
use super::launcher::{Launcher, Value};
use crate::Result;
use crate::import::mxnet::{Unbound, families};
use crate::lock::lock;
use crate::runtime::{Model, Port};

/// How many compiled calls are kept, and how many bytes their inputs and outputs may have together.
const MOST_KEPT_CALLS: usize = 64;
const MOST_KEPT_BYTES: usize = 64 << 20;

/// The one used last comes last.
static COMPILED: Mutex<Vec<Arc<Compiled>>> = Mutex::new(Vec::new());

struct Compiled {
    /// The operator, its attributes, and the types and shapes of its inputs.
    key: String,
    bytes: usize,
    outputs: Vec<Port>,
    launcher: Mutex<Launcher>,
}

pub struct Operator {
    pub name: &'static str,
    /// Its inputs and then its attributes, as a caller gives them by position.
    pub arguments: Vec<&'static str>,
    fill: Option<Fill>,
}

/// One for each name that an operator answers to.
pub fn operators() -> &'static [Operator] {
    static ALL: OnceLock<Vec<Operator>> = OnceLock::new();
    ALL.get_or_init(|| {
        let mut all = Vec::new();
        for operator in families().into_iter().flat_map(|(_, operators)| operators) {
            all.extend(operator.names().map(|name| Operator { name, arguments: operator.arguments(), fill: None }));
        }
        for (name, fill) in Fill::ALL {
            let arguments = fill.attributes().iter().map(|&(key, _)| key).collect();
            all.push(Operator { name, arguments, fill: Some(fill) });
        }
        all
    })
}

impl Operator {
    /// Queues it, and gives its outputs. Each goes into its place in `targets`, or else into a new array.
    pub fn invoke(
        &self,
        attributes: &[(&str, &str)],
        inputs: &[Array],
        targets: &[Option<Array>],
    ) -> Result<Vec<Array>> {
        let name = self.name;
        match (self.fill, inputs, targets) {
            (Some(fill), [], [Some(target)]) => fill.apply(attributes, target).map(|()| vec![target.clone()]),
            (Some(_), ..) => bail!(InvalidArgument, "{name} takes no input, and fills one array that is given"),
            (None, [source], [Some(target)]) if name == "_copyto" => copy(source, target),
            (None, ..) => run(name, attributes, inputs, targets),
        }
    }
}

/// Between arrays of one type, nothing is computed or copied.
fn copy(source: &Array, target: &Array) -> Result<Vec<Array>> {
    if source.dtype() != target.dtype() {
        return run("Cast", &[("dtype", target.dtype().name())], std::slice::from_ref(source), &[Some(target.clone())]);
    }
    let (from, to) = (source.shape(), target.shape());
    ensure!(from == to, InvalidArgument, "an array of shape {from:?} cannot be copied into one of shape {to:?}");
    target.copy_from(source).map(|()| vec![target.clone()])
}

fn run(name: &str, attributes: &[(&str, &str)], inputs: &[Array], targets: &[Option<Array>]) -> Result<Vec<Array>> {
    let compiled = compiled(name, attributes, inputs)?;
    let (count, given) = (compiled.outputs.len(), targets.len());
    ensure!(given == 0 || given == count, InvalidArgument, "{name} has {count} outputs, not {given}");
    let context = inputs.first().map_or(Context::CPU, Array::context);
    let mut outputs = Vec::new();
    for (index, Port { dtype, shape, .. }) in compiled.outputs.iter().enumerate() {
        let output = targets.get(index).cloned().flatten().map_or_else(|| Array::zeros(*dtype, shape, context), Ok)?;
        ensure!(
            output.dtype() == *dtype && output.shape() == shape,
            InvalidArgument,
            "output {index} of {name} is {dtype} of shape {shape:?}, and its array is {} of shape {:?}",
            output.dtype(),
            output.shape()
        );
        outputs.push(output);
    }
    let values = inputs.iter().map(Array::value).collect::<Result<Vec<_>>>()?;
    let writer = lock(&compiled.launcher).launch(&values)?;
    for (index, output) in outputs.iter().enumerate() {
        output.assign(Value::Output(writer.clone(), index))?;
    }
    Ok(outputs)
}

fn compiled(name: &str, attributes: &[(&str, &str)], inputs: &[Array]) -> Result<Arc<Compiled>> {
    let mut key = format!("{name}{attributes:?}");
    for input in inputs {
        let _ = write!(key, "{}{:?}", input.dtype(), input.shape());
    }
    let known = lock(&COMPILED).extract_if(.., |compiled| compiled.key == key).next();
    let compiled = known.map_or_else(|| compile(key, name, attributes, inputs).map(Arc::new), Ok)?;

    let mut kept = lock(&COMPILED);
    kept.push(compiled.clone());
    let mut dropped = Vec::new();
    while kept.len() > MOST_KEPT_CALLS
        || kept.iter().map(|call| call.bytes as u64).sum::<u64>() > MOST_KEPT_BYTES as u64
    {
        dropped.push(kept.remove(0));
    }
    // Dropping a predictor waits for its threads, so the lock goes first.
    drop(kept);
    Ok(compiled)
}

fn compile(key: String, name: &str, attributes: &[(&str, &str)], inputs: &[Array]) -> Result<Compiled> {
    let symbol = Unbound::of_operator(name, attributes, inputs.len())?;
    let mut builder = Model(symbol.bind(HashMap::new())?).predictor();
    for (position, input) in inputs.iter().enumerate() {
        let name = position.to_string();
        builder = builder.input(&name, input.shape()).input_type(&name, input.dtype());
    }
    let launcher = Launcher::new(builder)?;
    let bytes = launcher.inputs().iter().chain(launcher.outputs()).map(Port::byte_len).fold(0, usize::saturating_add);
    Ok(Compiled { key, bytes, outputs: launcher.outputs().to_vec(), launcher: Mutex::new(launcher) })
}
