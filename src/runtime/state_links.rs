//! Standing links from a predictor's outputs to its own inputs, which carry a state from each run to the next.

use std::collections::VecDeque;
use std::mem;
use std::sync::{Arc, Weak};

use super::network::Shape;
use super::queue::Queue;
use super::record::Record;
use super::source::{Content, Link, Source};

#[derive(Clone)]
pub(super) struct StateLink {
    pub input: usize,
    pub output: usize,
    /// The input's value after a reset.
    pub start: Source,
}

/// A run that may yet fail, and the values that its outputs replaced, by the index of the input.
struct Checkpoint {
    record: Arc<Record>,
    replaced: Vec<(usize, Source)>,
}

/// It lies under its queue's lock, beside the standing inputs that it works on.
#[derive(Default)]
pub(super) struct StateLinks {
    links: Vec<StateLink>,
    queue: Weak<Queue>,
    /// Oldest first.
    checkpoints: VecDeque<Checkpoint>,
    spare_list: Vec<(usize, Source)>,
}

impl StateLinks {
    pub fn all(&self) -> &[StateLink] {
        &self.links
    }

    /// It replaces any other link to its input, and gives that input a value if it has none.
    pub fn add(&mut self, link: StateLink, queue: &Arc<Queue>, inputs: &mut [Source]) {
        if matches!(inputs[link.input].content, Content::Missing) {
            inputs[link.input] = link.start.clone();
        }
        self.queue = Arc::downgrade(queue);
        self.links.retain(|other| other.input != link.input);
        self.links.push(link);
    }

    pub fn reset(&mut self, inputs: &mut [Source]) {
        self.checkpoints.clear();
        for link in &self.links {
            inputs[link.input] = link.start.clone();
        }
    }

    /// Puts back what the runs that have failed replaced, so that the next run goes on from the last good state.
    pub fn undo_failures(&mut self, inputs: &mut [Source]) {
        while let Some(Checkpoint { record, mut replaced }) =
            self.checkpoints.pop_front_if(|it| it.record.is_finished())
        {
            if record.status().is_err() {
                for (input, earlier) in replaced.drain(..) {
                    let successor = self.checkpoints.front_mut().map(|next| &mut next.replaced[..]).unwrap_or_default();
                    let kept = successor.iter_mut().find(|(other, _)| *other == input).map(|(_, source)| source);
                    let value = kept.unwrap_or(&mut inputs[input]);
                    if matches!(&value.content, Content::Output(link) if Arc::ptr_eq(&link.record, &record)) {
                        *value = earlier;
                    }
                }
            }
            replaced.clear();
            self.spare_list = replaced;
        }
    }

    /// Makes the linked outputs of a run that has just been queued the inputs of later ones.
    pub fn follow(&mut self, record: &Arc<Record>, inputs: &mut [Source]) {
        if self.links.is_empty() {
            return;
        }
        let mut replaced = mem::take(&mut self.spare_list);
        for &StateLink { input, output, .. } in &self.links {
            let link = Link { record: record.clone(), index: output, queue: self.queue.clone(), shape: None };
            let value = Source { shape: Shape::from_slice(&inputs[input].shape), content: Content::Output(link) };
            replaced.push((input, mem::replace(&mut inputs[input], value)));
        }
        self.checkpoints.push_back(Checkpoint { record: record.clone(), replaced });
    }
}
