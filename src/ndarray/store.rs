//! The elements that an array shares with its slices and its reshaped views.

use std::mem;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};

use super::launcher::{Value, Writer};
use crate::graph::Bytes;
use crate::lock::lock;
use crate::runtime::Tensor;
use crate::{DType, Error, Result};

/// Stores whose address the caller has, and which a run has yet to fill.
static AWAITING_COPY: Mutex<Vec<Arc<Store>>> = Mutex::new(Vec::new());

pub struct Store {
    pub dtype: DType,
    pub byte_len: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    memory: Memory,
    /// The run whose output is to replace the memory's content.
    pending: Option<(Arc<Writer>, usize)>,
    /// Why the last write failed. Readers get it until the next.
    failure: Option<Error>,
    /// Whether the content is a trained parameter from a checkpoint.
    is_checkpointed: bool,
}

#[derive(Default)]
enum Memory {
    /// Zeros that take no memory, as most arrays for gradients stay.
    #[default]
    Blank,
    /// Runs and other stores may hold it too.
    Shared(Tensor),
    Own(Bytes),
    /// The caller has its address, and may read or write there at any time. It never moves again.
    Exposed(Bytes),
}

impl State {
    fn is_written_by(&self, writer: &Arc<Writer>, index: usize) -> bool {
        self.pending.as_ref().is_some_and(|(own, own_index)| Arc::ptr_eq(own, writer) && *own_index == index)
    }

    fn hold(&mut self, tensor: Tensor) {
        match &mut self.memory {
            Memory::Exposed(bytes) => bytes.copy_from_slice(tensor.bytes()),
            memory => *memory = Memory::Shared(tensor),
        }
    }

    fn bytes_mut(&mut self, len: usize) -> Result<&mut Bytes> {
        match &self.memory {
            Memory::Blank => self.memory = Memory::Own(Bytes::zeroed(len)?),
            Memory::Shared(tensor) => self.memory = Memory::Own(Bytes::copy_of(tensor.bytes())?),
            Memory::Own(_) | Memory::Exposed(_) => {}
        }
        let (Memory::Own(bytes) | Memory::Exposed(bytes)) = &mut self.memory else { unreachable!() };
        Ok(bytes)
    }
}

impl Store {
    pub fn blank(dtype: DType, byte_len: usize) -> Self {
        Self { dtype, byte_len, state: Mutex::default() }
    }

    pub fn holding(tensor: Tensor) -> Self {
        let (dtype, byte_len) = (tensor.dtype(), tensor.bytes().len());
        Self { dtype, byte_len, state: Mutex::new(State { memory: Memory::Shared(tensor), ..State::default() }) }
    }

    pub fn is_checkpointed(&self) -> bool {
        lock(&self.state).is_checkpointed
    }

    pub fn mark_checkpointed(&self) {
        lock(&self.state).is_checkpointed = true;
    }

    pub fn writer(&self) -> Option<Arc<Writer>> {
        lock(&self.state).pending.as_ref().map(|(writer, _)| writer.clone())
    }

    /// Waits for the writer and takes its output in, or its failure.
    fn settled(&self) -> Result<MutexGuard<'_, State>> {
        loop {
            let state = lock(&self.state);
            let Some((writer, index)) = state.pending.clone() else {
                return state.failure.clone().map_or(Ok(state), Err);
            };
            drop(state);
            self.take_in(&writer, index);
        }
    }

    /// Waits for that output, and makes it the content unless a later write has come between.
    fn take_in(&self, writer: &Arc<Writer>, index: usize) {
        if !lock(&self.state).is_written_by(writer, index) {
            return;
        }
        let output = writer.run.output_tensor(index);
        let mut state = lock(&self.state);
        if state.is_written_by(writer, index) {
            state.pending = None;
            match output {
                Ok(tensor) => state.hold(tensor),
                Err(error) => state.failure = Some(error),
            }
        }
    }

    pub fn wait(&self) -> Result<()> {
        self.settled().map(drop)
    }

    /// Whether reading would not wait.
    pub fn is_ready(&self) -> bool {
        let Some((writer, index)) = lock(&self.state).pending.clone() else { return true };
        let is_ready = writer.run.is_ready();
        if is_ready {
            self.take_in(&writer, index);
        }
        is_ready
    }

    /// Calls `waiter` once the write that is now the last has happened.
    pub fn then(self: &Arc<Self>, waiter: impl FnOnce(Result<()>) + Send + 'static) -> Result<()> {
        let state = lock(&self.state);
        let Some((writer, index)) = state.pending.clone() else {
            let status = state.failure.clone().map_or(Ok(()), Err);
            drop(state);
            waiter(status);
            return Ok(());
        };
        drop(state);
        let (store, same_writer) = (self.clone(), writer.clone());
        writer.then(Box::new(move |status| {
            store.take_in(&same_writer, index);
            waiter(status);
        }))
    }

    /// Shows `look` these bytes, once their writer has finished.
    pub fn read<T>(&self, range: Range<usize>, look: impl FnOnce(&[u8]) -> T) -> Result<T> {
        let mut state = self.settled()?;
        Ok(match &state.memory {
            Memory::Shared(tensor) => look(&tensor.bytes()[range]),
            _ => look(&state.bytes_mut(self.byte_len)?[range]),
        })
    }

    /// The whole content as it stands, which later writes leave alone. Never waits.
    pub fn value(&self) -> Result<Value> {
        let mut state = lock(&self.state);
        if let Some((writer, index)) = &state.pending {
            return Ok(Value::Output(writer.clone(), *index));
        }
        state.failure.clone().map_or(Ok(()), Err)?;
        let shape = [self.byte_len / self.dtype.size()];
        let tensor = match &state.memory {
            Memory::Shared(tensor) => return Ok(Value::Tensor(tensor.clone())),
            Memory::Exposed(bytes) => return Tensor::from_bytes(self.dtype, &shape, bytes).map(Value::Tensor),
            Memory::Blank => Tensor::build(self.dtype, &shape, |_| Ok(()))?,
            Memory::Own(_) => {
                let Memory::Own(bytes) = mem::take(&mut state.memory) else { unreachable!() };
                Tensor::within(Arc::new(bytes), 0, self.dtype, &shape)?
            }
        };
        state.memory = Memory::Shared(tensor.clone());
        Ok(Value::Tensor(tensor))
    }

    /// Replaces the whole content by a value of its type and length, or by a failure. Never waits.
    pub fn assign(self: &Arc<Self>, value: Result<Value>) -> Result<()> {
        let mut state = lock(&self.state);
        // It may be the last to hold a predictor, which is dropped without the lock.
        let _replaced = state.pending.take();
        state.failure = None;
        state.is_checkpointed = false;
        match value {
            Ok(Value::Tensor(tensor)) => state.hold(tensor),
            Ok(Value::Output(writer, index)) => state.pending = Some((writer, index)),
            Err(error) => state.failure = Some(error),
        }
        let is_watched = state.pending.is_some() && matches!(state.memory, Memory::Exposed(_));
        drop(state);
        if !is_watched {
            return Ok(());
        }
        // The caller may look at the memory without another call on the array.
        let mut awaiting = lock(&AWAITING_COPY);
        awaiting.retain(|store| store.writer().is_some() && !Arc::ptr_eq(store, self));
        awaiting.push(self.clone());
        drop(awaiting);
        self.then(drop)
    }

    /// Replaces part of the content, once the writer of the rest has finished.
    pub fn write(&self, start: usize, bytes: &[u8]) -> Result<()> {
        self.settled()?.bytes_mut(self.byte_len)?[start..][..bytes.len()].copy_from_slice(bytes);
        Ok(())
    }

    /// Waits for the writer, and gives the address at which the content stays from now on.
    pub fn expose(&self) -> Result<*mut u8> {
        let mut state = self.settled()?;
        state.bytes_mut(self.byte_len)?;
        let (Memory::Own(mut bytes) | Memory::Exposed(mut bytes)) = mem::take(&mut state.memory) else {
            unreachable!()
        };
        let address = bytes.as_mut_ptr();
        state.memory = Memory::Exposed(bytes);
        Ok(address)
    }
}

/// Brings the outputs of finished runs to the addresses that callers have.
pub fn settle_exposed() {
    let stores = lock(&AWAITING_COPY).clone();
    for store in stores {
        store.is_ready();
    }
    lock(&AWAITING_COPY).retain(|store| store.writer().is_some());
}
