//! C's pointers and numbers as Rust values. Each conversion names the argument that it refuses.
//!
//! The unsafe ones require a pointer that is null or valid, in full, for as long as the result is used.

use std::ffi::{CStr, c_char, c_int};
use std::mem::MaybeUninit;
use std::path::PathBuf;
use std::slice;

use crate::runtime::Device;
use crate::{DType, Error, Result};

pub fn null(name: &str) -> Error {
    error!(InvalidArgument, "{name} is null")
}

/// Where a result goes. Asked for before any work is done, so that a refused call has no effect.
pub unsafe fn out<'a, T>(pointer: *mut T, name: &str) -> Result<&'a mut MaybeUninit<T>> {
    // SAFETY: the caller vouches for the pointer.
    unsafe { pointer.cast::<MaybeUninit<T>>().as_mut() }.ok_or_else(|| null(name))
}

fn check_array<T>(pointer: *const T, len: usize, name: &str) -> Result<()> {
    ensure!(len <= isize::MAX as usize / size_of::<T>(), InvalidArgument, "{name} cannot have {len} elements");
    if pointer.is_null() { Err(null(name)) } else { Ok(()) }
}

/// An empty array may be null.
pub unsafe fn array<'a, T>(pointer: *const T, len: usize, name: &str) -> Result<&'a [T]> {
    if len == 0 {
        return Ok(&[]);
    }
    check_array(pointer, len, name)?;
    // SAFETY: the caller vouches for the pointer.
    Ok(unsafe { slice::from_raw_parts(pointer, len) })
}

pub unsafe fn array_mut<'a, T>(pointer: *mut T, len: usize, name: &str) -> Result<&'a mut [T]> {
    if len == 0 {
        return Ok(&mut []);
    }
    check_array(pointer, len, name)?;
    // SAFETY: the caller vouches for the pointer.
    Ok(unsafe { slice::from_raw_parts_mut(pointer, len) })
}

unsafe fn c_str<'a>(pointer: *const c_char, name: &str) -> Result<&'a CStr> {
    // SAFETY: the caller vouches for the pointer.
    if pointer.is_null() { Err(null(name)) } else { Ok(unsafe { CStr::from_ptr(pointer) }) }
}

pub unsafe fn text<'a>(pointer: *const c_char, name: &str) -> Result<&'a str> {
    // SAFETY: the caller vouches for the pointer.
    let text = unsafe { c_str(pointer, name) }?;
    text.to_str().map_err(|_| error!(InvalidArgument, "{name} is not UTF-8: {text:?}"))
}

pub unsafe fn texts<'a>(pointer: *const *const c_char, len: usize, name: &str) -> Result<Vec<&'a str>> {
    let item = format!("an item of {name}");
    // SAFETY: the caller vouches for the array and its items.
    unsafe { array(pointer, len, name)?.iter().map(|&pointer| text(pointer, &item)).collect() }
}

/// Any bytes on Unix, and UTF-8 elsewhere.
pub unsafe fn path(pointer: *const c_char, name: &str) -> Result<PathBuf> {
    // SAFETY: the caller vouches for the pointer.
    unsafe {
        #[cfg(unix)]
        return Ok(
            <std::ffi::OsStr as std::os::unix::ffi::OsStrExt>::from_bytes(c_str(pointer, name)?.to_bytes()).into()
        );
        #[cfg(not(unix))]
        return Ok(text(pointer, name)?.into());
    }
}

pub unsafe fn optional_path(pointer: *const c_char, name: &str) -> Result<Option<PathBuf>> {
    // SAFETY: the caller vouches for the pointer.
    (!pointer.is_null()).then(|| unsafe { path(pointer, name) }).transpose()
}

/// Symbol JSON up to its closing brace: some bindings put no NUL after it.
pub unsafe fn symbol<'a>(pointer: *const c_char) -> Option<&'a [u8]> {
    let start = (!pointer.is_null()).then_some(pointer.cast::<u8>())?;
    let mut next = start;
    // SAFETY: the text goes on until its closing brace or a NUL, and no byte after either is asked for.
    unsafe {
        let len = crate::import::symbol_len(|| {
            next = next.add(1);
            next.sub(1).read()
        });
        Some(slice::from_raw_parts(start, len))
    }
}

pub fn count(value: c_int, name: &str) -> Result<usize> {
    usize::try_from(value).map_err(|_| error!(InvalidArgument, "{name} is negative: {value}"))
}

/// The bytes of `len` elements.
pub fn byte_len(len: usize, dtype: DType) -> Result<usize> {
    len.checked_mul(dtype.size()).ok_or_else(|| error!(InvalidArgument, "{len} elements do not fit in memory"))
}

pub fn dtype(flag: c_int, input: &str) -> Result<DType> {
    DType::from_flag(flag).ok_or_else(|| error!(InvalidArgument, "input {input:?} has the unknown type flag {flag}"))
}

pub fn device(dev_type: c_int, dev_id: c_int) -> Result<Device> {
    match dev_type {
        1 | 3 => Ok(Device::Cpu),
        2 => Ok(Device::Cuda(count(dev_id, "dev_id")?)),
        _ => bail!(InvalidArgument, "dev_type is {dev_type}: 1 and 3 are the CPU, and 2 is a CUDA GPU"),
    }
}

pub fn widen(shape: &[u32]) -> Vec<usize> {
    shape.iter().map(|&size| size as usize).collect()
}

/// A shape in the integers that C is given.
pub fn narrow<T: TryFrom<usize>>(shape: &[usize]) -> Result<Vec<T>> {
    let sizes: Result<_, _> = shape.iter().map(|&size| T::try_from(size)).collect();
    sizes.map_err(|_| error!(LimitExceeded, "shape {shape:?} has an axis that is too long for the C interface"))
}
