//! One version of a model, from its loading to its unloading.

use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::ptr;
use std::sync::{Mutex, PoisonError};

use mxpred::Result;
use mxpred::runtime::{Device, Predictor};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::completion::complete;
use crate::config::Config;
use crate::files::{self, ModelFile};
use crate::status::{ask, check, invalid};
use crate::sys;

/// Triton's own default for `--backend-config=default-max-batch-size`.
const DEFAULT_BATCH_SIZE: usize = 4;

pub struct ServedModel {
    pub file: ModelFile,
    pub config: Config,
    /// One for each device in use. Instances are their clones, and so share weights and plans.
    originals: Mutex<Vec<Predictor>>,
}

impl ServedModel {
    /// # Safety
    /// `model` is the one that the server is initialising.
    pub unsafe fn load(model: *mut sys::Model) -> Result<Self> {
        // SAFETY: passed on to the caller.
        let (mut config, folder) = unsafe { (read_config(model)?, version_folder(model)?) };
        let file = files::load(&folder, &config.default_model_filename)?;
        // SAFETY: as above.
        unsafe {
            if ask(|out| sys::TRITONBACKEND_ModelAutoCompleteConfig(model, out))? {
                complete(&mut config, &file, default_batch_size(model)?)?;
                write_config(model, &config)?;
            }
        }
        Ok(Self { file, config, originals: Mutex::default() })
    }

    pub fn predictor(&self, device: Device) -> Result<Predictor> {
        let mut originals = self.originals.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(original) = originals.iter().find(|original| original.device() == device) {
            return original.try_clone();
        }
        let original = self.config.builder(&self.file)?.device(device).build()?;
        self.check_outputs(&original)?;
        let clone = original.try_clone();
        originals.push(original);
        clone
    }

    fn check_outputs(&self, predictor: &Predictor) -> Result<()> {
        for output in &self.config.output {
            let given = predictor.outputs()[output_index(predictor, &output.name)?].dtype;
            if given != output.dtype()? {
                return Err(invalid(format!("output {:?} is {given}, not {}", output.name, output.dtype()?)));
            }
        }
        Ok(())
    }
}

pub fn output_index(predictor: &Predictor, name: &str) -> Result<usize> {
    let names = || predictor.outputs().iter().map(|port| &port.name);
    let unknown = || invalid(format!("there is no output {name:?}: the outputs are {:?}", Vec::from_iter(names())));
    names().position(|own| own == name).ok_or_else(unknown)
}

// Each of the following takes a live object of the server's.

unsafe fn version_folder(model: *mut sys::Model) -> Result<PathBuf> {
    let mut kind = 0;
    // SAFETY: the model is live, and owns the text.
    unsafe {
        let path = CStr::from_ptr(ask(|out| sys::TRITONBACKEND_ModelRepository(model, &raw mut kind, out))?);
        let version = ask(|out| sys::TRITONBACKEND_ModelVersion(model, out))?;
        Ok(Path::new(OsStr::from_bytes(path.to_bytes())).join(version.to_string()))
    }
}

unsafe fn parse<T: DeserializeOwned>(message: *mut sys::Message) -> Result<T> {
    let mut start = ptr::null();
    // SAFETY: the message is live, and owns the text.
    let json = unsafe {
        let len = ask(|out| sys::TRITONSERVER_MessageSerializeToJson(message, &raw mut start, out))?;
        std::slice::from_raw_parts(start, len)
    };
    serde_json::from_slice(json).map_err(|cause| invalid(format!("cannot read the configuration: {cause}")))
}

unsafe fn read_config(model: *mut sys::Model) -> Result<Config> {
    // SAFETY: the model is live, and the message is ours to delete.
    unsafe {
        let message = ask(|out| sys::TRITONBACKEND_ModelConfig(model, sys::CONFIG_VERSION, out))?;
        let config = parse(message);
        check(sys::TRITONSERVER_MessageDelete(message)).and(config)
    }
}

unsafe fn write_config(model: *mut sys::Model, config: &Config) -> Result<()> {
    let json = serde_json::to_vec(config).expect("it was read from JSON");
    // SAFETY: the model is live, and copies the message, which is ours to delete.
    unsafe {
        let message = ask(|out| sys::TRITONSERVER_MessageNewFromSerializedJson(out, json.as_ptr(), json.len()))?;
        let outcome = check(sys::TRITONBACKEND_ModelSetConfig(model, sys::CONFIG_VERSION, message));
        check(sys::TRITONSERVER_MessageDelete(message)).and(outcome)
    }
}

unsafe fn default_batch_size(model: *mut sys::Model) -> Result<usize> {
    // SAFETY: the model is live, and its back end keeps the message.
    let settings: Value = unsafe {
        let backend = ask(|out| sys::TRITONBACKEND_ModelBackend(model, out))?;
        parse(ask(|out| sys::TRITONBACKEND_BackendConfig(backend, out))?)?
    };
    let Some(size) = settings["cmdline"]["default-max-batch-size"].as_str() else { return Ok(DEFAULT_BATCH_SIZE) };
    size.parse().map_err(|_| invalid(format!("default-max-batch-size is {size:?}, not a number")))
}
