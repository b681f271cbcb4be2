//! The objects that C holds, by number. No number is used twice, so a stale handle never finds a newer object.

use std::any::Any;
use std::collections::BTreeMap;
use std::ffi::c_void;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError, RwLock, RwLockWriteGuard};

use crate::lock::lock;
use crate::{Error, Result};

pub type Handle = *mut c_void;

type Table = BTreeMap<usize, Arc<dyn Any + Send + Sync>>;

static TABLE: RwLock<Table> = RwLock::new(BTreeMap::new());

/// Go's collector ends the program at a pointer into the first page, so handles start above it.
static NEXT: AtomicUsize = AtomicUsize::new(1 << 16);

pub trait Object: Any + Send + Sync {
    /// What messages call it.
    const NAME: &str;
}

fn write() -> RwLockWriteGuard<'static, Table> {
    TABLE.write().unwrap_or_else(PoisonError::into_inner)
}

/// Registers the object that `make` builds for its handle.
pub fn insert<T: Object>(make: impl FnOnce(usize) -> T) -> Handle {
    let number = NEXT.fetch_add(1, Ordering::Relaxed);
    let object = Arc::new(make(number));
    write().insert(number, object);
    std::ptr::without_provenance_mut(number)
}

#[cold]
fn invalid(name: &str, handle: Handle) -> Error {
    let fault = if handle.is_null() { "is null" } else { "was freed, or never came from this library" };
    error!(InvalidHandle, "the {name} handle {fault}")
}

fn find<T: Object>(table: &Table, handle: Handle) -> Option<Arc<T>> {
    table.get(&handle.addr())?.clone().downcast().ok()
}

pub fn get<T: Object>(handle: Handle) -> Result<Arc<T>> {
    find(&TABLE.read().unwrap_or_else(PoisonError::into_inner), handle).ok_or_else(|| invalid(T::NAME, handle))
}

/// Invalidates the handle and returns its object. As with `free`, a null handle is no error.
pub fn remove<T: Object>(handle: Handle) -> Result<Option<Arc<T>>> {
    if handle.is_null() {
        return Ok(None);
    }
    let mut table = write();
    let object = find(&table, handle).ok_or_else(|| invalid(T::NAME, handle))?;
    table.remove(&handle.addr());
    Ok(Some(object))
}

/// Works briefly on data that a forked child must find unlocked. `work` may take no other lock.
pub fn with_locked<T, R>(data: &Mutex<T>, work: impl FnOnce(&mut T) -> R) -> R {
    let _no_fork = TABLE.read().unwrap_or_else(PoisonError::into_inner);
    work(&mut lock(data))
}

/// Holds the table across a fork, so that no thread that the child lacks is inside it.
#[cfg(unix)]
pub mod fork {
    use std::cell::Cell;
    use std::mem::ManuallyDrop;

    use super::*;

    thread_local! {
        static HELD: Cell<Option<ManuallyDrop<RwLockWriteGuard<'static, Table>>>> = const { Cell::new(None) };
    }

    /// Call it once, before any compilation. The runtime's handler then runs first, and waits with the table open.
    pub fn watch() {
        extern "C" fn hold() {
            HELD.set(Some(ManuallyDrop::new(write())));
        }
        extern "C" fn release() {
            drop(HELD.take().map(ManuallyDrop::into_inner));
        }
        // SAFETY: the handlers stay loaded for as long as they are registered.
        unsafe { libc::pthread_atfork(Some(hold), Some(release), Some(release)) };
    }
}
