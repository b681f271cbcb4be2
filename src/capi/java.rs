//! The native methods of MXNet's Android class `org.dmlc.mxnet.Predictor`.

use jni::JNIEnv;
use jni::objects::{JByteArray, JClass, JFloatArray, JIntArray, JObjectArray, JString};
use jni::sys::{jint, jlong};

use super::arguments::{count, device};
use super::guard::caught;
use super::predictor::{self, PredictorHandle};
use crate::runtime::Model;
use crate::{DType, Error, Result};

/// Does the work, and turns its failure into the class's exception.
fn throwing<'a, T: Default>(env: &mut JNIEnv<'a>, work: impl FnOnce(&mut JNIEnv<'a>) -> Result<T>) -> T {
    caught(|| work(env)).unwrap_or_else(|error| {
        // One that Java raised itself says more. If ours cannot be thrown, Java has raised another about that.
        if !env.exception_check().unwrap_or(true) {
            let _ = env.throw_new("org/dmlc/mxnet/MxnetException", error.message());
        }
        T::default()
    })
}

fn java<T>(what: &str, result: jni::errors::Result<T>) -> Result<T, Error> {
    result.map_err(|cause| match cause {
        jni::errors::Error::NullPtr(_) => super::arguments::null(what),
        _ => error!(InvalidArgument, "{what}: {cause}"),
    })
}

fn zeroed<T: bytemuck::Zeroable>(len: jint) -> Result<Vec<T>> {
    bytemuck::try_zeroed_vec(len as usize).map_err(|()| error!(OutOfMemory, "out of memory for {len} elements"))
}

fn bytes(env: &JNIEnv, what: &str, array: &JByteArray) -> Result<Vec<u8>> {
    let mut bytes = zeroed(java(what, env.get_array_length(array))?)?;
    java(what, env.get_byte_array_region(array, 0, bytemuck::cast_slice_mut(&mut bytes)))?;
    Ok(bytes)
}

fn input(env: &mut JNIEnv, keys: &JObjectArray, shapes: &JObjectArray, index: jint) -> Result<(String, Vec<usize>)> {
    let key = JString::from(java("keys", env.get_object_array_element(keys, index))?);
    let shape = JIntArray::from(java("shapes", env.get_object_array_element(shapes, index))?);
    let key = env.auto_local(key);
    let shape = env.auto_local(shape);
    let mut sizes = zeroed(java("a shape", env.get_array_length(&*shape))?)?;
    java("a shape", env.get_int_array_region(&*shape, 0, &mut sizes))?;
    let sizes = sizes.into_iter().map(|size| count(size, "a size")).collect::<Result<_>>()?;
    Ok((java("a key", env.get_string(&key))?.into(), sizes))
}

fn handle(number: jlong) -> PredictorHandle {
    std::ptr::without_provenance_mut(number as usize)
}

#[unsafe(no_mangle)]
pub extern "system" fn Java_org_dmlc_mxnet_Predictor_createPredictor(
    mut env: JNIEnv,
    _: JClass,
    symbol: JByteArray,
    params: JByteArray,
    dev_type: jint,
    dev_id: jint,
    keys: JObjectArray,
    shapes: JObjectArray,
) -> jlong {
    throwing(&mut env, |env| {
        let symbol = (!symbol.is_null()).then(|| bytes(env, "symbol", &symbol)).transpose()?;
        let model = Model::from_bytes(symbol.as_deref(), &bytes(env, "params", &params)?)?;
        let mut builder = model.predictor().device(device(dev_type, dev_id)?);
        for index in 0..java("keys", env.get_array_length(&keys))? {
            let (name, shape) = input(env, &keys, &shapes, index)?;
            builder = builder.input(&name, &shape);
        }
        Ok(predictor::register(builder.build()?)?.addr() as jlong)
    })
}

/// Sets one input and queues a run.
#[unsafe(no_mangle)]
pub extern "system" fn Java_org_dmlc_mxnet_Predictor_nativeForward(
    mut env: JNIEnv,
    _: JClass,
    number: jlong,
    key: JString,
    input: JFloatArray,
) {
    throwing(&mut env, |env| {
        let predictor = predictor::find(handle(number))?;
        let key = String::from(java("key", env.get_string(&key))?);
        let mut values = zeroed(java("input", env.get_array_length(&input))?)?;
        java("input", env.get_float_array_region(&input, 0, &mut values))?;
        predictor.set_input(&key, &values)?;
        predictor.forward().map(drop)
    });
}

/// The class knows only floats, so other types are converted.
#[unsafe(no_mangle)]
pub extern "system" fn Java_org_dmlc_mxnet_Predictor_nativeGetOutput<'a>(
    mut env: JNIEnv<'a>,
    _: JClass,
    number: jlong,
    index: jint,
) -> JFloatArray<'a> {
    throwing(&mut env, |env| {
        let run = predictor::find(handle(number))?.current_run()?;
        let floats = run.output_tensor(count(index, "index")?)?.cast(DType::F32)?;
        let len = floats.len().try_into().map_err(|_| error!(LimitExceeded, "the output is too long for an array"))?;
        let array = java("output", env.new_float_array(len))?;
        java("output", env.set_float_array_region(&array, 0, floats.elements()))?;
        Ok(array)
    })
}

#[unsafe(no_mangle)]
pub extern "system" fn Java_org_dmlc_mxnet_Predictor_nativeFree(mut env: JNIEnv, _: JClass, number: jlong) {
    throwing(&mut env, |_| predictor::free(handle(number)));
}
