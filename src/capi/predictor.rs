//! A predictor as C holds it.

use std::cell::RefCell;
use std::ffi::{c_int, c_void};
use std::ops::Deref;
use std::sync::{Arc, Mutex};

use super::guard::{last_code, set_last_error};
use super::handles::{self, Handle, Object};
use super::ports::{CPort, CPorts};
use crate::Result;
use crate::runtime::{Listener, MappedInput, Predictor};

/// cbindgen:ignore
pub type PredictorHandle = Handle;

type Callback = unsafe extern "C" fn(PredictorHandle, c_int, *mut c_void);

pub struct Entry {
    handle: usize,
    predictor: Predictor,
    pub ports: Arc<CPorts>,
    /// The input buffers that C is filling.
    pub mapped: Mutex<Vec<MappedInput>>,
}

thread_local! {
    /// The predictor whose callback this thread is in. It stays reachable there even once it is freed.
    static CALLING_BACK: RefCell<Option<Arc<Entry>>> = const { RefCell::new(None) };
}

impl Object for Entry {
    const NAME: &str = "predictor";
}

impl Deref for Entry {
    type Target = Predictor;

    fn deref(&self) -> &Predictor {
        &self.predictor
    }
}

pub fn register(predictor: Predictor) -> Result<PredictorHandle> {
    let ports = CPorts::of(&predictor)?;
    Ok(handles::insert(|handle| Entry { handle, predictor, ports, mapped: Mutex::default() }))
}

pub fn find(handle: PredictorHandle) -> Result<Arc<Entry>> {
    handles::get(handle).or_else(|error| {
        let own = CALLING_BACK.try_with(|entry| entry.borrow().clone()).ok().flatten();
        own.filter(|entry| entry.handle == handle.addr()).ok_or(error)
    })
}

pub fn free(handle: PredictorHandle) -> Result<()> {
    handles::remove::<Entry>(handle).map(|entry| entry.iter().for_each(|entry| entry.close()))
}

impl Entry {
    pub fn c_ports(&self) -> &CPorts {
        self.ports.lend()
    }

    pub fn c_output(&self, index: u32) -> Result<&CPort> {
        self.output_port(index as usize).map(|_| &self.c_ports().outputs[index as usize])
    }

    /// Queues a run that ends in `callback`, which must accept `user_data` on any thread.
    pub unsafe fn forward_calling(self: &Arc<Self>, callback: Callback, user_data: *mut c_void) -> Result<()> {
        let token = [(callback as *const ()).expose_provenance(), user_data.expose_provenance()];
        self.forward_for(self.clone(), token).map(drop)
    }
}

impl Listener for Entry {
    fn finished(self: Arc<Self>, status: Result<()>, [callback, user_data]: [usize; 2]) {
        let handle = std::ptr::without_provenance_mut(self.handle);
        set_last_error(status.as_ref().err());
        CALLING_BACK.set(Some(self));
        // SAFETY: the token is the one that `forward_calling` made, whose caller vouched for both parts.
        unsafe {
            let callback = std::mem::transmute::<*const (), Callback>(std::ptr::with_exposed_provenance(callback));
            callback(handle, last_code(), std::ptr::with_exposed_provenance_mut(user_data));
        }
        CALLING_BACK.set(None);
    }
}
