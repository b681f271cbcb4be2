//! Caches that grow in place: values that share memory with room to spare, each a first part of the next.
//!
//! A run that appends claims the places after its input, and so changes no value that exists. If those places are
//! claimed already, it starts from a copy.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::{Backend, Buffer};
use crate::Result;
use crate::graph::Bytes;

/// A tensor as rows: one for each coordinate before the axis that grows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rows {
    pub count: usize,
    /// The bytes from one row to the next.
    pub pitch: usize,
}

/// A device's memory for a cache. A run may take it as an input and as a result at once.
pub trait CacheMemory: Buffer {
    /// Copies the rows of a dense value to the starts of its own.
    fn write_rows(&mut self, rows: Rows, dense: &[u8]) -> Result<()>;

    /// Copies the start of each row into a dense value. A run may be writing after those starts.
    fn read_rows(&self, rows: Rows, dense: &mut [u8]) -> Result<()>;
}

struct Store {
    memory: Arc<dyn CacheMemory>,
    rows: Rows,
    /// The bytes of each row that some value has.
    claimed: AtomicUsize,
}

/// The first bytes of each row of a store. It can only be read.
pub struct CacheBuffer {
    store: Arc<Store>,
    row_bytes: usize,
    /// Of the value that it was appended to.
    earlier_row_bytes: usize,
}

impl CacheBuffer {
    fn of(buffer: &dyn Buffer) -> Option<&Self> {
        (buffer as &dyn Any).downcast_ref()
    }

    /// The value that `past` becomes once a run has filled the next `new_bytes` of each row of [`Self::memory`].
    /// `outdated` lends its memory, if a copy is needed and nothing else refers to it.
    pub fn after(
        backend: &dyn Backend,
        past: &dyn Buffer,
        past_bytes: usize,
        new_bytes: usize,
        rows: Rows,
        outdated: Option<Arc<dyn Buffer>>,
    ) -> Result<Self> {
        let row_bytes = past_bytes + new_bytes;
        ensure!(new_bytes > 0 && row_bytes <= rows.pitch, Internal, "a cache has no room");
        let spare = outdated.and_then(|outdated| Some(Self::of(&*outdated)?.store.clone()));
        let claim = |store: &Store| {
            store.claimed.compare_exchange(past_bytes, row_bytes, Ordering::AcqRel, Ordering::Relaxed).is_ok()
        };
        let store = match Self::of(past).filter(|past| backend.accepts(&*past.store.memory)) {
            Some(past) if past.store.rows == rows && past.row_bytes == past_bytes && claim(&past.store) => {
                past.store.clone()
            }
            _ => {
                let spare = spare.and_then(Arc::into_inner).filter(|store| store.rows == rows);
                let spare = spare.map(|store| store.memory).filter(|memory| Arc::strong_count(memory) == 1);
                let mut memory = spare.map_or_else(|| backend.allocate_cache(rows.count * rows.pitch), Ok)?;
                let target = Arc::get_mut(&mut memory).expect("nothing else refers to it");
                with_content(past, rows.count * past_bytes, &mut |dense| target.write_rows(rows, dense))?;
                Arc::new(Store { memory, rows, claimed: AtomicUsize::new(row_bytes) })
            }
        };
        Ok(Self { store, row_bytes, earlier_row_bytes: past_bytes })
    }

    /// All rows with their room, which the run that appends takes as both its input and its result.
    pub fn memory(&self) -> Arc<dyn Buffer> {
        self.store.memory.clone()
    }
}

/// Shows `visit` the value's `len` bytes in host memory.
pub fn with_content(value: &dyn Buffer, len: usize, visit: &mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()> {
    if let Some(bytes) = value.host() {
        return visit(bytes);
    }
    let mut fetched = Bytes::for_filling(len)?;
    value.read(&mut fetched)?;
    visit(&fetched)
}

/// Copies the rows of a dense value to the starts of the rows of `target`.
pub fn spread(dense: &[u8], rows: Rows, target: &mut [u8]) {
    for (source, target) in dense.chunks_exact(dense.len() / rows.count).zip(target.chunks_exact_mut(rows.pitch)) {
        target[..source.len()].copy_from_slice(source);
    }
}

impl Drop for CacheBuffer {
    /// Gives its own places back, unless a longer value has them too.
    fn drop(&mut self) {
        let claimed = &self.store.claimed;
        let _ = claimed.compare_exchange(self.row_bytes, self.earlier_row_bytes, Ordering::AcqRel, Ordering::Relaxed);
    }
}

impl Buffer for CacheBuffer {
    fn capacity(&self) -> usize {
        self.store.rows.count * self.row_bytes
    }

    fn resize(&mut self, _: usize) -> Result<()> {
        bail!(Internal, "a cache cannot be resized")
    }

    fn host(&self) -> Option<&[u8]> {
        None
    }

    fn write(&mut self, _: &[u8]) -> Result<()> {
        bail!(Internal, "a cache cannot be overwritten")
    }

    fn read(&self, bytes: &mut [u8]) -> Result<()> {
        ensure!(bytes.len() == self.capacity(), Internal, "a cache is read at another size");
        self.store.memory.read_rows(self.store.rows, bytes)
    }
}
