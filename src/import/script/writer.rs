//! Writes a script. Branches and loops are spelled out here, so that every format shares their meaning.

use std::collections::HashMap;
use std::sync::Arc;

use super::{ABSENT, Halt, Instruction, Item, Operation, Origin, Register, Script, ScriptInput};
use crate::Result;
use crate::graph::{Builder, DType, Tensor, Value};

/// How far apart the counters of two random operations lie: the elements that one can draw before it meets the next.
const DRAWS_PER_OPERATION: i64 = 0x1_9e37_79b9;

pub struct Writer {
    script: Script,
    random_state: Register,
    /// For each loop being written, the variables from before it that it reads.
    open_loops: Vec<(usize, Vec<Register>)>,
}

/// A branch whose end is still to be written.
pub struct Branch {
    jump: usize,
    results: Vec<Register>,
}

/// A loop whose body is being written.
pub struct Loop {
    /// The int64 number of the trip, from 0.
    pub trip: Register,
    /// The values that each trip hands to the next.
    pub carried: Vec<Register>,
    layer: Arc<str>,
    most_trips: Register,
    /// Whether nothing but `most_trips` ends it.
    is_counted: bool,
    goes_on: Register,
    gathered: Vec<Register>,
    head: usize,
}

impl Writer {
    pub fn new() -> Self {
        let script = Script {
            code: Vec::new(),
            origins: Vec::new(),
            lifetimes: Vec::new(),
            inputs: Vec::new(),
            outputs: Vec::new(),
            random_state: None,
            layer_names: HashMap::new(),
            cache_axes: Vec::new(),
        };
        let mut writer = Self { script, random_state: ABSENT, open_loops: Vec::new() };
        writer.variable();
        writer.random_state = writer.variable();
        writer
    }

    fn register(&mut self, origin: Origin) -> Register {
        let position = self.script.code.len();
        self.script.origins.push(origin);
        self.script.lifetimes.push(position..position);
        self.script.origins.len() - 1
    }

    fn variable(&mut self) -> Register {
        self.register(Origin::Variable)
    }

    /// A variable that the next instruction sets.
    fn result(&mut self) -> Register {
        let register = self.variable();
        self.script.lifetimes[register].start += 1;
        register
    }

    fn note_read(&mut self, register: Register) {
        let lifetime = &mut self.script.lifetimes[register];
        lifetime.end = self.script.code.len() + 1;
        if let Some((_, read)) = self.open_loops.iter_mut().find(|(head, _)| lifetime.start <= *head) {
            read.push(register);
        }
    }

    fn emit(&mut self, reads: &[Register], instruction: Instruction) -> usize {
        for &register in reads {
            self.note_read(register);
        }
        self.script.code.push(instruction);
        self.script.code.len() - 1
    }

    fn emit_move(&mut self, from: Vec<Register>, to: Vec<Register>) {
        self.emit(&from.clone(), Instruction::Move { from, to });
    }

    /// The model's next input. All come before the first instruction.
    pub fn input(&mut self, name: &str, dtype: DType, initial: Option<Tensor>) -> Register {
        let register = self.variable();
        self.script.inputs.push(ScriptInput { name: name.into(), dtype, initial, register });
        register
    }

    pub fn weight(&mut self, name: &str, tensor: Result<Tensor>) -> Register {
        self.register(Origin::Stored(Box::new((name.into(), tensor))))
    }

    /// Adds an operation, and gives a register for each output that is wanted.
    pub fn apply(&mut self, mut operation: Operation, wanted: impl Iterator<Item = bool>) -> Vec<Register> {
        let is_fixed = |&input: &Register| input == ABSENT || !matches!(self.script.origins[input], Origin::Variable);
        let is_derived = operation.inputs.iter().all(is_fixed);
        let position = self.script.code.len();
        for is_wanted in wanted {
            operation.outputs.push(match (is_wanted, is_derived) {
                (false, _) => ABSENT,
                (true, true) => self.register(Origin::Derived(position)),
                (true, false) => self.result(),
            });
        }
        let outputs = operation.outputs.clone();
        self.emit(&operation.inputs.clone(), Instruction::Apply(operation));
        outputs
    }

    /// Adds a small operation of the importer's own, on behalf of a layer.
    pub fn compute(
        &mut self,
        layer: &Arc<str>,
        inputs: &[Register],
        lower: impl Fn(&Builder, &[Item]) -> Result<Value> + Send + Sync + 'static,
    ) -> Register {
        self.make(layer, inputs, move |builder, items| Ok(Item::Tensor(lower(builder, items)?)))
    }

    /// As [`Self::compute`], for any item.
    pub fn make(
        &mut self,
        layer: &Arc<str>,
        inputs: &[Register],
        lower: impl Fn(&Builder, &[Item]) -> Result<Item, Halt> + Send + Sync + 'static,
    ) -> Register {
        let lower = move |builder: &Builder, items: Vec<Item>| Ok(vec![lower(builder, &items)?]);
        let operation = Operation {
            operator: "node".into(),
            follows_ranges: false,
            layer: layer.clone(),
            lower: Ok(Box::new(lower)),
            inputs: inputs.to_vec(),
            outputs: Vec::new(),
        };
        self.apply(operation, std::iter::once(true))[0]
    }

    /// Two int64 for one operation's random numbers: the key, and the first counter.
    pub fn random_state(&mut self, layer: &Arc<str>) -> Register {
        self.script.random_state = Some(self.random_state);
        let next = self.compute(layer, &[self.random_state], |builder, items| {
            items[0].tensor()?.add(builder.constant(Tensor::from_slice(&[2], &[0, DRAWS_PER_OPERATION])?)?)
        });
        self.emit_move(vec![next], vec![self.random_state]);
        next
    }

    /// A sequence with a tensor after its last part.
    pub fn append(&mut self, sequence: Register, tensor: Register) -> Register {
        let output = self.result();
        self.emit(&[sequence, tensor], Instruction::Append { sequence, tensor, output });
        output
    }

    /// Has a monitor shown this register's tensor.
    pub fn name_layer(&mut self, register: Register, name: &str) {
        self.script.layer_names.insert(register, name.into());
    }

    /// What follows, up to [`Self::otherwise`], runs if `condition` is true.
    pub fn begin_branch(&mut self, condition: Register) -> Branch {
        Branch { jump: self.emit(&[condition], Instruction::JumpUnless { condition, target: 0 }), results: Vec::new() }
    }

    pub fn otherwise(&mut self, branch: Branch, results: Vec<Register>) -> Branch {
        let joint: Vec<Register> = results.iter().map(|_| self.result()).collect();
        self.emit_move(results, joint.clone());
        let jump = self.emit(&[], Instruction::Jump(0));
        self.land_here(branch.jump);
        Branch { jump, results: joint }
    }

    /// Gives the results of whichever side ran.
    pub fn end_branch(&mut self, branch: Branch, results: Vec<Register>) -> Result<Vec<Register>> {
        let (first, second) = (branch.results.len(), results.len());
        ensure!(first == second, InvalidModel, "its branches have {first} and {second} outputs");
        self.emit_move(results, branch.results.clone());
        self.land_here(branch.jump);
        Ok(branch.results)
    }

    fn land_here(&mut self, jump: usize) {
        let here = self.script.code.len();
        if let Instruction::Jump(target) | Instruction::JumpUnless { target, .. } = &mut self.script.code[jump] {
            *target = here;
        }
    }

    /// Whether trip number `trip` happens. `most_trips` and `condition` may each be absent.
    fn goes_on(&mut self, layer: &Arc<str>, trip: Register, most_trips: Register, condition: Register) -> Register {
        self.compute(layer, &[trip, most_trips, condition], |builder, items| {
            let mut goes_on = builder.full(DType::Bool, &[], 1)?;
            if let Item::Tensor(most) = &items[1] {
                goes_on = items[0].tensor()?.less(most.reshape(&[])?.cast(DType::I64)?)?;
            }
            if let Item::Tensor(condition) = &items[2] {
                goes_on = goes_on.and(&condition.reshape(&[])?.cast(DType::Bool)?)?;
            }
            Ok(goes_on)
        })
    }

    /// What follows, up to [`Self::end_loop`], repeats while a condition holds and at most `most_trips` times; either
    /// may be absent. Each trip gives `gathered` tensors that are stacked, besides the values that it carries.
    pub fn begin_loop(
        &mut self,
        layer: &Arc<str>,
        most_trips: Register,
        condition: Register,
        initial: &[Register],
        gathered: usize,
    ) -> Loop {
        let zero = self.compute(layer, &[], |builder, _| builder.full(DType::I64, &[], 0));
        let starts = self.goes_on(layer, zero, most_trips, condition);
        let empty = self.make(layer, &[], |_, _| Ok(Item::sequence([])));
        let from = [&[zero, starts], initial, &vec![empty; gathered]].concat();
        let variables: Vec<Register> = from.iter().map(|_| self.result()).collect();
        self.emit_move(from, variables.clone());

        let head = self.script.code.len();
        let goes_on = variables[1];
        self.open_loops.push((head, Vec::new()));
        self.emit(&variables, Instruction::Trip { carried: variables.clone(), condition: goes_on });
        self.emit(&[goes_on], Instruction::JumpUnless { condition: goes_on, target: 0 });
        let (carried, gathered) = variables[2..].split_at(initial.len());
        Loop {
            trip: variables[0],
            carried: carried.to_vec(),
            layer: layer.clone(),
            most_trips,
            is_counted: condition == ABSENT,
            goes_on,
            gathered: gathered.to_vec(),
            head,
        }
    }

    /// Begins a loop over the first axis of some tensors, and gives each one's row for the trip.
    pub fn begin_scan(
        &mut self,
        layer: &Arc<str>,
        scanned: &[Register],
        initial: &[Register],
        gathered: usize,
    ) -> (Loop, Vec<Register>) {
        let trips = self.compute(layer, scanned, |builder, items| {
            let lengths = items.iter().map(|item| item.tensor()?.size(0)).collect::<Result<Vec<_>>>()?;
            let agree = !lengths.is_empty() && lengths.iter().all(|&length| length == lengths[0]);
            ensure!(agree, InvalidModel, "the inputs that it scans have the lengths {lengths:?}");
            builder.full(DType::I64, &[], lengths[0] as i64)
        });
        let open = self.begin_loop(layer, trips, ABSENT, initial, gathered);
        let row = |&tensor: &Register| {
            self.compute(layer, &[tensor, open.trip], |_, items| items[0].tensor()?.take(0, items[1].tensor()?))
        };
        let rows = scanned.iter().map(row).collect();
        (open, rows)
    }

    /// `results` are the body's: the next carried values, then the tensors to gather. Gives the last carried values,
    /// and then the stacked tensors, each of which is an empty sequence if there was no trip.
    pub fn end_loop(&mut self, open: Loop, condition: Register, results: &[Register]) -> Result<Vec<Register>> {
        let expected = open.carried.len() + open.gathered.len();
        ensure!(results.len() == expected, InvalidModel, "its body gives {} values, not {expected}", results.len());
        let (carried, tensors) = results.split_at(open.carried.len());
        let next_trip = self.compute(&open.layer, &[open.trip], |_, items| items[0].tensor()?.add(1));
        let goes_on = self.goes_on(&open.layer, next_trip, open.most_trips, condition);
        let mut from = [&[next_trip, goes_on], carried].concat();
        for (&sequence, &tensor) in open.gathered.iter().zip(tensors) {
            from.push(self.append(sequence, tensor));
        }
        self.emit_move(from, [&[open.trip, open.goes_on], &open.carried[..], &open.gathered].concat());
        self.emit(&[], Instruction::Jump(open.head));
        self.land_here(open.head + 1);

        // What a trip reads from before the loop must last for the next trip.
        let (_, read) = self.open_loops.pop().expect("a loop is open");
        for register in read {
            self.script.lifetimes[register].end = self.script.code.len();
        }
        let count = if open.is_counted { open.most_trips } else { ABSENT };
        for &sequence in &open.gathered {
            self.emit(&[sequence], Instruction::Stack { sequence, count });
        }
        Ok([open.carried, open.gathered].concat())
    }

    pub fn finish(mut self, outputs: Vec<(String, Register)>) -> Script {
        for &(_, register) in &outputs {
            self.note_read(register);
        }
        // It differs from trip to trip as a carried value does.
        for instruction in &mut self.script.code {
            if let Instruction::Trip { carried, .. } = instruction {
                carried.extend(self.script.random_state);
            }
        }
        Script { outputs, ..self.script }
    }
}
