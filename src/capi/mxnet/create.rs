//! The classic ways to make a predictor.

use std::ffi::{c_char, c_int, c_void};

use crate::Result;
use crate::capi::arguments::{self, array, array_mut, count, texts, widen};
use crate::capi::creation::parse;
use crate::capi::guard::guard;
use crate::capi::predictor::{self, PredictorHandle};
use crate::runtime::Builder;

/// Input names with their shapes, which lie end to end in `data`.
struct Shapes {
    count: u32,
    keys: *const *const c_char,
    indptr: *const u32,
    data: *const u32,
}

impl Shapes {
    unsafe fn read<'a>(&self) -> Result<Vec<(&'a str, Vec<usize>)>> {
        let count = self.count as usize;
        if count == 0 {
            return Ok(Vec::new());
        }
        // SAFETY: the caller vouches for `count` keys, one more offset, and sizes up to the last offset.
        unsafe {
            let keys = texts(self.keys, count, "input_keys")?;
            let offsets = array(self.indptr, count.saturating_add(1), "input_shape_indptr")?;
            ensure!(offsets.is_sorted(), InvalidArgument, "input_shape_indptr must not decrease");
            let sizes = array(self.data, offsets[count] as usize, "input_shape_data")?;
            let shapes = offsets.windows(2).map(|ends| widen(&sizes[ends[0] as usize..ends[1] as usize]));
            Ok(keys.into_iter().zip(shapes).collect())
        }
    }
}

/// The arguments that every classic creation starts with.
unsafe fn builder(
    symbol: *const c_char,
    (param_bytes, param_size): (*const c_void, c_int),
    (dev_type, dev_id): (c_int, c_int),
    shapes: Shapes,
) -> Result<Builder> {
    let device = arguments::device(dev_type, dev_id)?;
    // SAFETY: the caller vouches for the pointers.
    let (shapes, model) = unsafe { (shapes.read()?, parse(symbol, param_bytes, count(param_size, "param_size")?)?) };
    Ok(shapes.iter().fold(model.predictor().device(device), |builder, (name, shape)| builder.input(name, shape)))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXPredCreate(
    symbol: *const c_char,
    param_bytes: *const c_void,
    param_size: c_int,
    dev_type: c_int,
    dev_id: c_int,
    count: u32,
    keys: *const *const c_char,
    indptr: *const u32,
    data: *const u32,
    out: *mut PredictorHandle,
) -> c_int {
    // SAFETY: the arguments are the caller's own.
    unsafe {
        MXPredCreateMultiThread(symbol, param_bytes, param_size, dev_type, dev_id, count, keys, indptr, data, 1, out)
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXPredCreateEx(
    symbol: *const c_char,
    param_bytes: *const c_void,
    param_size: c_int,
    dev_type: c_int,
    dev_id: c_int,
    count: u32,
    keys: *const *const c_char,
    indptr: *const u32,
    data: *const u32,
    num_dtypes: u32,
    dtype_names: *const *const c_char,
    dtypes: *const c_int,
    out: *mut PredictorHandle,
) -> c_int {
    // SAFETY: the caller vouches for the pointers.
    guard(|| unsafe {
        let out = arguments::out(out, "out")?;
        let names = texts(dtype_names, num_dtypes as usize, "provided_arg_dtype_names")?;
        let flags = array(dtypes, num_dtypes as usize, "provided_arg_dtypes")?;
        let mut builder =
            builder(symbol, (param_bytes, param_size), (dev_type, dev_id), Shapes { count, keys, indptr, data })?;
        for (name, &flag) in names.iter().zip(flags) {
            builder = builder.input_type(name, arguments::dtype(flag, name)?);
        }
        out.write(predictor::register(builder.build()?)?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXPredCreatePartialOut(
    symbol: *const c_char,
    param_bytes: *const c_void,
    param_size: c_int,
    dev_type: c_int,
    dev_id: c_int,
    count: u32,
    keys: *const *const c_char,
    indptr: *const u32,
    data: *const u32,
    num_output_nodes: u32,
    output_keys: *const *const c_char,
    out: *mut PredictorHandle,
) -> c_int {
    // SAFETY: the caller vouches for the pointers.
    guard(|| unsafe {
        let out = arguments::out(out, "out")?;
        let outputs = texts(output_keys, num_output_nodes as usize, "output_keys")?;
        let builder =
            builder(symbol, (param_bytes, param_size), (dev_type, dev_id), Shapes { count, keys, indptr, data })?;
        out.write(predictor::register(outputs.into_iter().fold(builder, Builder::output).build()?)?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXPredCreateMultiThread(
    symbol: *const c_char,
    param_bytes: *const c_void,
    param_size: c_int,
    dev_type: c_int,
    dev_id: c_int,
    count: u32,
    keys: *const *const c_char,
    indptr: *const u32,
    data: *const u32,
    num_threads: c_int,
    out: *mut PredictorHandle,
) -> c_int {
    // SAFETY: the caller vouches for the pointers.
    guard(|| unsafe {
        ensure!(num_threads > 0, InvalidArgument, "num_threads must be positive, not {num_threads}");
        let out = array_mut(out, num_threads as usize, "out")?;
        let builder =
            builder(symbol, (param_bytes, param_size), (dev_type, dev_id), Shapes { count, keys, indptr, data })?;
        let mut predictors = vec![builder.build()?];
        while predictors.len() < out.len() {
            predictors.push(predictors[0].try_clone()?);
        }
        // They have the same shapes, so if one cannot be registered it is the first.
        out.iter_mut().zip(predictors).try_for_each(|(out, new)| predictor::register(new).map(|handle| *out = handle))
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXPredReshape(
    count: u32,
    keys: *const *const c_char,
    indptr: *const u32,
    data: *const u32,
    handle: PredictorHandle,
    out: *mut PredictorHandle,
) -> c_int {
    guard(|| {
        let old = predictor::find(handle)?;
        // SAFETY: the caller vouches for the pointers.
        let (out, shapes) = unsafe { (arguments::out(out, "out")?, Shapes { count, keys, indptr, data }.read()?) };
        let shapes: Vec<_> = shapes.iter().map(|(name, shape)| (*name, shape.as_slice())).collect();
        out.write(predictor::register(old.reshape(&shapes)?)?);
        Ok(())
    })
}
