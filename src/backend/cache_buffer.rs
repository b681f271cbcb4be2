//! Caches that grow in place: values that share host memory with room to spare, each a first part of the next.
//!
//! A run that appends claims the places after its input, and so changes no value that exists. If those places are
//! claimed already, it starts from a copy.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::{Buffer, HostBuffer};
use crate::Result;

/// A tensor as rows: one for each coordinate before the axis that grows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rows {
    pub count: usize,
    /// The bytes from one row to the next.
    pub pitch: usize,
}

struct Store {
    memory: Arc<HostBuffer>,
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
        let store = match Self::of(past) {
            Some(past) if past.store.rows == rows && past.row_bytes == past_bytes && claim(&past.store) => {
                past.store.clone()
            }
            _ => {
                let spare = spare.and_then(Arc::into_inner).filter(|store| store.rows == rows);
                let mut memory = match spare.and_then(|store| Arc::into_inner(store.memory)) {
                    Some(memory) => memory,
                    None => HostBuffer::sparse(rows.count * rows.pitch)?,
                };
                spread(past, past_bytes, rows, memory.host_mut()?)?;
                Arc::new(Store { memory: Arc::new(memory), rows, claimed: AtomicUsize::new(row_bytes) })
            }
        };
        Ok(Self { store, row_bytes, earlier_row_bytes: past_bytes })
    }

    /// All rows with their room, which the run that appends takes as both its input and its result.
    pub fn memory(&self) -> Arc<dyn Buffer> {
        self.store.memory.clone()
    }

    fn row(&self, row: usize) -> &[u8] {
        let start = self.store.memory.content().cast::<u8>().as_ptr().wrapping_add(row * self.store.rows.pitch);
        assert!(row < self.store.rows.count);
        // SAFETY: the bytes lie in the store, and later runs write only after them.
        unsafe { std::slice::from_raw_parts(start, self.row_bytes) }
    }
}

/// Copies a value, whose rows have `row_bytes` each, to the starts of the rows of `target`.
pub fn spread(value: &dyn Buffer, row_bytes: usize, rows: Rows, target: &mut [u8]) -> Result<()> {
    let targets = target.chunks_exact_mut(rows.pitch).map(|row| &mut row[..row_bytes]).enumerate();
    if let Some(cache) = CacheBuffer::of(value).filter(|cache| cache.row_bytes == row_bytes) {
        for (row, target) in targets {
            target.copy_from_slice(cache.row(row));
        }
        return Ok(());
    }
    let mut fetched;
    let dense = if let Some(bytes) = value.host() {
        bytes
    } else {
        fetched = crate::graph::Bytes::for_filling(rows.count * row_bytes)?;
        value.read(&mut fetched)?;
        &fetched
    };
    for (row, target) in targets {
        target.copy_from_slice(&dense[row * row_bytes..][..row_bytes]);
    }
    Ok(())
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
        for (row, target) in bytes.chunks_exact_mut(self.row_bytes).enumerate() {
            target.copy_from_slice(self.row(row));
        }
        Ok(())
    }
}
