//! The native methods of MXNet's Android class `org.dmlc.mxnet.Predictor`.

mod environment;

use jni_sys::{jbyteArray, jclass, jfloatArray, jint, jlong, jobjectArray, jstring};

use super::arguments::{count, device};
use super::guard::caught;
use super::predictor::{self, PredictorHandle};
use crate::runtime::Model;
use crate::{DType, Result};
use environment::Environment;

/// Does the work, and turns its failure into the class's exception.
fn throwing<T: Default>(java: Environment, work: impl FnOnce() -> Result<T>) -> T {
    caught(work).unwrap_or_else(|error| {
        java.throw(c"org/dmlc/mxnet/MxnetException", error.message());
        T::default()
    })
}

fn handle(number: jlong) -> PredictorHandle {
    std::ptr::without_provenance_mut(number as usize)
}

#[unsafe(no_mangle)]
pub unsafe extern "system" fn Java_org_dmlc_mxnet_Predictor_createPredictor(
    java: Environment,
    _: jclass,
    symbol: jbyteArray,
    params: jbyteArray,
    dev_type: jint,
    dev_id: jint,
    keys: jobjectArray,
    shapes: jobjectArray,
) -> jlong {
    // SAFETY: the class declares these types, with a `String` in each key and an `int[]` in each shape.
    throwing(java, || unsafe {
        let symbol = (!symbol.is_null()).then(|| java.bytes("symbol", symbol)).transpose()?;
        let model = Model::from_bytes(symbol.as_deref(), &java.bytes("params", params)?)?;
        let mut builder = model.predictor().device(device(dev_type, dev_id)?);
        for index in 0..java.len("keys", keys)? {
            let name = java.with_item("keys", keys, index, |key| java.text("a key", key))?;
            let sizes = java.with_item("shapes", shapes, index, |shape| java.integers("a shape", shape))?;
            let shape = sizes.into_iter().map(|size| count(size, "a size")).collect::<Result<Vec<_>>>()?;
            builder = builder.input(&name, &shape);
        }
        Ok(predictor::register(builder.build()?)?.addr() as jlong)
    })
}

/// Sets one input and queues a run.
#[unsafe(no_mangle)]
pub unsafe extern "system" fn Java_org_dmlc_mxnet_Predictor_nativeForward(
    java: Environment,
    _: jclass,
    number: jlong,
    key: jstring,
    input: jfloatArray,
) {
    // SAFETY: the class declares these types.
    throwing(java, || unsafe {
        let predictor = predictor::find(handle(number))?;
        predictor.set_input(&java.text("key", key)?, &java.floats("input", input)?)?;
        predictor.forward().map(drop)
    });
}

/// The class knows only floats, so other types are converted.
#[unsafe(no_mangle)]
pub extern "system" fn Java_org_dmlc_mxnet_Predictor_nativeGetOutput(
    java: Environment,
    _: jclass,
    number: jlong,
    index: jint,
) -> jfloatArray {
    throwing(java, || {
        let run = predictor::find(handle(number))?.current_run()?;
        java.new_floats(run.output_tensor(count(index, "index")?)?.cast(DType::F32)?.elements())
    })
}

#[unsafe(no_mangle)]
pub extern "system" fn Java_org_dmlc_mxnet_Predictor_nativeFree(java: Environment, _: jclass, number: jlong) {
    throwing(java, || predictor::free(handle(number)));
}
