//! Host memory whose allocation may fail without ending the process.

use std::ops::{Deref, DerefMut};

use memmap2::MmapMut;

use super::limits;
use crate::{Result, machine};

const CACHE_LINE: usize = 64;
const HUGE_PAGE: usize = 2 << 20;
/// Fewer bytes are not worth a mapping of their own.
const LEAST_SPARSE: usize = 64 << 10;

/// Needs up to this are never refused, which spares small models the look at the machine.
const ALWAYS_FITS: usize = 64 << 20;

/// Refuses what could not fit even if nothing else used the machine. A system that overcommits would grant it, and
/// kill the process later.
pub fn ensure_fits(bytes: usize) -> Result<()> {
    if bytes > ALWAYS_FITS {
        let most = machine::memory_bytes().min(limits::ALLOCATION_BYTES);
        ensure!(bytes as u64 <= most, OutOfMemory, "out of memory: {bytes} bytes are needed, and the limit is {most}");
    }
    Ok(())
}

/// Bytes that start on a cache line.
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

    /// Zeroed bytes of which most may never be used, and which take memory only as they are.
    pub fn sparse(len: usize) -> Result<Self> {
        if len < LEAST_SPARSE {
            return Self::zeroed(len);
        }
        ensure_fits(len)?;
        let pages =
            MmapMut::map_anon(len).map_err(|_| error!(OutOfMemory, "out of memory: cannot allocate {len} bytes"))?;
        #[cfg(target_os = "linux")]
        let _ = pages.advise(memmap2::Advice::NoHugePage);
        Ok(Self { block: Block::Pages(pages), start: 0, len })
    }

    /// Zeroed bytes that are all about to be written, and whose pages are therefore faulted in at once.
    pub fn for_filling(len: usize) -> Result<Self> {
        #[allow(unused_mut, reason = "only Linux has a choice of pages")]
        let mut bytes = Self::zeroed(len)?;
        #[cfg(target_os = "linux")]
        if let Block::Pages(pages) = &mut bytes.block {
            make_resident(pages, bytes.start..bytes.start + len);
        }
        Ok(bytes)
    }

    /// The first `len` bytes of a private mapping.
    pub fn in_pages(pages: MmapMut, len: usize) -> Self {
        Self { block: Block::Pages(pages), start: 0, len }
    }

    pub fn copy_of(source: &[u8]) -> Result<Self> {
        let mut bytes = Self::for_filling(source.len())?;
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

/// Faults in pages of whichever size comes quicker. A huge page usually takes a tenth of the time of as many small ones,
/// but five times as long where the system must first compact its memory, or get it back from a hypervisor.
#[cfg(target_os = "linux")]
fn make_resident(pages: &mut MmapMut, std::ops::Range { mut start, end }: std::ops::Range<usize>) {
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
    use std::time::{Duration, Instant};

    use memmap2::Advice;

    const SLOW_FAULT: Duration = Duration::from_millis(2);
    const BYTES_BEFORE_RETRY: usize = 128 << 20;
    static BYTES_IN_SMALL_PAGES: AtomicUsize = AtomicUsize::new(0);

    while start + HUGE_PAGE <= end && BYTES_IN_SMALL_PAGES.load(Relaxed) == 0 {
        let before = Instant::now();
        pages[start] = 0;
        std::hint::black_box(&mut *pages);
        if before.elapsed() > SLOW_FAULT {
            BYTES_IN_SMALL_PAGES.store(BYTES_BEFORE_RETRY, Relaxed);
        }
        start += HUGE_PAGE;
    }
    let _ = BYTES_IN_SMALL_PAGES.fetch_update(Relaxed, Relaxed, |left| Some(left.saturating_sub(end - start)));
    // The last advice lets the system merge the small pages at its leisure.
    for advice in [Advice::NoHugePage, Advice::PopulateWrite, Advice::HugePage] {
        let _ = pages.advise_range(advice, start, end - start);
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_for_filling_are_aligned_zeros_on_both_sides_of_a_huge_page() {
        for len in [0, 100, HUGE_PAGE - 1, HUGE_PAGE, 2 * HUGE_PAGE + 5] {
            let bytes = Bytes::for_filling(len).unwrap();
            assert_eq!((bytes.len(), bytes.as_ptr().addr() % CACHE_LINE), (len, 0));
            assert!(bytes.iter().all(|&byte| byte == 0));
        }
    }
}
