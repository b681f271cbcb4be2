//! The ways in which a predictor is given its inputs: as standing values, from other runs, or with a request.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use super::network::Shape;
use super::ports::{Target, check_size, check_type};
use super::predictor::no_run;
use super::queue::{OwnInput, Patience, Submission};
use super::source::{Content, Link, Source};
use super::state_links::StateLink;
use super::{Element, Port, Predictor, Run, Tensor, TensorRef};
use crate::backend::Buffer;
use crate::import::Request;
use crate::{DType, Result};

impl Predictor {
    /// The input or stored weight with this name, at the shape that stands.
    pub fn input_port(&self, name: &str) -> Result<Cow<'_, Port>> {
        Ok(match self.network().target(name)? {
            Target::Input(index) => {
                let port = &self.inputs()[index];
                let other_shape = self.queue.input_shape(index).filter(|shape| **shape != *port.shape);
                other_shape
                    .map_or(Cow::Borrowed(port), |shape| Cow::Owned(Port { shape: shape.to_vec(), ..port.clone() }))
            }
            Target::Weight(weight) => {
                Cow::Owned(Port { name: name.into(), dtype: weight.dtype(), shape: weight.shape().into() })
            }
        })
    }

    pub(crate) fn input_type(&self, name: &str) -> Result<DType> {
        self.network().target_type(name)
    }

    pub(super) fn standing_shape(&self, index: usize) -> Result<Shape> {
        let name = &self.inputs()[index].name;
        let shape = self.queue.input_shape(index);
        shape.ok_or_else(|| {
            error!(InvalidArgument, "input {name:?} has no shape yet: set it as a tensor, with its shape")
        })
    }

    /// Copies `values` as an input of later runs, at the shape that stands, without waiting for any run. The name of a
    /// stored weight replaces that weight, in this predictor alone.
    pub fn set_input<T: Element>(&self, name: &str, values: &[T]) -> Result<()> {
        check_type("input", name, self.input_type(name)?, T::DTYPE)?;
        self.set_input_bytes(name, bytemuck::cast_slice(values))
    }

    /// As [`Self::set_input`], for any type.
    pub fn set_input_bytes(&self, name: &str, bytes: &[u8]) -> Result<()> {
        match self.network().target(name)? {
            Target::Weight(stored) => self.replace_weight(name, stored, bytes),
            Target::Input(index) => {
                let shape = self.standing_shape(index)?;
                check_size("input", name, self.inputs()[index].dtype, &shape, bytes.len())?;
                self.queue.commit_input(index, shape, self.copy_of(index, bytes)?)
            }
        }
    }

    /// As [`Self::set_input`], with any shape that the model allows. Inputs may disagree while they are being set.
    pub fn set_input_tensor(&self, tensor: TensorRef<'_>) -> Result<()> {
        let TensorRef { name, shape, bytes, .. } = tensor;
        match self.network().target(name)? {
            Target::Weight(stored) => {
                tensor.check(stored.dtype())?;
                let expected = stored.shape();
                ensure!(shape == expected, InvalidArgument, "weight {name:?} has shape {expected:?}, not {shape:?}");
                self.replace_weight(name, stored, bytes)
            }
            Target::Input(index) => {
                tensor.check_for(&self.network().signature.inputs[index])?;
                self.queue.commit_input(index, shape.into(), self.copy_of(index, bytes)?)
            }
        }
    }

    fn copy_of(&self, index: usize, bytes: &[u8]) -> Result<Arc<dyn Buffer>> {
        let mut buffer = self.queue.spare_input(index, bytes.len())?;
        Arc::get_mut(&mut buffer).expect("a spare is unused").write(bytes)?;
        Ok(buffer)
    }

    fn replace_weight(&self, name: &str, stored: &Tensor, bytes: &[u8]) -> Result<()> {
        check_size("input", name, stored.dtype(), stored.shape(), bytes.len())?;
        let weight = Tensor::from_bytes(stored.dtype(), stored.shape(), bytes)?;
        let replace = |request: &mut Request| drop(request.replaced_weights.insert(name.into(), weight));
        self.queue.change_setup(|setup| setup.program = setup.program.variant(replace))
    }

    /// Makes an output of the current run of `source`, which may be this predictor, an input of later runs. It does
    /// not wait, and on one GPU the value stays there. An ONNX input with open axes takes the output's shape; any
    /// other keeps its own, which must have as many elements.
    pub fn set_input_from_output(&self, name: &str, source: &Self, output: usize) -> Result<()> {
        let index = self.network().input_index(name)?;
        let input = &self.network().signature.inputs[index];
        let (expected, given) = (input.port.dtype, source.type_of(output)?);
        ensure!(expected == given, InvalidArgument, "input {name:?} is {expected}, not {given}");
        let shape = self.queue.input_shape(index).unwrap_or_else(|| input.port.shape[..].into());
        let Some(record) = source.queue.current()? else {
            let from = &source.network().signature.outputs[output];
            if from.has_shape && !input.follows_source {
                check_size("input", name, expected, &shape, from.port.byte_len())?;
            }
            return Err(no_run());
        };
        self.link_input(index, shape, &Run::new(source.queue.clone(), record), output)
    }

    /// As [`Self::set_input_from_output`], for any run, and an input that keeps its shape at creation.
    pub(crate) fn set_input_from_run(&self, name: &str, run: &Run, output: usize) -> Result<()> {
        let index = self.network().input_index(name)?;
        self.link_input(index, self.inputs()[index].shape[..].into(), run, output)
    }

    fn link_input(&self, index: usize, shape: Shape, Run { queue, record }: &Run, output: usize) -> Result<()> {
        let known = record.known_shape(&queue.network, output).map(Shape::from);
        let link = Link { record: record.clone(), index: output, queue: Arc::downgrade(queue), shape: known };
        let value = Source { shape, content: Content::Output(link) };
        value.known_shape(&self.network().signature.inputs[index])?;
        if !Arc::ptr_eq(&self.queue, queue) {
            queue.share(record, &self.queue);
        }
        self.queue.set_input(index, value)
    }

    /// From now on, each run that [`Self::forward`] or one of its like queues makes this output of its own the input of
    /// later runs, as [`Self::set_input_from_output`] would. Once a run has failed, and those queued behind it, the
    /// input goes back to what that run was given. A cache that has no value yet starts empty, for a batch of one.
    pub fn link_state(&self, name: &str, output: usize) -> Result<()> {
        let network = self.network();
        let input = network.input_index(name)?;
        let spec = &network.signature.inputs[input];
        let from = network.output(output)?;
        ensure!(
            spec.port.dtype == from.dtype,
            InvalidArgument,
            "input {name:?} is {}, not {}",
            spec.port.dtype,
            from.dtype
        );
        if spec.has_shape && !spec.follows_source && network.signature.outputs[output].has_shape {
            check_size("input", name, from.dtype, &spec.port.shape, from.byte_len())?;
        }
        let mut start = Source::initial(network, input);
        if !spec.has_shape
            && let Some(sizes) = &spec.fixed_sizes
            && let Some(axis) = self.queue.setup().program.planner(network)?.cache_axis(input)
        {
            start.shape = sizes.iter().map(|size| size.unwrap_or(1)).collect();
            start.shape[axis] = 0;
            start.content = Content::Buffer(network.origin.allocate(0)?);
        }
        self.queue.with_links(|links, inputs| links.add(StateLink { input, output, start }, &self.queue, inputs))
    }

    /// Gives each linked input of later runs its value after creation, or an empty cache. It waits for no run.
    pub fn reset_state(&self) -> Result<()> {
        self.queue.with_links(|links, inputs| links.reset(inputs))
    }

    /// Copies `inputs` and queues a run on them in one call, so that threads can share a predictor without a lock.
    /// The other inputs have their standing values. Neither those nor the current run change.
    ///
    /// It waits at most `timeout` for a place in the queue, and never inside a callback.
    pub fn submit(&self, inputs: &[TensorRef<'_>], timeout: Option<Duration>) -> Result<Run> {
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        let mut own = SmallVec::<[OwnInput; 8]>::new();
        for tensor in inputs {
            let index = self.network().input_index(tensor.name)?;
            tensor.check_for(&self.network().signature.inputs[index])?;
            let Err(place) = own.binary_search_by_key(&index, |other| other.index) else {
                bail!(InvalidArgument, "input {:?} is listed twice", tensor.name);
            };
            own.insert(
                place,
                OwnInput { index, shape: tensor.shape.into(), buffer: self.copy_of(index, tensor.bytes)? },
            );
        }
        let patience = deadline.map_or(Patience::Endless, Patience::Until);
        self.enqueue(Submission { patience, inputs: Some(&own), ..Submission::default() })
    }
}
