//! A predictor's inputs and outputs, in the form that C borrows.

use std::cell::Cell;
use std::ffi::{CString, c_int};
use std::sync::{Arc, Mutex};

use super::arguments::narrow;
use super::guard::c_string;
use super::handles::with_locked;
use crate::Result;
use crate::runtime::{Port, Predictor};

pub struct CPort {
    pub name: CString,
    pub dtype: c_int,
    pub shape: Vec<u32>,
}

impl CPort {
    fn new(port: &Port) -> Result<Self> {
        Ok(Self { name: c_string(&port.name), dtype: port.dtype.flag(), shape: narrow(&port.shape)? })
    }
}

pub struct CPorts {
    pub inputs: Vec<CPort>,
    pub outputs: Vec<CPort>,
    /// The stored weights that C has asked about.
    weights: Mutex<Vec<CPort>>,
}

thread_local! {
    /// Those that this thread last asked about. Another thread may free their handle before it has read the answer.
    static BORROWED: Cell<Option<Arc<CPorts>>> = const { Cell::new(None) };
}

impl CPorts {
    pub fn of(predictor: &Predictor) -> Result<Arc<Self>> {
        let convert = |ports: &[Port]| ports.iter().map(CPort::new).collect::<Result<_>>();
        let inputs = convert(predictor.inputs())?;
        let outputs = convert(predictor.outputs())?;
        Ok(Arc::new(Self { inputs, outputs, weights: Mutex::default() }))
    }

    /// Keeps them for this thread until it borrows others.
    pub fn lend(self: &Arc<Self>) -> &Self {
        let _ = BORROWED.try_with(|borrowed| borrowed.set(Some(self.clone())));
        self
    }

    /// Shows `look` the input or stored weight with this name. What the port points to lasts as long as `self`.
    pub fn with_target<T>(&self, predictor: &Predictor, name: &str, look: impl FnOnce(&CPort) -> T) -> Result<T> {
        let is_named = |port: &CPort| port.name.as_bytes() == name.as_bytes();
        if let Some(port) = self.inputs.iter().find(|port| is_named(port)) {
            return Ok(look(port));
        }
        let port = CPort::new(&*predictor.input_port(name)?)?;
        with_locked(&self.weights, |weights| {
            let index = weights.iter().position(is_named).unwrap_or_else(|| {
                weights.push(port);
                weights.len() - 1
            });
            Ok(look(&weights[index]))
        })
    }
}
