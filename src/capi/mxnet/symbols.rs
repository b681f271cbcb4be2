//! Loading a symbol, choosing among its outputs, and asking for names and shapes.

use std::ffi::{c_char, c_int};
use std::sync::Arc;

use super::lending::{ListOut, Shapes, ShapesOut, Texts, lend_shapes};
use crate::capi::arguments::{self, array, null, path, text, texts};
use crate::capi::guard::{guard, lend_text};
use crate::capi::handles::{self, Handle, Object};
use crate::import::mxnet::Unbound;
use crate::{Result, mapped_file};

type Names = *mut *const *const c_char;

impl Object for Unbound {
    const NAME: &str = "symbol";
}

pub fn find(handle: Handle) -> Result<Arc<Unbound>> {
    handles::get(handle)
}

/// Gives a new handle for the symbol that `make` builds.
unsafe fn create(out: *mut Handle, make: impl FnOnce() -> Result<Unbound>) -> c_int {
    guard(|| {
        // SAFETY: the caller vouches for the pointer.
        let out = unsafe { arguments::out(out, "out") }?;
        let symbol = make()?;
        out.write(handles::insert(|_| symbol));
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXSymbolCreateFromFile(fname: *const c_char, out: *mut Handle) -> c_int {
    // SAFETY: the caller vouches for the pointers.
    unsafe { create(out, || Unbound::parse((*mapped_file::open(&path(fname, "fname")?)?).as_ref())) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXSymbolCreateFromJSON(json: *const c_char, out: *mut Handle) -> c_int {
    // SAFETY: the caller vouches for the pointers.
    unsafe { create(out, || Unbound::parse(arguments::symbol(json).ok_or_else(|| null("json"))?)) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXSymbolCopy(symbol: Handle, out: *mut Handle) -> c_int {
    // SAFETY: the caller vouches for the pointer.
    unsafe { create(out, || find(symbol).map(Arc::unwrap_or_clone)) }
}

/// Every symbol is fused when it is bound, so no back end has anything to add.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXGenBackendSubgraph(symbol: Handle, _backend: *const c_char, out: *mut Handle) -> c_int {
    // SAFETY: the arguments are the caller's own.
    unsafe { MXSymbolCopy(symbol, out) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXSymbolGetInternals(symbol: Handle, out: *mut Handle) -> c_int {
    // SAFETY: the caller vouches for the pointer.
    unsafe { create(out, || find(symbol)?.internals()) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXSymbolGetOutput(symbol: Handle, index: u32, out: *mut Handle) -> c_int {
    // SAFETY: the caller vouches for the pointer.
    unsafe { create(out, || find(symbol)?.output(index as usize)) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXSymbolCreateGroup(count: u32, symbols: *const Handle, out: *mut Handle) -> c_int {
    // SAFETY: the caller vouches for the pointers.
    unsafe {
        create(out, || {
            let parts = array(symbols, count as usize, "symbols")?.iter();
            Unbound::group(&parts.map(|&part| find(part).map(Arc::unwrap_or_clone)).collect::<Result<Vec<_>>>()?)
        })
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn MXSymbolFree(symbol: Handle) -> c_int {
    guard(|| handles::remove::<Unbound>(symbol).map(drop))
}

unsafe fn list_variables(symbol: Handle, auxiliary: bool, out_size: *mut u32, out_names: Names) -> c_int {
    guard(|| {
        let variables = find(symbol)?.variables();
        let chosen = variables.iter().filter(|variable| variable.is_auxiliary == auxiliary);
        // SAFETY: the caller vouches for the pointers.
        unsafe { ListOut::new(out_size, out_names) }?.lend(Texts::new(chosen.map(|variable| &variable.name)));
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXSymbolListArguments(symbol: Handle, out_size: *mut u32, out_names: Names) -> c_int {
    // SAFETY: the arguments are the caller's own.
    unsafe { list_variables(symbol, false, out_size, out_names) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXSymbolListAuxiliaryStates(symbol: Handle, out_size: *mut u32, out_names: Names) -> c_int {
    // SAFETY: the arguments are the caller's own.
    unsafe { list_variables(symbol, true, out_size, out_names) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXSymbolListOutputs(symbol: Handle, out_size: *mut u32, out_names: Names) -> c_int {
    guard(|| {
        let names = find(symbol)?.output_names();
        // SAFETY: the caller vouches for the pointers.
        unsafe { ListOut::new(out_size, out_names) }?.lend(Texts::new(names));
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXSymbolGetNumOutputs(symbol: Handle, output_count: *mut u32) -> c_int {
    guard(|| {
        let count = find(symbol)?.output_count();
        // SAFETY: the caller vouches for the pointer.
        unsafe { arguments::out(output_count, "output_count") }?.write(count as u32);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXSymbolGetName(symbol: Handle, out: *mut *const c_char, success: *mut c_int) -> c_int {
    guard(|| {
        let symbol = find(symbol)?;
        // SAFETY: the caller vouches for the pointers.
        let (out, success) = unsafe { (arguments::out(out, "out")?, arguments::out(success, "success")?) };
        out.write(lend_text(symbol.name().unwrap_or_default()));
        success.write(symbol.name().is_some().into());
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXSymbolListAttrShallow(symbol: Handle, out_size: *mut u32, out: Names) -> c_int {
    // SAFETY: the caller vouches for the pointers.
    guard(|| unsafe {
        let symbol = find(symbol)?;
        ListOut::new(out_size, out)?.lend(Texts::new(symbol.attributes().flat_map(|(key, value)| [key, value])));
        // It counts pairs.
        *out_size /= 2;
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXSymbolSetAttr(symbol: Handle, key: *const c_char, _value: *const c_char) -> c_int {
    guard(|| {
        find(symbol)?;
        // SAFETY: the caller vouches for the key.
        let key = unsafe { text(key, "key") }?;
        bail!(Unsupported, "attribute {key} cannot be set: a symbol stays as it was loaded")
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXSymbolInferShapeEx(
    symbol: Handle,
    num_args: u32,
    keys: *const *const c_char,
    arg_ind_ptr: *const u32,
    arg_shape_data: *const c_int,
    in_shape_size: *mut u32,
    in_shape_ndim: *mut *const c_int,
    in_shape_data: *mut *const *const c_int,
    out_shape_size: *mut u32,
    out_shape_ndim: *mut *const c_int,
    out_shape_data: *mut *const *const c_int,
    aux_shape_size: *mut u32,
    aux_shape_ndim: *mut *const c_int,
    aux_shape_data: *mut *const *const c_int,
    complete: *mut c_int,
) -> c_int {
    // SAFETY: the caller vouches for the pointers.
    guard(|| unsafe {
        let symbol = find(symbol)?;
        let places = [
            ShapesOut::new(in_shape_size, in_shape_ndim, in_shape_data)?,
            ShapesOut::new(aux_shape_size, aux_shape_ndim, aux_shape_data)?,
            ShapesOut::new(out_shape_size, out_shape_ndim, out_shape_data)?,
        ];
        let complete = arguments::out(complete, "complete")?;
        let variables = symbol.variables();
        let names = if keys.is_null() {
            variables.iter().filter(|variable| !variable.is_auxiliary).map(|variable| &*variable.name).collect()
        } else {
            texts(keys, num_args as usize, "keys")?
        };
        let known = names.into_iter().map(String::from).zip(given_shapes(num_args, arg_ind_ptr, arg_shape_data)?);
        let shapes = symbol.infer_shapes(known.collect())?;

        let of_kind = |auxiliary: bool| {
            let all = variables.iter().zip(&shapes.variables);
            Shapes::new(all.filter(|(variable, _)| variable.is_auxiliary == auxiliary).map(|(_, shape)| shape))
        };
        lend_shapes(places, [of_kind(false)?, of_kind(true)?, Shapes::new(shapes.outputs.iter())?]);
        complete.write(shapes.variables.iter().chain(&shapes.outputs).all(|shape| !shape.is_empty()).into());
        Ok(())
    })
}

/// Shapes that lie end to end, with 0 for each unknown size.
unsafe fn given_shapes(count: u32, offsets: *const u32, sizes: *const c_int) -> Result<Vec<Vec<usize>>> {
    if count == 0 {
        return Ok(Vec::new());
    }
    // SAFETY: the caller vouches for one more offset than `count`, and for sizes up to the last offset.
    unsafe {
        let offsets = array(offsets, (count as usize).saturating_add(1), "arg_ind_ptr")?;
        ensure!(offsets.is_sorted(), InvalidArgument, "arg_ind_ptr must not decrease");
        let sizes = array(sizes, offsets[count as usize] as usize, "arg_shape_data")?;
        let shape =
            |ends: &[u32]| sizes[ends[0] as usize..ends[1] as usize].iter().map(|&size| size.max(0) as usize).collect();
        Ok(offsets.windows(2).map(shape).collect())
    }
}
