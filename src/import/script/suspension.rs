//! Ends a stage at a question, and goes on from there with an answer.

use std::collections::HashMap;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use super::walk::{Need, Stop, Walk};
use super::{Item, Padded, Register, Script, Sequence};
use crate::Result;
use crate::graph::{DType, Layout, NodeId, Tensor, Value};
use crate::import::{Carried, CarriedList, Continuation, Question, Sequel, Stage, TensorList, limits};
use crate::weak_table::wide_hash;

/// A value between two stages: a view of a buffer.
#[derive(Clone, Hash)]
struct Held {
    buffer: Buffer,
    layout: Layout,
    dtype: DType,
}

#[derive(Clone)]
enum Buffer {
    Constant(Tensor),
    /// The next graph's input with this index.
    Input(usize),
}

impl Hash for Buffer {
    fn hash<H: Hasher>(&self, state: &mut H) {
        match self {
            Self::Constant(tensor) => (true, tensor.dtype(), tensor.fingerprint()).hash(state),
            Self::Input(index) => (false, index).hash(state),
        }
    }
}

/// All that the rest of a walk depends on, but for the answer.
#[derive(Hash)]
struct Snapshot {
    position: usize,
    /// The type and the length of each input of the next graph.
    inputs: Vec<(DType, usize)>,
    registers: Vec<(Register, Item<Held>)>,
    asked: Register,
    need: Need,
    /// The type and the shape of an answer that is a tensor.
    answer: (DType, Vec<usize>),
}

struct Suspension {
    script: Arc<Script>,
    snapshot: Snapshot,
}

/// Collects what a stage hands on.
#[derive(Default)]
struct Luggage {
    tensors: Vec<Carried>,
    inputs: Vec<(DType, usize)>,
    input_of_node: HashMap<NodeId, usize>,
    lists: Vec<CarriedList>,
}

impl Luggage {
    /// Keeps the whole buffer behind a value, so that it stays in the memory order that it has.
    fn hold(&mut self, value: &Value) -> Result<Held> {
        let dtype = value.dtype();
        if value.is_empty() {
            let buffer = Buffer::Constant(Tensor::from_bytes(dtype.widened(), &[0], &[])?);
            return Ok(Held { buffer, layout: Layout::dense(value.shape()), dtype });
        }
        match value.known_buffer()? {
            Some(tensor) => Ok(Held { buffer: Buffer::Constant(tensor), layout: value.view().layout.clone(), dtype }),
            None => self.hold_as_input(value),
        }
    }

    fn hold_as_input(&mut self, value: &Value) -> Result<Held> {
        let node = value.view().node;
        let index = *self.input_of_node.entry(node).or_insert(self.tensors.len());
        if index == self.tensors.len() {
            let buffer = value.buffer();
            let place = match value.input_index() {
                Some(input) => Carried::Input(input),
                None => Carried::Output(value.builder().carry(&buffer)?),
            };
            self.tensors.push(place);
            self.inputs.push((buffer.dtype(), buffer.len()));
        }
        Ok(Held { buffer: Buffer::Input(index), layout: value.view().layout.clone(), dtype: value.dtype() })
    }

    /// Keeps a value of which a loop's next trip may know no more than the type and the shape.
    fn hold_as_variable(&mut self, value: &Value) -> Result<Held> {
        if value.is_empty() { self.hold(value) } else { self.hold_as_input(&value.in_own_buffer()?) }
    }

    fn hold_list(&mut self, earlier: Option<usize>, appended: &[Value]) -> Result<usize> {
        let appended = appended.iter().map(|part| part.builder().output("gathered", part)).collect::<Result<_>>()?;
        let list = CarriedList { earlier, appended };
        let is_shared = |other: &CarriedList| earlier.is_some() && *other == list;
        let index = self.lists.iter().position(is_shared).unwrap_or(self.lists.len());
        if index == self.lists.len() {
            self.lists.push(list);
        }
        Ok(index)
    }

    fn hold_item(&mut self, item: &Item, is_variable: bool) -> Result<Item<Held>> {
        match item {
            Item::Sequence(Sequence { list, parts }) if is_variable => {
                Ok(Item::Sequence(Sequence { list: Some(self.hold_list(*list, parts)?), parts: [].into() }))
            }
            Item::Sequence(Sequence { list: Some(list), parts }) => {
                let list = Some(self.hold_list(Some(*list), &[])?);
                Item::Sequence(Sequence { list, parts: parts.clone() }).map(&mut |value| self.hold(value))
            }
            Item::Tensor(value) if is_variable => self.hold_as_variable(value).map(Item::Tensor),
            _ => item.map(&mut |value| self.hold(value)),
        }
    }
}

fn failure(stop: Stop) -> crate::Error {
    match stop {
        Stop::Failed(error) => error,
        Stop::Asks(..) => error!(Internal, "a question depends on another"),
    }
}

/// Adds the outputs that end the walk's stage.
pub fn suspend(walk: &mut Walk<'_>, asked: Register, need: Need) -> Result<Sequel> {
    let mut luggage = Luggage::default();
    let mut registers = Vec::new();
    for register in walk.live_registers() {
        let item = walk.peek(register).expect("a live register is set");
        // The answer takes the place of what is asked for, unless that is only a count.
        if register != asked || need == Need::Count {
            registers.push((register, luggage.hold_item(item, walk.loop_variables.contains(&register))?));
        }
    }
    let item = if need == Need::Count { walk.fetch(asked) } else { walk.read(asked) };
    let (question, answer) = match item.map_err(failure)? {
        Item::Tensor(value) | Item::Padded(Padded { count: value, .. }) => {
            (Question::Output(walk.builder.output("question", &value)?), (value.dtype(), value.shape().to_vec()))
        }
        Item::Sequence(Sequence { list, parts }) => {
            (Question::List(luggage.hold_list(list, &parts)?), (DType::I64, Vec::new()))
        }
        Item::Ranged(_) => bail!(Internal, "a range of lengths spans two stages"),
        Item::Absent => bail!(InvalidModel, "a value that is needed is absent"),
    };
    let snapshot = Snapshot { position: walk.position, inputs: luggage.inputs, registers, asked, need, answer };
    Ok(Sequel {
        tensors: luggage.tensors,
        lists: luggage.lists,
        question,
        output_shapes: settled_output_shapes(walk),
        id: wide_hash(&snapshot),
        rest: Arc::new(Suspension { script: walk.script.clone(), snapshot }),
    })
}

fn settled_output_shapes(walk: &Walk<'_>) -> Vec<Option<Vec<usize>>> {
    let shape = |&(_, register): &(String, Register)| match walk.peek(register)? {
        _ if walk.loop_variables.contains(&register) => None,
        Item::Tensor(value) | Item::Padded(Padded { value, shows_padding: true, .. }) => Some(value.shape().to_vec()),
        _ => None,
    };
    walk.script.outputs.iter().map(shape).collect()
}

impl Suspension {
    /// The asked register's item, now that the answer is there.
    fn answered(&self, walk: &Walk<'_>, answer: &[u8]) -> Result<Item> {
        let Snapshot { asked, need, answer: (dtype, shape), .. } = &self.snapshot;
        let tensor = || walk.builder.constant(Tensor::from_bytes(*dtype, shape, answer)?);
        match (need, walk.peek(*asked)) {
            (Need::Count, Some(Item::Padded(padded))) => {
                Ok(Item::Padded(Padded { count: tensor()?, ..padded.clone() }))
            }
            (Need::Count | Need::Elements, _) => tensor().map(Item::Tensor),
            (Need::Parts | Need::Rows, _) => unpacked(walk, answer, *need),
        }
    }
}

/// A list's tensors, as views of the input that holds their elements.
fn unpacked(walk: &Walk<'_>, description: &[u8], need: Need) -> Result<Item> {
    let streaks = TensorList::streaks(description);
    let dtype = streaks.first().map_or(DType::F32, |streak| streak.dtype);
    let len = streaks.iter().map(|streak| streak.layout.len()).sum();
    let elements = walk.builder.input("gathered", dtype, &[len], None)?;
    let stacks: Vec<Value> = streaks.into_iter().map(|streak| elements.seen_as(streak.layout, dtype)).collect();
    match (need, &stacks[..]) {
        (Need::Rows, [only]) => return Ok(Item::Tensor(only.clone())),
        (Need::Rows, [first, second, ..]) => {
            let [first, second] = [first, second].map(|stack| &stack.shape()[1..]);
            bail!(InvalidModel, "a loop's trips give tensors of shapes {first:?} and {second:?} to be stacked")
        }
        _ => {}
    }
    let count: usize = stacks.iter().map(|stack| stack.shape()[0]).sum();
    let most = limits::ONNX_SEQUENCE;
    ensure!(count <= most, LimitExceeded, "a sequence of {count} tensors is over the limit of {most}");
    let parts = stacks.iter().flat_map(|stack| (0..stack.shape()[0]).map(|index| stack.at(0, index)));
    Ok(Item::sequence(parts.collect::<Result<Vec<_>>>()?))
}

impl Continuation for Suspension {
    fn next_stage(&self, answer: &[u8]) -> Result<Stage> {
        let mut walk = Walk::at(&self.script, self.snapshot.position);
        let builder = walk.builder.clone();
        let inputs = self.snapshot.inputs.iter().map(|&(dtype, len)| builder.input("carried", dtype, &[len], None));
        let inputs = inputs.collect::<Result<Vec<_>>>()?;
        let mut restore = |held: &Held| {
            let buffer = match &held.buffer {
                Buffer::Constant(tensor) => builder.constant(tensor.clone())?,
                Buffer::Input(index) => inputs[*index].clone(),
            };
            Ok(buffer.seen_as(held.layout.clone(), held.dtype))
        };
        for (register, item) in &self.snapshot.registers {
            walk.set(*register, item.map(&mut restore)?);
        }
        let item = self.answered(&walk, answer)?;
        walk.set(self.snapshot.asked, item);
        walk.into_stage()
    }
}
