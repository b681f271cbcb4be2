//! The few calls into the Java machine that the native methods make.
//!
//! The unsafe ones require a reference that is null or of the Java type that they name.

use std::ffi::CStr;

use jni_sys::{JNIEnv, JNINativeInterface__1_2, jarray, jfloatArray, jint, jobject, jobjectArray, jstring};

use crate::Result;
use crate::capi::arguments::null;
use crate::capi::guard::c_string;

/// The first argument of a native method, which only the Java machine can make.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Environment(*mut JNIEnv);

type GetRegion<T> = unsafe extern "system" fn(*mut JNIEnv, jarray, jint, jint, *mut T);

impl Environment {
    fn functions(&self) -> &JNINativeInterface__1_2 {
        // SAFETY: the pointer is valid during the native method, and every Java machine has version 1.2.
        unsafe { &(**self.0).v1_2 }
    }

    fn is_throwing(self) -> bool {
        // SAFETY: it takes no reference.
        unsafe { (self.functions().ExceptionCheck)(self.0) }
    }

    fn ensure_quiet(self, what: &str) -> Result<()> {
        ensure!(!self.is_throwing(), InvalidArgument, "{what}: Java raised an exception");
        Ok(())
    }

    /// An exception that Java has raised itself says more, and stays.
    pub fn throw(self, class: &CStr, message: &str) {
        if self.is_throwing() {
            return;
        }
        // SAFETY: both texts end in a NUL. Where the class is not found, Java has raised an exception about that.
        unsafe {
            let class = (self.functions().FindClass)(self.0, class.as_ptr());
            if !class.is_null() {
                // Java has an encoding of its own for characters past 16 bits.
                let message = message.replace(|character| character > '\u{ffff}', "?");
                (self.functions().ThrowNew)(self.0, class, c_string(&message).as_ptr());
            }
        }
    }

    /// Of any array.
    pub unsafe fn len(self, what: &str, array: jarray) -> Result<jint> {
        // SAFETY: the caller vouches for the reference.
        if array.is_null() { Err(null(what)) } else { Ok(unsafe { (self.functions().GetArrayLength)(self.0, array) }) }
    }

    unsafe fn copy<T: bytemuck::Zeroable>(
        self,
        what: &str,
        object: jobject,
        len: jint,
        get: GetRegion<T>,
    ) -> Result<Vec<T>> {
        let values = bytemuck::try_zeroed_vec(len as usize);
        let mut values = values.map_err(|()| error!(OutOfMemory, "out of memory for {len} elements"))?;
        // SAFETY: the caller vouches for the reference, and there is room for `len` elements.
        unsafe { get(self.0, object, 0, len, values.as_mut_ptr()) };
        self.ensure_quiet(what).map(|()| values)
    }

    /// Of a `byte[]`.
    pub unsafe fn bytes(self, what: &str, array: jarray) -> Result<Vec<u8>> {
        // SAFETY: the caller vouches for the reference.
        unsafe { self.copy(what, array, self.len(what, array)?, self.functions().GetByteArrayRegion) }
            .map(bytemuck::cast_vec)
    }

    /// Of an `int[]`.
    pub unsafe fn integers(self, what: &str, array: jarray) -> Result<Vec<jint>> {
        // SAFETY: the caller vouches for the reference.
        unsafe { self.copy(what, array, self.len(what, array)?, self.functions().GetIntArrayRegion) }
    }

    /// Of a `float[]`.
    pub unsafe fn floats(self, what: &str, array: jarray) -> Result<Vec<f32>> {
        // SAFETY: the caller vouches for the reference.
        unsafe { self.copy(what, array, self.len(what, array)?, self.functions().GetFloatArrayRegion) }
    }

    /// Of a `String`.
    pub unsafe fn text(self, what: &str, string: jstring) -> Result<String> {
        if string.is_null() {
            return Err(null(what));
        }
        // SAFETY: the caller vouches for the reference.
        let units = unsafe {
            let len = (self.functions().GetStringLength)(self.0, string);
            self.copy(what, string, len, self.functions().GetStringRegion)
        };
        Ok(String::from_utf16_lossy(&units?))
    }

    /// Shows `read` an item of an array of objects.
    pub unsafe fn with_item<T>(
        self,
        what: &str,
        array: jobjectArray,
        index: jint,
        read: impl FnOnce(jobject) -> Result<T>,
    ) -> Result<T> {
        // SAFETY: the caller vouches for the reference, and the item's is not used after it is deleted.
        unsafe {
            self.len(what, array)?;
            let item = (self.functions().GetObjectArrayElement)(self.0, array, index);
            let result = self.ensure_quiet(what).and_then(|()| read(item));
            (self.functions().DeleteLocalRef)(self.0, item);
            result
        }
    }

    pub fn new_floats(self, values: &[f32]) -> Result<jfloatArray> {
        let len = values.len().try_into().map_err(|_| error!(LimitExceeded, "the output is too long for an array"))?;
        // SAFETY: the array is a new one of this length, unless Java has raised an exception.
        unsafe {
            let array = (self.functions().NewFloatArray)(self.0, len);
            self.ensure_quiet("output")?;
            (self.functions().SetFloatArrayRegion)(self.0, array, 0, len, values.as_ptr());
            Ok(array)
        }
    }
}
