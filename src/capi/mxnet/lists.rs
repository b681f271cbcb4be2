//! The predict interface's lists of arrays from a file.

use std::ffi::{CString, c_char, c_int};

use crate::capi::arguments::{self, array, count, narrow};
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
