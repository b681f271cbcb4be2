//! A manual-reset event.

use std::ffi::{c_int, c_void};
use std::os::windows::io::{AsRawHandle, FromRawHandle, OwnedHandle, RawHandle};
use std::ptr::null;

pub type Raw = RawHandle;

#[link(name = "kernel32")]
unsafe extern "system" {
    fn CreateEventW(attributes: *const c_void, manual_reset: c_int, is_set: c_int, name: *const u16) -> RawHandle;
    fn SetEvent(event: RawHandle) -> c_int;
    fn ResetEvent(event: RawHandle) -> c_int;
}

/// Signalled from `fill` until `drain`. Child processes do not inherit it.
pub struct Channel(OwnedHandle);

impl Channel {
    pub fn open() -> std::io::Result<Self> {
        // SAFETY: both pointers may be null.
        let event = unsafe { CreateEventW(null(), 1, 0, null()) };
        if event.is_null() {
            return Err(std::io::Error::last_os_error());
        }
        // SAFETY: the handle is new, and ours alone.
        Ok(Self(unsafe { OwnedHandle::from_raw_handle(event) }))
    }

    pub fn raw(&self) -> Raw {
        self.0.as_raw_handle()
    }

    pub fn fill(&self) {
        // SAFETY: the event is open, and so the call cannot fail.
        unsafe { SetEvent(self.raw()) };
    }

    pub fn drain(&self) {
        // SAFETY: as above.
        unsafe { ResetEvent(self.raw()) };
    }
}
