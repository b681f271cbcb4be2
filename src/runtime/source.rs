//! The value of an input, with its shape.

use std::sync::{Arc, Weak};

use super::network::{Network, Shape};
use super::ports::check_count;
use super::queue::Queue;
use super::record::{Output, Record};
use crate::Result;
use crate::backend::Buffer;
use crate::import::InputSpec;

#[derive(Clone)]
pub(super) struct Source {
    /// For an output of a run, the shape that stood before, which holds unless the input follows its source.
    pub shape: Shape,
    pub content: Content,
}

#[derive(Clone)]
pub(super) enum Content {
    /// It has never had a value, nor even a shape.
    Missing,
    /// Zeros or a stored weight, since it has never been set.
    Initial(Arc<dyn Buffer>),
    Buffer(Arc<dyn Buffer>),
    Output(Link),
}

/// An output of a run, which may not have finished yet.
#[derive(Clone)]
pub(super) struct Link {
    pub record: Arc<Record>,
    pub index: usize,
    pub queue: Weak<Queue>,
    /// The output's shape, if that was known when the link was made.
    pub shape: Option<Shape>,
}

impl Link {
    /// Of a run that has succeeded.
    pub fn output(&self) -> &Output {
        &self.record.outputs.get().expect("the run has succeeded")[self.index]
    }
}

impl Source {
    pub fn initial(network: &Network, index: usize) -> Self {
        let content = network.initial_inputs[index].clone().map_or(Content::Missing, Content::Initial);
        Self { shape: network.inputs[index].shape[..].into(), content }
    }

    pub fn is_settled(&self) -> bool {
        if let Content::Output(link) = &self.content { link.record.is_finished() } else { true }
    }

    /// The shape that a run gives the input; `None` if that is not known yet.
    pub fn known_shape<'a>(&'a self, input: &InputSpec) -> Result<Option<&'a [usize]>> {
        let link = match &self.content {
            Content::Missing => return Ok(None),
            Content::Output(link) => link,
            _ => return Ok(Some(&self.shape)),
        };
        let delivered = link.record.outputs.get().map(|outputs| &outputs[link.index].shape);
        match delivered.or(link.shape.as_ref()) {
            Some(shape) if input.follows_source && input.accepts(shape) => Ok(Some(shape)),
            Some(shape) => {
                check_count("input", &input.port.name, input.port.dtype, &self.shape, shape.iter().product())?;
                Ok(Some(&self.shape))
            }
            None => Ok((!input.follows_source).then_some(&self.shape)),
        }
    }
}
