//! Lists of arrays from a file, and the single arrays that a monitor is given.

use std::ffi::{CString, c_char, c_int};
use std::sync::OnceLock;

use crate::capi::arguments::{self, array, array_mut, byte_len, count, narrow};
use crate::capi::guard::{c_string, guard};
use crate::capi::handles::{self, Handle, Object};
use crate::runtime::Tensor;
use crate::{DType, Result, import};

struct Item {
    key: CString,
    floats: Tensor,
    shape: Vec<u32>,
}

struct List(Vec<Item>);

impl Object for List {
    const NAME: &str = "list";
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXNDListCreate(
    bytes: *const u8,
    size: c_int,
    out: *mut Handle,
    out_length: *mut u32,
) -> c_int {
    // SAFETY: the caller vouches for the pointers.
    guard(|| unsafe {
        let out_length = arguments::out(out_length, "out_length")?;
        let out = arguments::out(out, "out")?;
        let arrays = import::read_arrays(array(bytes, count(size, "nd_file_size")?, "nd_file_bytes")?)?;
        let items = arrays.into_iter().map(|(key, tensor)| {
            Ok(Item { key: c_string(&key), floats: tensor.cast(DType::F32)?, shape: narrow(tensor.shape())? })
        });
        let items: Vec<_> = items.collect::<Result<_>>()?;
        out_length.write(items.len() as u32);
        out.write(handles::insert(|_| List(items)));
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXNDListGet(
    handle: Handle,
    index: u32,
    out_key: *mut *const c_char,
    out_data: *mut *const f32,
    out_shape: *mut *const u32,
    out_ndim: *mut u32,
) -> c_int {
    // SAFETY: the caller vouches for the pointers.
    guard(|| unsafe {
        let list = handles::get::<List>(handle)?;
        let Some(item) = list.0.get(index as usize) else {
            bail!(InvalidArgument, "there is no item {index}: the list has {}", list.0.len());
        };
        let key = arguments::out(out_key, "out_key")?;
        let data = arguments::out(out_data, "out_data")?;
        let shape = arguments::out(out_shape, "out_shape")?;
        let ndim = arguments::out(out_ndim, "out_ndim")?;
        key.write(item.key.as_ptr());
        data.write(item.floats.bytes().as_ptr().cast());
        shape.write(item.shape.as_ptr());
        ndim.write(item.shape.len() as u32);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn MXNDListFree(handle: Handle) -> c_int {
    guard(|| handles::remove::<List>(handle).map(drop))
}

struct Array {
    tensor: Tensor,
    /// Read as `int` or as `uint32_t`, which agree on these values.
    shape: OnceLock<Result<Vec<c_int>>>,
}

impl Object for Array {
    const NAME: &str = "array";
}

pub fn register(tensor: Tensor) -> Handle {
    handles::insert(|_| Array { tensor, shape: OnceLock::new() })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXNDArrayGetShapeEx(
    handle: Handle,
    out_dim: *mut c_int,
    out_pdata: *mut *const c_int,
) -> c_int {
    guard(|| {
        let array = handles::get::<Array>(handle)?;
        // SAFETY: the caller vouches for the pointers.
        let (ndim, data) = unsafe { (arguments::out(out_dim, "out_dim")?, arguments::out(out_pdata, "out_pdata")?) };
        let shape = array.shape.get_or_init(|| narrow(array.tensor.shape())).as_ref().map_err(Clone::clone)?;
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
        let dtype = handles::get::<Array>(handle)?.tensor.dtype();
        // SAFETY: the caller vouches for the pointer.
        unsafe { arguments::out(out_dtype, "out_dtype") }?.write(dtype.flag());
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXNDArraySyncCopyToCPU(handle: Handle, data: *mut u8, size: usize) -> c_int {
    guard(|| {
        let tensor = &handles::get::<Array>(handle)?.tensor;
        ensure!(size == tensor.len(), InvalidArgument, "the array has {} elements, not {size}", tensor.len());
        // SAFETY: the caller vouches for `size` elements of the array's type.
        unsafe { array_mut(data, byte_len(size, tensor.dtype())?, "data") }?.copy_from_slice(tensor.bytes());
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn MXNDArrayFree(handle: Handle) -> c_int {
    guard(|| handles::remove::<Array>(handle).map(drop))
}
