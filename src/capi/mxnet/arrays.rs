//! Making, viewing, reading and writing arrays.

use std::ffi::{c_char, c_int, c_void};

use super::lending::{ListOut, Texts};
use crate::capi::arguments::{self, array, array_mut, byte_len, count, path, widen};
use crate::capi::arrays::{ArrayEntry, find, find_any, register};
use crate::capi::guard::guard;
use crate::capi::handles::{self, Handle};
use crate::ndarray::{Array, Context};
use crate::{DType, Result, import, mapped_file};

/// The type flag of an array that has no type yet.
const NO_TYPE: c_int = -1;

/// Gives a new handle for the array that `make` builds.
unsafe fn create(out: *mut Handle, make: impl FnOnce() -> Result<Array>) -> c_int {
    guard(|| {
        // SAFETY: the caller vouches for the pointer.
        let out = unsafe { arguments::out(out, "out") }?;
        out.write(register(make()?));
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXNDArrayCreateNone(out: *mut Handle) -> c_int {
    guard(|| {
        // SAFETY: the caller vouches for the pointer.
        unsafe { arguments::out(out, "out") }?.write(handles::insert(|_| ArrayEntry::default()));
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXNDArrayCreateEx(
    shape: *const u32,
    ndim: u32,
    dev_type: c_int,
    dev_id: c_int,
    _delay_alloc: c_int,
    dtype: c_int,
    out: *mut Handle,
) -> c_int {
    // SAFETY: the caller vouches for the pointers.
    unsafe {
        create(out, || {
            arguments::device(dev_type, dev_id)?;
            let dtype = DType::from_flag(dtype).ok_or_else(|| error!(InvalidArgument, "unknown type flag {dtype}"))?;
            Array::zeros(dtype, &widen(array(shape, ndim as usize, "shape")?), Context { dev_type, dev_id })
        })
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXNDArrayCreate(
    shape: *const u32,
    ndim: u32,
    dev_type: c_int,
    dev_id: c_int,
    delay_alloc: c_int,
    out: *mut Handle,
) -> c_int {
    // SAFETY: the arguments are the caller's own.
    unsafe { MXNDArrayCreateEx(shape, ndim, dev_type, dev_id, delay_alloc, DType::F32.flag(), out) }
}

/// Lends a handle for each array of a file, and the keys if there are any.
fn load(file: &[u8], handles: ListOut<Handle>, keys: ListOut<*const c_char>) -> Result<()> {
    let arrays = import::read_arrays(file)?;
    let has_keys = arrays.iter().any(|(key, _)| !key.is_empty());
    keys.lend(Texts::new(arrays.iter().map(|(key, _)| key).filter(|_| has_keys)));
    handles.lend(arrays.into_iter().map(|(key, tensor)| register(Array::loaded(&key, tensor))).collect());
    Ok(())
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXNDArrayLoad(
    fname: *const c_char,
    out_size: *mut u32,
    out_arr: *mut *const Handle,
    out_name_size: *mut u32,
    out_names: *mut *const *const c_char,
) -> c_int {
    // SAFETY: the caller vouches for the pointers.
    guard(|| unsafe {
        let file = mapped_file::open(&path(fname, "fname")?)?;
        load((*file).as_ref(), ListOut::new(out_size, out_arr)?, ListOut::new(out_name_size, out_names)?)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXNDArrayLoadFromBuffer(
    buffer: *const u8,
    size: usize,
    out_size: *mut u32,
    out_arr: *mut *const Handle,
    out_name_size: *mut u32,
    out_names: *mut *const *const c_char,
) -> c_int {
    // SAFETY: the caller vouches for the pointers.
    guard(|| unsafe {
        let file = array(buffer, size, "ndarray_buffer")?;
        load(file, ListOut::new(out_size, out_arr)?, ListOut::new(out_name_size, out_names)?)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXNDArraySlice(handle: Handle, begin: u32, end: u32, out: *mut Handle) -> c_int {
    // SAFETY: the caller vouches for the pointer.
    unsafe { create(out, || find(handle)?.slice(begin as usize..end as usize)) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXNDArrayAt(handle: Handle, index: u32, out: *mut Handle) -> c_int {
    // SAFETY: the caller vouches for the pointer.
    unsafe { create(out, || find(handle)?.at(index as usize)) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXNDArrayReshape(handle: Handle, ndim: c_int, dims: *const c_int, out: *mut Handle) -> c_int {
    // SAFETY: the caller vouches for the pointers.
    unsafe { create(out, || find(handle)?.reshape(array(dims, count(ndim, "ndim")?, "dims")?)) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXNDArrayGetShapeEx(
    handle: Handle,
    out_dim: *mut c_int,
    out_pdata: *mut *const c_int,
) -> c_int {
    guard(|| {
        let entry = handles::get::<ArrayEntry>(handle)?;
        // SAFETY: the caller vouches for the pointers.
        let (ndim, data) = unsafe { (arguments::out(out_dim, "out_dim")?, arguments::out(out_pdata, "out_pdata")?) };
        let shape = entry.c_shape()?;
        ndim.write(shape.len() as c_int);
        data.write(shape.as_ptr());
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXNDArrayGetShape(handle: Handle, out_dim: *mut u32, out_pdata: *mut *const u32) -> c_int {
    // SAFETY: the arguments are the caller's own, and the two integer types have one layout.
    unsafe { MXNDArrayGetShapeEx(handle, out_dim.cast(), out_pdata.cast()) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXNDArrayGetDType(handle: Handle, out_dtype: *mut c_int) -> c_int {
    guard(|| {
        let flag = find_any(handle)?.map_or(NO_TYPE, |array| array.dtype().flag());
        // SAFETY: the caller vouches for the pointer.
        unsafe { arguments::out(out_dtype, "out_dtype") }?.write(flag);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXNDArrayGetContext(
    handle: Handle,
    out_dev_type: *mut c_int,
    out_dev_id: *mut c_int,
) -> c_int {
    // SAFETY: the caller vouches for the pointers.
    guard(|| unsafe {
        let context = find_any(handle)?.map_or(Context { dev_type: 0, dev_id: 0 }, |array| array.context());
        let dev_id = arguments::out(out_dev_id, "out_dev_id")?;
        arguments::out(out_dev_type, "out_dev_type")?.write(context.dev_type);
        dev_id.write(context.dev_id);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXNDArrayGetData(handle: Handle, out_pdata: *mut *mut c_void) -> c_int {
    guard(|| {
        let array = find_any(handle)?;
        // SAFETY: the caller vouches for the pointer.
        let out = unsafe { arguments::out(out_pdata, "out_pdata") }?;
        out.write(array.map_or(Ok(std::ptr::null_mut()), |array| array.expose())?.cast());
        Ok(())
    })
}

/// The array and the bytes of its elements, which must be `size`.
fn find_sized(handle: Handle, size: usize) -> Result<(Array, usize)> {
    let array = find(handle)?;
    ensure!(size == array.len(), InvalidArgument, "the array has {} elements, not {size}", array.len());
    let bytes = byte_len(size, array.dtype())?;
    Ok((array, bytes))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXNDArraySyncCopyToCPU(handle: Handle, data: *mut u8, size: usize) -> c_int {
    guard(|| {
        let (source, bytes) = find_sized(handle, size)?;
        // SAFETY: the caller vouches for `size` elements of the array's type.
        source.read(unsafe { array_mut(data, bytes, "data") }?)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXNDArraySyncCopyFromCPU(handle: Handle, data: *const u8, size: usize) -> c_int {
    guard(|| {
        let (target, bytes) = find_sized(handle, size)?;
        // SAFETY: the caller vouches for `size` elements of the array's type.
        target.write(unsafe { array(data, bytes, "data") }?)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn MXNDArrayWaitToRead(handle: Handle) -> c_int {
    guard(|| find_any(handle)?.map_or(Ok(()), |array| array.wait()))
}

/// Runs hold the values that they read, so a write has only the writer to wait for.
#[unsafe(no_mangle)]
pub extern "C" fn MXNDArrayWaitToWrite(handle: Handle) -> c_int {
    MXNDArrayWaitToRead(handle)
}

#[unsafe(no_mangle)]
pub extern "C" fn MXNDArrayFree(handle: Handle) -> c_int {
    guard(|| handles::remove::<ArrayEntry>(handle).map(drop))
}
