//! The lists that MXNet's functions lend. Each lasts until the same thread borrows the next of its kind.

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int};

use crate::Result;
use crate::capi::arguments::{narrow, out};
use crate::capi::guard::c_string;
use crate::capi::handles::Handle;

/// Texts as C takes a list of them.
#[derive(Default)]
pub struct Texts {
    _owned: Vec<CString>,
    pointers: Vec<*const c_char>,
}

// SAFETY: the pointers lead to the texts that it owns, which never change.
unsafe impl Send for Texts {}
// SAFETY: as above.
unsafe impl Sync for Texts {}

impl Texts {
    pub fn new<T: AsRef<str>>(texts: impl IntoIterator<Item = T>) -> Self {
        let owned: Vec<CString> = texts.into_iter().map(|text| c_string(text.as_ref())).collect();
        Self { pointers: owned.iter().map(|text| text.as_ptr()).collect(), _owned: owned }
    }

    pub fn pointers(&self) -> &[*const c_char] {
        &self.pointers
    }
}

/// Shapes as C takes a list of them.
#[derive(Default)]
pub struct Shapes {
    _owned: Vec<Vec<c_int>>,
    ranks: Vec<c_int>,
    pointers: Vec<*const c_int>,
}

impl Shapes {
    pub fn new<'a>(shapes: impl Iterator<Item = &'a Vec<usize>>) -> Result<Self> {
        let owned = shapes.map(|shape| narrow(shape)).collect::<Result<Vec<Vec<c_int>>>>()?;
        let ranks = owned.iter().map(|shape| shape.len() as c_int).collect();
        Ok(Self { ranks, pointers: owned.iter().map(|shape| shape.as_ptr()).collect(), _owned: owned })
    }
}

thread_local! {
    static TEXTS: RefCell<Texts> = RefCell::default();
    static HANDLES: RefCell<Vec<Handle>> = RefCell::default();
    static SHAPES: RefCell<[Shapes; 3]> = RefCell::default();
}

/// Where a list goes: its length, and the address of its first item.
pub struct ListOut<'a, T> {
    len: &'a mut std::mem::MaybeUninit<u32>,
    items: &'a mut std::mem::MaybeUninit<*const T>,
}

impl<T> ListOut<'_, T> {
    /// # Safety
    /// Each pointer is null or writable.
    pub unsafe fn new(len: *mut u32, items: *mut *const T) -> Result<Self> {
        // SAFETY: the caller vouches for the pointers.
        unsafe {
            Ok(Self { len: out(len, "the place for a list's size")?, items: out(items, "the place for a list")? })
        }
    }

    /// The items must outlast the call.
    pub fn give(self, items: &[T]) {
        self.len.write(items.len() as u32);
        self.items.write(items.as_ptr());
    }
}

impl ListOut<'_, *const c_char> {
    pub fn lend(self, texts: Texts) {
        self.give(texts.pointers());
        TEXTS.set(texts);
    }
}

impl ListOut<'_, Handle> {
    pub fn lend(self, handles: Vec<Handle>) {
        self.give(&handles);
        HANDLES.set(handles);
    }
}

/// As [`ListOut::lend`], for a function that gives the length in its own way.
pub fn lend_handles(mut handles: Vec<Handle>) -> *mut Handle {
    let first = handles.as_mut_ptr();
    HANDLES.set(handles);
    first
}

/// Where a list of shapes goes.
pub struct ShapesOut<'a> {
    ranks: ListOut<'a, c_int>,
    sizes: &'a mut std::mem::MaybeUninit<*const *const c_int>,
}

impl ShapesOut<'_> {
    /// # Safety
    /// Each pointer is null or writable.
    pub unsafe fn new(len: *mut u32, ranks: *mut *const c_int, sizes: *mut *const *const c_int) -> Result<Self> {
        // SAFETY: the caller vouches for the pointers.
        unsafe { Ok(Self { ranks: ListOut::new(len, ranks)?, sizes: out(sizes, "the place for a list of shapes")? }) }
    }
}

pub fn lend_shapes(places: [ShapesOut; 3], lists: [Shapes; 3]) {
    for (place, list) in places.into_iter().zip(&lists) {
        place.ranks.give(&list.ranks);
        place.sizes.write(list.pointers.as_ptr());
    }
    SHAPES.set(lists);
}
