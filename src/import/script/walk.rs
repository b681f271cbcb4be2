//! Follows a script and builds one stage's graph, up to the end or to a question that only a run can answer.

use std::sync::Arc;

use super::{ABSENT, Halt, Instruction, Item, Operation, Origin, Padded, Register, Script, Sequence, suspension};
use crate::graph::{Builder, DType, Value};
use crate::import::{LengthRange, Lowerer, RangedStage, Stage, limits};
use crate::{Error, Result};

/// What exported transformers and image networks lower to, weights included.
const NODES_PER_INSTRUCTION: usize = 3;

/// What the walk must know of a register to go on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Need {
    /// The elements of its tensor.
    Elements,
    /// The true size of its padded tensor.
    Count,
    /// The shapes of its sequence's parts.
    Parts,
    /// The same, to stack them.
    Rows,
}

pub enum Stop {
    Asks(Register, Need),
    Failed(Error),
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

pub struct Walk<'a> {
    pub script: &'a Arc<Script>,
    pub builder: Builder,
    /// The next instruction.
    pub position: usize,
    registers: Vec<Option<Item>>,
    /// The registers that have been set, some more than once.
    written: Vec<Register>,
    /// The values of the loop whose head ended the stage.
    pub loop_variables: &'a [Register],
    /// The values for a monitor, with their names.
    layers: Vec<(&'a str, Value)>,
    is_first_stage: bool,
    /// Whether the graph is for a range of cache lengths, and so cannot end at a question.
    is_ranged: bool,
    pub has_guessed_a_branch: bool,
    /// Of all sequences so far. A few operations can copy a long one many times.
    sequence_parts: usize,
}

impl Lowerer for Script {
    fn first_stage(self: Arc<Self>, shapes: &[&[usize]]) -> Result<Stage> {
        Walk::from_start(&self, shapes)?.into_stage()
    }

    fn cache_axes(&self) -> &[Option<usize>] {
        &self.cache_axes
    }

    fn ranged_stage(self: Arc<Self>, range: &LengthRange) -> Result<RangedStage> {
        self.lower_range(range)
    }
}

impl<'a> Walk<'a> {
    /// With no register set.
    pub fn at(script: &'a Arc<Script>, position: usize) -> Self {
        let mut registers = vec![None; script.origins.len()];
        registers[ABSENT] = Some(Item::Absent);
        Self {
            script,
            builder: Builder::with_capacity(NODES_PER_INSTRUCTION * (script.code.len() - position)),
            position,
            registers,
            written: Vec::new(),
            loop_variables: &[],
            layers: Vec::new(),
            is_first_stage: false,
            is_ranged: false,
            has_guessed_a_branch: false,
            sequence_parts: 0,
        }
    }

    /// At the start, with no register set.
    pub fn for_range(script: &'a Arc<Script>) -> Self {
        Self { is_first_stage: true, is_ranged: true, ..Self::at(script, 0) }
    }

    pub fn from_start(script: &'a Arc<Script>, shapes: &[&[usize]]) -> Result<Self> {
        let mut walk = Self { is_first_stage: true, ..Self::at(script, 0) };
        for (input, shape) in script.inputs.iter().zip(shapes) {
            let value = walk.builder.input(&input.name, input.dtype, shape, input.initial.clone())?;
            walk.set(input.register, Item::Tensor(value));
        }
        if let Some(register) = script.random_state {
            walk.set(register, Item::Tensor(walk.builder.input("random state", DType::I64, &[2], None)?));
        }
        Ok(walk)
    }

    pub fn set(&mut self, register: Register, item: Item) {
        if register != ABSENT {
            self.registers[register] = Some(item);
            self.written.push(register);
        }
    }

    pub fn peek(&self, register: Register) -> Option<&Item> {
        self.registers[register].as_ref()
    }

    /// The variables that later instructions read, in order.
    pub fn live_registers(&self) -> Vec<Register> {
        let is_live = |&register: &Register| self.script.lifetimes[register].contains(&self.position);
        let is_variable = |&register: &Register| matches!(self.script.origins[register], Origin::Variable);
        let mut live: Vec<Register> = self.written.iter().copied().filter(is_live).filter(is_variable).collect();
        live.sort_unstable();
        live.dedup();
        live
    }

    /// The register's item as it is held. A weight, or what derives from weights, enters the graph when first read.
    pub fn fetch(&mut self, register: Register) -> Result<Item, Stop> {
        if let Some(item) = self.peek(register) {
            return Ok(item.clone());
        }
        let script = self.script;
        let mut pending = vec![register];
        while let Some(&next) = pending.last() {
            match &script.origins[next] {
                _ if self.peek(next).is_some() => drop(pending.pop()),
                Origin::Variable => return Err(error!(Internal, "a value is read before it is computed").into()),
                Origin::Stored(stored) => {
                    let (name, tensor) = &**stored;
                    let tensor = tensor.clone().map_err(|error| error.context(format_args!("weight '{name}'")))?;
                    self.set(next, Item::Tensor(self.builder.constant(tensor)?));
                }
                &Origin::Derived(position) => {
                    let Instruction::Apply(operation) = &script.code[position] else { unreachable!("it is derived") };
                    let waiting = pending.len();
                    pending.extend(operation.inputs.iter().filter(|&&input| self.peek(input).is_none()));
                    if pending.len() == waiting {
                        self.apply_in_context(operation)?;
                    }
                }
            }
        }
        self.fetch(register)
    }

    /// The register's item as an operation gets it.
    pub fn read(&mut self, register: Register) -> Result<Item, Stop> {
        match self.fetch(register)? {
            Item::Padded(Padded { value, axis, count, .. }) => {
                let count = count.to_tensor()?.ok_or(Stop::Asks(register, Need::Count))?;
                Ok(Item::Tensor(value.slice(axis, 0..count.get(0).as_i64() as usize)?))
            }
            item => Ok(item),
        }
    }

    /// Whether the register's one element is true, if that is known.
    pub fn truth(&mut self, register: Register) -> Result<Option<bool>, Stop> {
        let item = self.read(register)?;
        let value = item.tensor()?;
        if value.len() != 1 {
            return Err(error!(InvalidModel, "a condition has {} elements, not one", value.len()).into());
        }
        Ok(value.to_tensor()?.map(|tensor| tensor.get(0).is_true()))
    }

    /// Whether the branch for a true condition is taken. A decoder whose caller says if there is a cache is taken to
    /// have one where its caches are not empty, and a check holds each run to that.
    fn takes_branch(&mut self, condition: Register) -> Result<bool, Stop> {
        if let Some(truth) = self.truth(condition)? {
            return Ok(truth);
        }
        let item = self.read(condition)?;
        let flag = item.tensor()?;
        if !self.is_ranged || flag.input_index().is_none() {
            return Err(Stop::Asks(condition, Need::Elements));
        }
        self.builder.check(&flag.not()?, "the other branch is taken")?;
        self.has_guessed_a_branch = true;
        Ok(true)
    }

    pub fn apply(&mut self, operation: &Operation) -> Result<(), Stop> {
        let lower = operation.lower.as_ref().map_err(|reason| error!(Unsupported, "{reason}"))?;
        let mut inputs = Vec::with_capacity(operation.inputs.len());
        for &input in &operation.inputs {
            inputs.push(self.read(input)?);
        }
        if !operation.follows_ranges && inputs.iter().any(|input| matches!(input, Item::Ranged(_))) {
            return Err(error!(Unsupported, "it has no rule for a range of lengths").into());
        }
        self.builder.enter_layer(operation.layer.clone());
        let mut results = match lower(&self.builder, inputs) {
            Ok(results) => results.into_iter(),
            Err(Halt::Failed(error)) => return Err(error.into()),
            Err(Halt::Needs(index)) => {
                let register = operation.inputs[index];
                let is_sequence = matches!(self.peek(register), Some(Item::Sequence(_)));
                return Err(Stop::Asks(register, if is_sequence { Need::Parts } else { Need::Elements }));
            }
        };
        for (index, &output) in operation.outputs.iter().enumerate() {
            match results.next() {
                Some(item) => self.set_result(output, item)?,
                None if output == ABSENT => {}
                None => return Err(error!(InvalidModel, "it has no output {index} to give").into()),
            }
        }
        Ok(())
    }

    fn set_result(&mut self, register: Register, item: Item) -> Result<()> {
        if let Item::Sequence(sequence) = &item {
            self.sequence_parts += sequence.parts.len();
            let most = limits::SOURCE_NODES;
            ensure!(self.sequence_parts <= most, LimitExceeded, "sequences expand past the limit of {most} tensors");
        }
        if let Item::Tensor(value) | Item::Padded(Padded { value, shows_padding: true, .. }) = &item
            && !self.script.layer_names.is_empty()
            && let Some(name) = self.script.layer_names.get(&register).filter(|_| !value.is_constant())
        {
            self.layers.push((name, value.clone()));
        }
        self.set(register, item);
        Ok(())
    }

    fn apply_in_context(&mut self, operation: &Operation) -> Result<(), Stop> {
        // First, so that a fault of an input is not laid at this operation's door.
        if !self.script.is_deferred(operation) {
            for &input in &operation.inputs {
                if self.peek(input).is_none() {
                    self.fetch(input)?;
                }
            }
        }
        self.apply(operation).map_err(|stop| match stop {
            Stop::Failed(error) => error.context(format_args!("{} '{}'", operation.operator, operation.layer)).into(),
            question => question,
        })
    }

    pub fn append(&mut self, sequence: Register, tensor: Register, output: Register) -> Result<(), Stop> {
        let Item::Sequence(Sequence { list, parts }) = self.read(sequence)? else { unreachable!("a loop made it") };
        let parts = parts.iter().chain([self.read(tensor)?.tensor()?]).cloned().collect();
        self.set(output, Item::Sequence(Sequence { list, parts }));
        Ok(())
    }

    /// Executes the next instruction, and moves on.
    fn step(&mut self, instruction: &'a Instruction) -> Result<(), Stop> {
        let mut next = self.position + 1;
        match instruction {
            Instruction::Apply(operation) if self.script.is_deferred(operation) => {}
            Instruction::Apply(operation) => self.apply_in_context(operation)?,
            Instruction::Move { from, to } => {
                let mut items = Vec::with_capacity(from.len());
                for &register in from {
                    // A branch that the shapes alone decide leaves no trace, not even on padding.
                    items.push(if self.is_first_stage { self.fetch(register) } else { self.read(register) }?);
                }
                for (&register, item) in to.iter().zip(items) {
                    self.set(register, item);
                }
            }
            &Instruction::JumpUnless { condition, target } => {
                if !self.takes_branch(condition)? {
                    next = target;
                }
            }
            &Instruction::Jump(target) => next = target,
            Instruction::Trip { carried, condition } => {
                for &register in carried {
                    if self.peek(register).is_some() {
                        let item = self.read(register)?;
                        self.set(register, item);
                    }
                }
                if self.truth(*condition)? != Some(false) {
                    self.position = next;
                    self.loop_variables = carried;
                    return Err(Stop::Asks(*condition, Need::Elements));
                }
            }
            &Instruction::Append { sequence, tensor, output } => self.append(sequence, tensor, output)?,
            &Instruction::Stack { sequence, .. } => {
                if let Item::Sequence(Sequence { list, parts }) = self.read(sequence)?
                    && (list.is_some() || !parts.is_empty())
                {
                    return Err(Stop::Asks(sequence, Need::Rows));
                }
            }
        }
        self.position = next;
        Ok(())
    }

    /// The tensor that the caller gets for an output of the model.
    pub fn output(&mut self, name: &str, register: Register) -> Result<Value, Stop> {
        match self.fetch(register)? {
            Item::Padded(Padded { value, shows_padding: true, .. }) => Ok(value),
            Item::Tensor(_) | Item::Padded(_) => Ok(self.read(register)?.tensor()?.clone()),
            _ => Err(error!(Unsupported, "output '{name}' is not a tensor").into()),
        }
    }

    pub fn follow_code(&mut self) -> Result<(), Stop> {
        let script = self.script;
        while let Some(instruction) = script.code.get(self.position) {
            self.step(instruction)?;
        }
        Ok(())
    }

    fn follow(&mut self) -> Result<Vec<Value>, Stop> {
        let script = self.script;
        self.follow_code()?;
        script.outputs.iter().map(|(name, register)| self.output(name, *register)).collect()
    }

    pub fn into_stage(mut self) -> Result<Stage> {
        let sequel = match self.follow() {
            Ok(outputs) => {
                for ((name, _), value) in self.script.outputs.iter().zip(&outputs) {
                    self.builder.output(name, value)?;
                }
                None
            }
            Err(Stop::Asks(register, need)) => Some(suspension::suspend(&mut self, register, need)?),
            Err(Stop::Failed(error)) => return Err(error),
        };
        for (name, value) in &self.layers {
            self.builder.output(name, value)?;
        }
        Ok(Stage { layer_count: self.layers.len(), graph: self.builder.finish(), sequel })
    }
}
