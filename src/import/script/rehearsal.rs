//! Follows all of a script once, without running anything: both sides of each open branch, one trip of each loop, and
//! a guess for each answer. That shows what is refused, the outputs' types, and the shapes that no guess touches.

use std::collections::HashSet;
use std::sync::Arc;

use super::refusals::Refusals;
use super::walk::{Need, Stop, Walk};
use super::{Instruction, Item, Operation, Origin, Padded, Register, Script, Sequence};
use crate::graph::{DType, Value};
use crate::{ErrorCode, Result};

/// The true size guessed for a padded tensor. Sizes 0 and 1 are special to too many operators.
const GUESSED_COUNT: usize = 3;

pub struct Findings {
    pub refusals: Refusals,
    /// For each output of the model; `None` if a refusal or a wrong guess hid it.
    pub outputs: Vec<Option<FoundOutput>>,
}

pub struct FoundOutput {
    pub dtype: DType,
    pub shape: Vec<usize>,
    /// Whether every run on the rehearsed shapes gives that shape.
    pub is_certain: bool,
}

struct Rehearsal<'a> {
    walk: Walk<'a>,
    /// For each register, whether its shape, or what is known of its elements, rests on a guess.
    is_guessed: Vec<bool>,
    /// Where the other sides start of the branches that were certain to be taken.
    untaken: HashSet<usize>,
    refusals: Refusals,
}

impl Script {
    pub fn rehearse(self: &Arc<Self>, shapes: &[&[usize]], shapes_are_guessed: bool) -> Result<Findings> {
        let mut rehearsal = Rehearsal {
            walk: Walk::from_start(self, shapes)?,
            is_guessed: vec![false; self.origins.len()],
            untaken: HashSet::new(),
            refusals: Refusals::default(),
        };
        for input in &self.inputs {
            rehearsal.is_guessed[input.register] = shapes_are_guessed;
        }
        let mut position = 0;
        while let Some(instruction) = self.code.get(position) {
            position = rehearsal.step(position, instruction).unwrap_or(position + 1);
        }
        let outputs = self.outputs.iter().map(|(name, register)| rehearsal.output(name, *register)).collect();
        Ok(Findings { refusals: rehearsal.refusals, outputs })
    }
}

impl Rehearsal<'_> {
    /// Gives the next position if the instruction jumps.
    fn step(&mut self, position: usize, instruction: &Instruction) -> Option<usize> {
        match instruction {
            Instruction::Apply(operation) => self.apply(operation),
            Instruction::Move { from, to } => self.merge(from, to),
            &Instruction::JumpUnless { condition, target } if self.has(condition) && !self.is_guessed[condition] => {
                if !self.walk.truth(condition).ok()?? {
                    return Some(target);
                }
                self.untaken.insert(target);
            }
            Instruction::JumpUnless { .. } => {}
            &Instruction::Jump(target) => {
                return (target > position && self.untaken.contains(&(position + 1))).then_some(target);
            }
            Instruction::Trip { carried, .. } => {
                for &register in carried {
                    self.forget_elements(register);
                }
            }
            &Instruction::Append { sequence, tensor, output } => {
                self.has(tensor).then(|| self.attempt(|walk| walk.append(sequence, tensor, output)))?.ok()?;
                self.is_guessed[output] = self.is_guessed[tensor];
            }
            &Instruction::Stack { sequence, count } => self.stack(sequence, count)?,
        }
        None
    }

    /// Whether the register holds something. A weight that we cannot hold is a refusal.
    fn has(&mut self, register: Register) -> bool {
        let script = self.walk.script;
        if let Origin::Stored(stored) = &script.origins[register] {
            if let (name, Err(error)) = &**stored {
                self.refusals.add("a weight", error.message(), name);
            }
            return self.walk.fetch(register).is_ok();
        }
        self.walk.peek(register).is_some()
    }

    /// Repeats `work` with a guess for each question that it asks.
    fn attempt<T>(&mut self, work: impl Fn(&mut Walk<'_>) -> Result<T, Stop>) -> Result<T> {
        loop {
            match work(&mut self.walk) {
                Ok(result) => return Ok(result),
                Err(Stop::Failed(error)) => return Err(error),
                Err(Stop::Asks(register, need)) => self.guess(register, need)?,
            }
        }
    }

    fn guess(&mut self, register: Register, need: Need) -> Result<()> {
        let item = if need == Need::Count { self.walk.fetch(register) } else { self.walk.read(register) };
        let guess = match item {
            Ok(Item::Tensor(value)) if !value.is_constant() => Item::Tensor(value.full_like(1)?),
            Ok(Item::Padded(padded)) => {
                let count = padded.value.size(padded.axis)?.min(GUESSED_COUNT);
                Item::Padded(Padded { count: padded.count.full_like(count as i64)?, ..padded })
            }
            _ => bail!(Internal, "there is no guess to make"),
        };
        self.walk.set(register, guess);
        self.is_guessed[register] = true;
        Ok(())
    }

    fn apply(&mut self, operation: &Operation) {
        let mut has_inputs = true;
        for &input in &operation.inputs {
            has_inputs &= self.has(input);
        }
        // Past a refusal or a wrong guess nothing is known, and operators are judged by their names alone.
        if (has_inputs || operation.lower.is_err())
            && let Err(error) = self.attempt(|walk| walk.apply(operation))
            && error.code() == ErrorCode::Unsupported
        {
            self.refusals.add(&operation.operator, error.message(), &operation.layer);
        }
        // A sequence may have been through a loop, of which there was only one trip.
        let is_doubtful =
            |&input: &Register| self.is_guessed[input] || matches!(self.walk.peek(input), Some(Item::Sequence(_)));
        let is_guessed = operation.inputs.iter().any(is_doubtful);
        for &output in operation.outputs.iter().filter(|&&output| output != super::ABSENT) {
            self.is_guessed[output] = is_guessed;
        }
    }

    /// Moves values into registers that may hold those of the branch's other side, or of the trip before.
    fn merge(&mut self, from: &[Register], to: &[Register]) {
        let mut moved = Vec::new();
        let mut agree = true;
        for (&source, &target) in from.iter().zip(to) {
            let item = self.has(source).then(|| self.attempt(|walk| walk.read(source)).ok()).flatten();
            let other = self.walk.peek(target);
            agree &= match (&item, other) {
                (Some(Item::Tensor(new)), Some(Item::Tensor(old))) => new.shape() == old.shape(),
                (item, _) => item.is_some(),
            };
            moved.push((item, other.is_some(), self.is_guessed[source]));
        }
        for (&target, (item, was_set, is_guessed)) in to.iter().zip(moved) {
            self.is_guessed[target] |= is_guessed || !agree;
            if let Some(item) = item {
                self.walk.set(target, item);
            }
            if was_set {
                self.forget_elements(target);
            }
        }
    }

    fn forget_elements(&mut self, register: Register) {
        if let Some(Item::Tensor(value)) = self.walk.peek(register)
            && let Ok(unknown) = self.walk.builder.input("unknown", value.dtype(), value.shape(), None)
        {
            self.walk.set(register, Item::Tensor(unknown));
        }
    }

    fn stack(&mut self, sequence: Register, count: Register) -> Option<()> {
        let known = self.has(count) && !self.is_guessed[count];
        let count = self.walk.peek(count).filter(|_| known).and_then(|item| item.tensor().ok()?.to_tensor().ok()?);
        let count = count.and_then(|tensor| usize::try_from(tensor.scalars().next()?.as_i64()).ok());
        self.is_guessed[sequence] |= count.is_none_or(|count| count == 0);
        let Item::Sequence(Sequence { parts, .. }) = self.walk.peek(sequence)? else { return None };
        let part: &Value = parts.last()?;
        let shape = [&[count.unwrap_or(GUESSED_COUNT)], part.shape()].concat();
        let stack = self.walk.builder.input("unknown", part.dtype(), &shape, None).ok()?;
        self.walk.set(sequence, Item::Tensor(stack));
        Some(())
    }

    fn output(&mut self, name: &str, register: Register) -> Option<FoundOutput> {
        if !self.has(register) {
            return None;
        }
        // Readers may have guessed the true size of what the caller gets with its padding.
        let value = self.attempt(|walk| walk.output(name, register));
        if let (Err(error), false) = (&value, self.is_guessed[register]) {
            self.refusals.add("an output", error.message(), name);
        }
        let value = value.ok()?;
        Some(FoundOutput {
            dtype: value.dtype(),
            shape: value.shape().to_vec(),
            is_certain: !self.is_guessed[register],
        })
    }
}
