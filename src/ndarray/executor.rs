//! A symbol bound to arrays.
//!
//! MXNet makes no difference between weights and inputs, while a plan is only fast if its weights are constants. So
//! trained parameters start as constants, and a change to one compiles again. One that changes before two runs in a
//! row becomes an input.

use std::collections::HashMap;
use std::sync::Mutex;

use super::array::{Array, Context};
use super::launcher::{Launcher, Value};
use crate::import::mxnet::Unbound;
use crate::lock::lock;
use crate::runtime::{Device, Model, Tensor};
use crate::{Error, Result};

pub struct Executor {
    symbol: Unbound,
    device: Device,
    outputs: Vec<Array>,
    state: Mutex<State>,
}

struct State {
    bindings: Vec<Binding>,
    launcher: Launcher,
}

#[derive(Clone)]
struct Binding {
    name: String,
    array: Array,
    /// The value that is compiled in; `None` for an input.
    constant: Option<Tensor>,
    /// Whether the last run found another value than the run before it.
    has_just_changed: bool,
}

fn training() -> Error {
    error!(Unsupported, "mxpred only predicts: training, with is_train or a backward pass, is not supported")
}

fn constant_of(array: &Array) -> Result<Tensor> {
    array.value()?.tensor()?.reshaped(array.shape())
}

impl Binding {
    /// False if the array still holds the very tensor that is compiled in, as it usually does.
    fn may_have_changed(&self) -> bool {
        let Some(constant) = &self.constant else { return false };
        let is_held =
            matches!(self.array.value(), Ok(Value::Tensor(own)) if std::ptr::eq(own.bytes(), constant.bytes()));
        self.has_just_changed || !is_held
    }

    /// Follows the array, and tells whether the executor has to be compiled again.
    fn update(&mut self) -> Result<bool> {
        let Some(constant) = &self.constant else { return Ok(false) };
        let value = constant_of(&self.array)?;
        let has_changed = !std::ptr::eq(value.bytes(), constant.bytes()) && value.bytes() != constant.bytes();
        self.constant = if has_changed && self.has_just_changed { None } else { Some(value) };
        self.has_just_changed = has_changed;
        Ok(has_changed)
    }
}

fn compile(symbol: &Unbound, device: Device, bindings: &[Binding]) -> Result<Launcher> {
    let constants = bindings.iter().filter_map(|binding| Some((binding.name.clone(), binding.constant.clone()?)));
    let mut builder = Model(symbol.bind(HashMap::from_iter(constants))?).predictor().device(device);
    for Binding { name, array, .. } in bindings.iter().filter(|binding| binding.constant.is_none()) {
        builder = builder.input(name, array.shape()).input_type(name, array.dtype());
    }
    Launcher::new(builder)
}

impl Executor {
    /// The arrays are in the order of the symbol's arguments and of its auxiliary states.
    pub fn bind(
        symbol: Unbound,
        (device, context): (Device, Context),
        arguments: Vec<Array>,
        auxiliary_states: Vec<Array>,
    ) -> Result<Self> {
        let (states, others): (Vec<_>, Vec<_>) = symbol.variables().into_iter().partition(|state| state.is_auxiliary);
        let (expected, given) = ((others.len(), states.len()), (arguments.len(), auxiliary_states.len()));
        ensure!(
            expected == given,
            InvalidArgument,
            "the symbol has {} arguments and {} auxiliary states, not {} and {}",
            expected.0,
            expected.1,
            given.0,
            given.1
        );
        let mut bindings = Vec::new();
        for (variable, array) in others.into_iter().zip(arguments).chain(states.into_iter().zip(auxiliary_states)) {
            let is_parameter = variable.is_trained || array.is_checkpointed();
            let constant = is_parameter.then(|| constant_of(&array)).transpose()?;
            bindings.push(Binding { name: variable.name.to_string(), array, constant, has_just_changed: false });
        }
        let launcher = compile(&symbol, device, &bindings)?;
        let outputs = launcher.outputs().iter().map(|port| Array::zeros(port.dtype, &port.shape, context));
        let outputs = outputs.collect::<Result<_>>()?;
        Ok(Self { symbol, device, outputs, state: Mutex::new(State { bindings, launcher }) })
    }

    pub fn outputs(&self) -> &[Array] {
        &self.outputs
    }

    /// Queues a run on the arrays as they stand.
    ///
    /// A refusal also goes to the readers of the outputs, since MXNet's C++ package ignores the result of this call.
    pub fn forward(&self, is_training: bool) -> Result<()> {
        let mut state = lock(&self.state);
        let outcome = if is_training { Err(training()) } else { self.launch(&mut state) };
        if let Err(error) = &outcome {
            self.outputs.iter().try_for_each(|output| output.spoil(error.clone()))?;
        }
        outcome
    }

    pub fn backward(&self) -> Result<()> {
        self.forward(true)
    }

    fn launch(&self, state: &mut State) -> Result<()> {
        self.follow_constants(state)?;
        let inputs = state.bindings.iter().filter(|binding| binding.constant.is_none());
        let values = inputs.map(|binding| binding.array.value()).collect::<Result<Vec<_>>>()?;
        let writer = state.launcher.launch(&values)?;
        for (index, output) in self.outputs.iter().enumerate() {
            output.assign(Value::Output(writer.clone(), index))?;
        }
        Ok(())
    }

    /// A failure leaves the bindings and the launcher as they were, so that the two always agree.
    fn follow_constants(&self, state: &mut State) -> Result<()> {
        if !state.bindings.iter().any(Binding::may_have_changed) {
            return Ok(());
        }
        let mut bindings = state.bindings.clone();
        let mut is_stale = false;
        for binding in &mut bindings {
            is_stale |= binding.update()?;
        }
        if is_stale {
            state.launcher = compile(&self.symbol, self.device, &bindings)?;
        }
        state.bindings = bindings;
        Ok(())
    }
}
