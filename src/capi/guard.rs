//! Turns results and panics into status codes, and keeps the text that C borrows from each thread.

use std::cell::{Cell, RefCell};
use std::ffi::{CString, c_char, c_int};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread::LocalKey;

use super::host::Shelter;
use crate::{Error, Result};

thread_local! {
    static LAST_CODE: Cell<c_int> = const { Cell::new(0) };
    static LAST_MESSAGE: RefCell<Option<CString>> = const { RefCell::new(None) };
    static LAST_TEXT: RefCell<Option<CString>> = const { RefCell::new(None) };
}

/// Runs an entry point: 0 or -1, no panic, and `errno` as it was.
pub fn guard(body: impl FnOnce() -> Result<()>) -> c_int {
    let errno = errno::errno();
    let status = caught(body).map_or_else(|error| fail(&error), |()| 0);
    errno::set_errno(errno);
    status
}

pub fn caught<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    let _shelter = Shelter::enter();
    prepare_process();
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|panic| Err(Error::from_panic(panic)))
}

#[cold]
fn fail(error: &Error) -> c_int {
    set_last_error(Some(error));
    -1
}

fn prepare_process() {
    static ONCE: std::sync::Once = std::sync::Once::new();
    ONCE.call_once(|| {
        #[cfg(unix)]
        super::handles::fork::watch();
        // A panic reaches C as an error, so it is not also printed, unless `RUST_BACKTRACE` asks for that.
        if std::env::var_os("RUST_BACKTRACE").is_none_or(|value| value == "0") {
            std::panic::set_hook(Box::new(|_| ()));
        }
    });
}

pub fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', "\\0")).expect("no NUL is left")
}

// A call from a destructor may come after the thread's own storage is gone; it then goes without its text.
fn store(slot: &'static LocalKey<RefCell<Option<CString>>>, text: Option<&str>) {
    let _ = slot.try_with(|slot| slot.replace(text.map(c_string)));
}

fn borrow(slot: &'static LocalKey<RefCell<Option<CString>>>) -> *const c_char {
    slot.try_with(|slot| slot.borrow().as_ref().map(|text| text.as_ptr())).ok().flatten().unwrap_or(c"".as_ptr())
}

pub fn set_last_error(error: Option<&Error>) {
    LAST_CODE.set(error.map_or(0, |error| error.code() as c_int));
    store(&LAST_MESSAGE, error.map(Error::message));
}

pub fn last_message() -> *const c_char {
    borrow(&LAST_MESSAGE)
}

pub fn last_code() -> c_int {
    LAST_CODE.get()
}

/// A copy of `text` that lasts until this thread's next call of this function.
pub fn lend_text(text: &str) -> *const c_char {
    store(&LAST_TEXT, Some(text));
    borrow(&LAST_TEXT)
}
