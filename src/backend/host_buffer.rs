//! Inputs and results in host memory.

use std::any::Any;
use std::ptr::NonNull;
use std::sync::Arc;

use super::Buffer;
use super::cache_buffer::{CacheMemory, Rows, spread};
use crate::Result;
use crate::graph::Bytes;

/// Bytes that a run may fill through a shared reference, which the [`Buffer`] rules make safe.
pub struct HostBuffer {
    /// Owns the memory, which is only ever reached through `content`. `None` if the caller does.
    owner: Option<Bytes>,
    capacity: usize,
    content: NonNull<[u8]>,
}

// SAFETY: it holds plain bytes, and is written through a shared reference only while nothing else touches it.
unsafe impl Send for HostBuffer {}
// SAFETY: as above.
unsafe impl Sync for HostBuffer {}

impl HostBuffer {
    pub fn zeroed(len: usize) -> Result<Self> {
        Bytes::zeroed(len).map(Self::owning)
    }

    /// As [`Bytes::sparse`].
    pub fn sparse(len: usize) -> Result<Self> {
        Bytes::sparse(len).map(Self::owning)
    }

    fn owning(mut owner: Bytes) -> Self {
        Self { capacity: owner.len(), content: NonNull::from(&mut *owner), owner: Some(owner) }
    }

    /// # Safety
    /// The bytes stay valid, and untouched by anyone else, while a run uses the buffer or it is read.
    pub unsafe fn borrowed(start: NonNull<u8>, len: usize) -> Self {
        Self { content: NonNull::slice_from_raw_parts(start, len), capacity: len, owner: None }
    }

    /// Refuses a run that would write the caller's memory where it also has an input or another result.
    pub fn ensure_apart(inputs: &[Arc<dyn Buffer>], results: &[Arc<dyn Buffer>]) -> Result<()> {
        for (index, result) in results.iter().enumerate() {
            let result = Self::of(&**result)?;
            if result.owner.is_some() {
                continue;
            }
            for other in inputs.iter().chain(&results[..index]) {
                let overlaps = result.overlaps(Self::of(&**other)?.content.as_ptr());
                ensure!(!overlaps, InvalidArgument, "a bound output overlaps an input or another output");
            }
        }
        Ok(())
    }

    fn overlaps(&self, other: *const [u8]) -> bool {
        let (start, other_start) = (self.content.addr().get(), other.addr());
        start.max(other_start) < (start + self.content.len()).min(other_start + other.len())
    }

    pub fn of(buffer: &dyn Buffer) -> Result<&Self> {
        (buffer as &dyn Any).downcast_ref().ok_or_else(|| error!(Internal, "a buffer is not in host memory"))
    }

    /// The content, which the run that has the buffer as a result may write until it reports it ready.
    pub fn content(&self) -> NonNull<[u8]> {
        self.content
    }

    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the memory lives as long as `self`, and a buffer is not read while a run writes it.
        unsafe { self.content.as_ref() }
    }
}

impl Buffer for HostBuffer {
    fn capacity(&self) -> usize {
        self.capacity
    }

    fn resize(&mut self, bytes: usize) -> Result<()> {
        ensure!(bytes <= self.capacity, Internal, "a buffer of {} bytes cannot hold {bytes}", self.capacity);
        self.content = NonNull::slice_from_raw_parts(self.content.cast(), bytes);
        Ok(())
    }

    fn host(&self) -> Option<&[u8]> {
        Some(self.bytes())
    }

    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.host_mut().map(|content| content.copy_from_slice(bytes))
    }

    fn read(&self, bytes: &mut [u8]) -> Result<()> {
        assert_eq!(bytes.len(), self.content.len());
        // SAFETY: both have this length. They overlap if the caller reads an output into the memory that it is bound to.
        unsafe { std::ptr::copy(self.content.as_ptr().cast(), bytes.as_mut_ptr(), bytes.len()) };
        Ok(())
    }

    fn host_mut(&mut self) -> Result<&mut [u8]> {
        // SAFETY: the memory lives as long as `self`, which is borrowed exclusively.
        Ok(unsafe { self.content.as_mut() })
    }
}

impl CacheMemory for HostBuffer {
    fn write_rows(&mut self, rows: Rows, dense: &[u8]) -> Result<()> {
        self.host_mut().map(|content| spread(dense, rows, content))
    }

    fn read_rows(&self, rows: Rows, dense: &mut [u8]) -> Result<()> {
        let row_bytes = dense.len() / rows.count;
        assert!(row_bytes <= rows.pitch && rows.count * rows.pitch <= self.content.len());
        for (row, target) in dense.chunks_exact_mut(row_bytes).enumerate() {
            // SAFETY: the bytes lie in the buffer, and runs write only after them.
            unsafe {
                target.as_mut_ptr().copy_from(self.content.cast::<u8>().add(row * rows.pitch).as_ptr(), row_bytes)
            };
        }
        Ok(())
    }
}
