//! Inputs and results: device memory with a pinned twin on the host.

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::Instant;

use super::driver::{DeviceMemory, Event, Gpu, PinnedMemory, Pitched, Stream};
use super::staging::Staging;
use crate::Result;
use crate::backend::cache_buffer::{CacheMemory, Rows};
use crate::backend::{Buffer, join_on_host};
use crate::lock::lock;

/// Buffers up to this size are copied by a kernel of the run, larger ones by the copy engines.
pub const SMALL_BYTES: usize = 256 << 10;
/// From this size on a buffer arrives in [`SLICES`] equal slices, each of which a run can wait for.
pub const SLICED_BYTES: usize = 4 << 20;
pub const SLICES: usize = 4;

/// What the buffers of a back end share.
pub struct Link {
    pub gpu: &'static Gpu,
    /// One queue for all uploads: the first run's input then arrives first.
    uploads: Stream,
    /// Gathers the inputs of a batch, which must not queue behind the uploads of later requests.
    joins: Stream,
    /// Downloads that a reader asks for.
    fetches: Stream,
    staging: Staging,
}

impl Link {
    pub fn new(gpu: &'static Gpu, threads: usize) -> Result<Self> {
        let staging = Staging::new(threads);
        Ok(Self { gpu, uploads: Stream::new(gpu)?, joins: Stream::new(gpu)?, fetches: Stream::new(gpu)?, staging })
    }

    /// Device memory that holds `bytes`.
    pub fn upload(&self, bytes: &[u8]) -> Result<DeviceMemory> {
        let memory = DeviceMemory::new(self.gpu, bytes.len())?;
        // SAFETY: both stay allocated until the stream has finished.
        unsafe { self.fetches.upload(memory.address(), bytes.as_ptr(), bytes.len()) }?;
        self.fetches.finish()?;
        Ok(memory)
    }

    /// # Safety
    /// `from` holds as many bytes as `to`, which nothing is writing.
    pub unsafe fn fetch(&self, to: &mut [u8], from: u64) -> Result<()> {
        // SAFETY: the caller vouches for the source, and the copy ends before the borrow.
        unsafe { self.fetches.download(to.as_mut_ptr(), from, to.len()) }?;
        self.fetches.finish()
    }
}

#[derive(Clone, Copy)]
struct State {
    /// Which sides hold the content. Only a small buffer is ever on the host alone.
    on_host: bool,
    on_device: bool,
    /// Whether the device side is complete only after the events of `arrivals`.
    arriving: bool,
    /// When the last upload began, until a run has seen it.
    upload_start: Option<Instant>,
}

pub struct GpuBuffer {
    link: Arc<Link>,
    len: usize,
    capacity: usize,
    address: u64,
    /// `None` for the caller's own memory.
    owned: Option<DeviceMemory>,
    /// Made when first needed, since a chained result never is on the host.
    host: OnceLock<PinnedMemory>,
    /// As many as a content of the full capacity has slices.
    arrivals: Vec<Event>,
    state: Mutex<State>,
}

fn slice_count(len: usize) -> usize {
    if len < SLICED_BYTES { 1 } else { SLICES }
}

impl GpuBuffer {
    fn new(link: &Arc<Link>, len: usize, address: u64, owned: Option<DeviceMemory>) -> Result<Self> {
        let state = Mutex::new(State { on_host: false, on_device: true, arriving: false, upload_start: None });
        Ok(Self {
            link: link.clone(),
            len,
            capacity: len,
            address,
            owned,
            host: OnceLock::new(),
            arrivals: (0..slice_count(len)).map(|_| Event::new(link.gpu)).collect::<Result<_>>()?,
            state,
        })
    }

    pub fn uninitialised(link: &Arc<Link>, len: usize) -> Result<Self> {
        let memory = DeviceMemory::new(link.gpu, len)?;
        Self::new(link, len, memory.address(), Some(memory))
    }

    pub fn zeroed(link: &Arc<Link>, len: usize) -> Result<Self> {
        let mut buffer = Self::uninitialised(link, len)?;
        if buffer.is_small() {
            buffer.host_mut()?.fill(0);
            buffer.filled()?;
        } else {
            // SAFETY: the buffer waits for its arrival before it frees or hands out the memory.
            unsafe { link.uploads.fill(buffer.address, 0, len) }?;
            for arrival in &buffer.arrivals {
                link.uploads.record(arrival)?;
            }
            buffer.state().arriving = true;
        }
        Ok(buffer)
    }

    pub fn borrowed(link: &Arc<Link>, address: u64, len: usize) -> Result<Self> {
        ensure!(address.is_multiple_of(16), InvalidArgument, "device pointer {address:#x} is not aligned to 16 bytes");
        link.gpu.check_range(address, len)?;
        Self::new(link, len, address, None)
    }

    /// The buffer, if it is one of `gpu`.
    pub fn of<'a>(buffer: &'a dyn Buffer, gpu: &Gpu) -> Option<&'a Self> {
        (buffer as &dyn std::any::Any).downcast_ref::<Self>().filter(|buffer| buffer.link.gpu.number == gpu.number)
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn address(&self) -> u64 {
        self.address
    }

    fn is_small(&self) -> bool {
        self.len <= SMALL_BYTES
    }

    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    fn pinned(&self) -> Result<&PinnedMemory> {
        if let Some(host) = self.host.get() {
            return Ok(host);
        }
        ensure!(self.owned.is_some(), InvalidArgument, "the caller's device memory has no host side");
        let host = PinnedMemory::new(self.link.gpu, self.capacity)?;
        // SAFETY: the memory is fresh, and that long.
        unsafe { host.start().write_bytes(0, self.capacity) };
        Ok(self.host.get_or_init(|| host))
    }

    /// The end of the last upload.
    pub fn arrival(&self) -> &Event {
        &self.arrivals[slice_count(self.len) - 1]
    }

    /// For each slice of the content.
    fn arrivals(&self) -> &[Event] {
        &self.arrivals[..slice_count(self.len)]
    }

    /// Has later work in `stream` wait until the slices up to this one are on the device.
    pub fn await_slice(&self, stream: &Stream, slice: usize) -> Result<()> {
        if self.state().arriving {
            stream.wait_for(self.arrivals().get(slice).unwrap_or(self.arrival()))
        } else {
            Ok(())
        }
    }

    /// The host side if a run that reads it must copy that, and when an upload began that no run has seen.
    pub fn open_input(&self) -> (Option<&PinnedMemory>, Option<Instant>) {
        let mut state = self.state();
        (self.host.get().filter(|_| !state.on_device), state.upload_start.take())
    }

    /// Readies it for a run in `stream` to fill. Returns the host side if the run is to fill that too.
    pub fn open_result(&self, stream: &Stream, downloads: bool) -> Result<Option<&PinnedMemory>> {
        let host = if downloads && self.owned.is_some() { Some(self.pinned()?) } else { None };
        self.await_slice(stream, SLICES)?;
        *self.state() = State { on_host: host.is_some(), on_device: true, arriving: false, upload_start: None };
        Ok(host)
    }

    /// The host side, once the last upload has let go of it.
    fn idle_host(&mut self) -> Result<*mut u8> {
        if self.state().arriving {
            self.arrival().wait()?;
        }
        Ok(self.pinned()?.start())
    }

    /// Uploads a stretch of the host side, and marks the slices that it completes.
    fn send(&self, stretch: Range<usize>) -> Result<()> {
        let host = self.pinned()?.start();
        let mut start = stretch.start;
        for (slice, arrival) in self.arrivals().iter().enumerate() {
            let slice_end = (self.len * (slice + 1)).div_ceil(self.arrivals().len());
            let end = slice_end.min(stretch.end);
            if start < end {
                // SAFETY: both sides hold the range, and the last arrival guards them until the copy is done.
                unsafe { self.link.uploads.upload(self.address + start as u64, host.add(start), end - start) }?;
                start = end;
                if end == slice_end {
                    self.link.uploads.record(arrival)?;
                }
            }
        }
        Ok(())
    }

    /// Makes the host side the content, after filling it from `source` if there is one.
    fn publish(&mut self, source: Option<&[u8]>) -> Result<()> {
        // SAFETY: the memory is that long and initialised, and `&mut self` keeps everything else away.
        let target = unsafe { std::slice::from_raw_parts_mut(self.idle_host()?, self.len) };
        let large = !self.is_small();
        *self.state() =
            State { on_host: true, on_device: large, arriving: large, upload_start: large.then(Instant::now) };
        match source {
            Some(source) if large => self.link.staging.to_pinned(target, source, &|stretch| self.send(stretch)),
            Some(source) => {
                target.copy_from_slice(source);
                Ok(())
            }
            None if large => self.send(0..self.len),
            None => Ok(()),
        }
    }
}

impl Buffer for GpuBuffer {
    fn capacity(&self) -> usize {
        self.capacity
    }

    fn resize(&mut self, bytes: usize) -> Result<()> {
        ensure!(bytes <= self.capacity, Internal, "a buffer of {} bytes cannot hold {bytes}", self.capacity);
        if bytes != self.len {
            // Another length may have other slices.
            if self.state().arriving {
                self.arrival().wait()?;
            }
            *self.state() = State { on_host: false, on_device: true, arriving: false, upload_start: None };
            self.len = bytes;
        }
        Ok(())
    }

    fn host(&self) -> Option<&[u8]> {
        let host = self.host.get().filter(|_| self.state().on_host)?;
        // SAFETY: the memory is that long, and nothing writes to a buffer that is being read.
        Some(unsafe { std::slice::from_raw_parts(host.start(), self.len) })
    }

    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        ensure!(bytes.len() == self.len, Internal, "{} bytes were written to a buffer of {}", bytes.len(), self.len);
        self.publish(Some(bytes))
    }

    fn read(&self, bytes: &mut [u8]) -> Result<()> {
        ensure!(bytes.len() == self.len, Internal, "{} bytes were read from a buffer of {}", bytes.len(), self.len);
        if let Some(source) = self.host() {
            return self.link.staging.to_caller(bytes, source);
        }
        if self.state().arriving {
            self.arrival().wait()?;
        }
        // SAFETY: the memory is that long, and nothing writes to a buffer that is being read.
        if bytes.is_empty() { Ok(()) } else { unsafe { self.link.fetch(bytes, self.address) } }
    }

    fn host_mut(&mut self) -> Result<&mut [u8]> {
        // SAFETY: the memory is that long and initialised, and borrowed with the buffer.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.idle_host()?, self.len) })
    }

    fn filled(&mut self) -> Result<()> {
        self.publish(None)
    }

    /// Parts that are on their way to the device already are joined there, behind their uploads.
    fn join<'a>(&mut self, parts: &[(&'a dyn Buffer, usize)]) -> Result<()> {
        let uploaded = |&(part, len): &(&'a dyn Buffer, usize)| {
            let part = Self::of(part, self.link.gpu).filter(|part| Arc::ptr_eq(&part.link, &self.link))?;
            (part.len == len && !part.is_small() && part.owned.is_some()).then_some(part)
        };
        let Some(sources) = parts.iter().map(uploaded).collect::<Option<Vec<_>>>() else {
            return join_on_host(self, parts);
        };
        ensure!(parts.iter().map(|part| part.1).sum::<usize>() == self.len, Internal, "the parts miss their whole");
        let stream = &self.link.joins;
        self.await_slice(stream, SLICES)?;
        *self.state() = State { on_host: false, on_device: true, arriving: true, upload_start: None };
        let mut to = self.address;
        for part in sources {
            part.await_slice(stream, SLICES)?;
            // SAFETY: both hold so many bytes. A part stays as it is until the batch's run ends, and freeing waits.
            unsafe { stream.copy(to, part.address, part.len) }?;
            to += part.len as u64;
        }
        self.arrivals().iter().try_for_each(|arrival| stream.record(arrival))
    }
}

/// A cache has no host side.
impl CacheMemory for GpuBuffer {
    fn write_rows(&mut self, rows: Rows, dense: &[u8]) -> Result<()> {
        let row_bytes = dense.len() / rows.count;
        assert!(row_bytes <= rows.pitch && rows.count * rows.pitch <= self.len);
        let from = Pitched::Host(dense.as_ptr().cast_mut(), row_bytes);
        // SAFETY: both have these rows, and the copy ends before the borrows.
        unsafe { self.link.fetches.copy_rows(Pitched::Device(self.address, rows.pitch), from, rows.count, row_bytes) }?;
        self.link.fetches.finish()
    }

    fn read_rows(&self, rows: Rows, dense: &mut [u8]) -> Result<()> {
        let row_bytes = dense.len() / rows.count;
        assert!(row_bytes <= rows.pitch && rows.count * rows.pitch <= self.len);
        let to = Pitched::Host(dense.as_mut_ptr(), row_bytes);
        // SAFETY: as above, and runs write only after these bytes.
        unsafe { self.link.fetches.copy_rows(to, Pitched::Device(self.address, rows.pitch), rows.count, row_bytes) }?;
        self.link.fetches.finish()
    }
}

impl Drop for GpuBuffer {
    fn drop(&mut self) {
        if self.state().arriving {
            // A broken context has no copy in flight either.
            let _ = self.arrival().wait();
        }
    }
}
