//! A predictor's inputs and outputs, in the form that C borrows.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::ffi::{CString, c_int};
use std::sync::{Arc, Mutex};

use smallvec::SmallVec;

use super::arguments::narrow;
use super::guard::c_string;
use super::handles::with_locked;
use crate::Result;
use crate::runtime::{Port, Predictor};

pub type CShape = SmallVec<[u32; 6]>;

pub fn c_shape(shape: &[usize]) -> Result<CShape> {
    let sizes: Result<_, _> = shape.iter().map(|&size| u32::try_from(size)).collect();
    sizes.or_else(|_| narrow(shape).map(CShape::from_vec))
}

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

/// The shape that C was last given for an output or an input, where that is not the one of creation.
type LentShape = Mutex<Arc<CShape>>;

pub struct CPorts {
    /// As at creation.
    pub inputs: Vec<CPort>,
    pub outputs: Vec<CPort>,
    output_shapes: Vec<LentShape>,
    /// The inputs and stored weights that C has asked for by name, as they were then.
    targets: Mutex<HashMap<String, Arc<(CPort, LentShape)>>>,
}

thread_local! {
    /// What this thread last asked about. Another thread may free or replace it before this one has read the answer.
    static BORROWED: Cell<Option<Arc<CPorts>>> = const { Cell::new(None) };
    static BORROWED_SHAPE: RefCell<Option<Arc<CShape>>> = const { RefCell::new(None) };
}

/// The sizes of `port` if they are these, and else a copy that lasts until `slot` is given others.
fn lend_shape(port: &CPort, slot: &LentShape, shape: &[usize]) -> Result<*const u32> {
    let shape = c_shape(shape)?;
    if *shape == *port.shape {
        return Ok(port.shape.as_ptr());
    }
    let _ = BORROWED_SHAPE.try_with(RefCell::take);
    let lent = with_locked(slot, |lent| {
        if **lent != shape {
            *Arc::make_mut(lent) = shape;
        }
        lent.clone()
    });
    let pointer = lent.as_ptr();
    let _ = BORROWED_SHAPE.try_with(|borrowed| borrowed.replace(Some(lent)));
    Ok(pointer)
}

impl CPorts {
    pub fn of(predictor: &Predictor) -> Result<Arc<Self>> {
        let convert = |ports: &[Port]| ports.iter().map(CPort::new).collect::<Result<Vec<_>>>();
        let inputs = convert(predictor.inputs())?;
        let outputs = convert(predictor.outputs())?;
        let output_shapes = outputs.iter().map(|_| LentShape::default()).collect();
        Ok(Arc::new(Self { inputs, outputs, output_shapes, targets: Mutex::default() }))
    }

    /// Keeps them for this thread until it borrows others.
    pub fn lend(self: &Arc<Self>) -> &Self {
        let _ = BORROWED.try_with(|borrowed| borrowed.set(Some(self.clone())));
        self
    }

    /// The sizes of an output, which last until that output is found to have others.
    pub fn lend_output_shape(&self, index: usize, shape: &[usize]) -> Result<*const u32> {
        lend_shape(&self.outputs[index], &self.output_shapes[index], shape)
    }

    /// Shows `look` an input or a stored weight and its sizes, which last as those of an output do.
    pub fn with_target<T>(&self, port: &Port, look: impl FnOnce(&CPort, *const u32) -> T) -> Result<T> {
        let target = with_locked(&self.targets, |targets| {
            if !targets.contains_key(&port.name) {
                targets.insert(port.name.clone(), Arc::new((CPort::new(port)?, LentShape::default())));
            }
            Ok(targets[&port.name].clone())
        });
        target.and_then(|target| Ok(look(&target.0, lend_shape(&target.0, &target.1, &port.shape)?)))
    }
}
