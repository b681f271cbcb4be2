//! Host memory whose allocation may fail without ending the process.

use std::ops::{Deref, DerefMut};

use memmap2::MmapMut;

use super::ensure_fits;
use crate::Result;

const CACHE_LINE: usize = 64;
const HUGE_PAGE: usize = 2 << 20;

/// Zeroed bytes that start on a cache line.
pub struct Bytes {
    block: Block,
    start: usize,
    len: usize,
}

enum Block {
    Heap(Vec<u8>),
    Pages(MmapMut),
}

impl Bytes {
    pub fn zeroed(len: usize) -> Result<Self> {
        let refusal = || error!(OutOfMemory, "out of memory: cannot allocate {len} bytes");
        ensure_fits(len)?;
        let (block, alignment) = if len < HUGE_PAGE {
            (Block::Heap(bytemuck::try_zeroed_vec(len + CACHE_LINE).map_err(|()| refusal())?), CACHE_LINE)
        } else {
            let pages = MmapMut::map_anon(len + HUGE_PAGE).map_err(|_| refusal())?;
            // Huge pages spare most page faults and TLB misses; without them the memory is merely slower.
            // The tail keeps small pages, so that it takes no more memory than it uses.
            #[cfg(target_os = "linux")]
            let _ = pages.advise_range(memmap2::Advice::HugePage, 0, len + pages.as_ptr().align_offset(HUGE_PAGE));
            (Block::Pages(pages), HUGE_PAGE)
        };
        let address = match &block {
            Block::Heap(bytes) => bytes.as_ptr().addr(),
            Block::Pages(bytes) => bytes.as_ptr().addr(),
        };
        Ok(Self { block, start: address.next_multiple_of(alignment) - address, len })
    }

    pub fn copy_of(source: &[u8]) -> Result<Self> {
        let mut bytes = Self::zeroed(source.len())?;
        bytes.copy_from_slice(source);
        Ok(bytes)
    }

    /// The bytes as elements; their count must be a multiple of the element's size.
    pub fn elements<T: bytemuck::Pod>(&self) -> &[T] {
        bytemuck::cast_slice(self)
    }

    pub fn elements_mut<T: bytemuck::Pod>(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(self)
    }
}

impl Deref for Bytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        let block: &[u8] = match &self.block {
            Block::Heap(bytes) => bytes,
            Block::Pages(bytes) => bytes,
        };
        &block[self.start..][..self.len]
    }
}

impl DerefMut for Bytes {
    fn deref_mut(&mut self) -> &mut [u8] {
        let block: &mut [u8] = match &mut self.block {
            Block::Heap(bytes) => bytes,
            Block::Pages(bytes) => bytes,
        };
        &mut block[self.start..][..self.len]
    }
}

impl AsRef<[u8]> for Bytes {
    fn as_ref(&self) -> &[u8] {
        self
    }
}
