//! Inputs and results in host memory.

use std::any::Any;
use std::ptr::NonNull;

use super::Buffer;
use crate::Result;
use crate::graph::Bytes;

/// Bytes that a run may fill through a shared reference, which the [`Buffer`] rules make safe.
pub struct HostBuffer {
    /// Owns the memory, which is only ever reached through `content`.
    _owner: Bytes,
    capacity: usize,
    content: NonNull<[u8]>,
}

// SAFETY: it owns plain bytes, and is written through a shared reference only while nothing else touches it.
unsafe impl Send for HostBuffer {}
// SAFETY: as above.
unsafe impl Sync for HostBuffer {}

impl HostBuffer {
    pub fn zeroed(len: usize) -> Result<Self> {
        let mut owner = Bytes::zeroed(len)?;
        Ok(Self { content: NonNull::from(&mut *owner), capacity: len, _owner: owner })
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
        bytes.copy_from_slice(self.bytes());
        Ok(())
    }

    fn host_mut(&mut self) -> Result<&mut [u8]> {
        // SAFETY: the memory lives as long as `self`, which is borrowed exclusively.
        Ok(unsafe { self.content.as_mut() })
    }
}
