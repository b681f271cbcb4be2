//! Runs a plan: queues all its segments and downloads at once, then follows them by events.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::buffer::{GpuBuffer, SLICES, SMALL_BYTES};
use super::driver::{DeviceMemory, Event, Stream};
use super::plan::{GpuPlan, IoSlot};
use super::replays::{Arena, Binding, Replays};
use crate::Result;
use crate::backend::{Activity, Buffer, Executor, Plan, Run, Span, grown, own_plan};

/// Beyond this many plans, the graphs of the one that ran longest ago are dropped.
const MOST_PLANS: usize = 256;

/// The large results of an executor, which the copy engine brings while later segments compute.
struct Downloads {
    stream: Stream,
    /// For each result, when its copy began and ended.
    marks: Vec<[Event; 2]>,
}

pub struct GpuExecutor {
    plan: Arc<GpuPlan>,
    stream: Stream,
    /// Absent only after growing has failed.
    arena: Option<Arc<Arena>>,
    /// For the plans that have run in the arena; the current one's are last.
    replays: Vec<Replays>,
    downloads: Option<Downloads>,
    /// Orders the run after the caller's stream.
    cue: Event,
    start: Event,
    /// For each segment, and more if an earlier plan had more.
    ends: Vec<Event>,
    /// Of the run in progress, for each slot.
    bindings: Vec<Binding>,
    upload_starts: Vec<Option<Instant>>,
    /// Where the kernels of profiled runs note their times.
    times: Option<DeviceMemory>,
}

fn is_downloaded_apart(slot: &IoSlot) -> bool {
    slot.crosses && slot.bytes > SMALL_BYTES
}

impl GpuExecutor {
    pub fn new(plan: Arc<GpuPlan>) -> Result<Self> {
        let gpu = plan.link.gpu;
        let mut executor = Self {
            plan: plan.clone(),
            stream: Stream::new(gpu)?,
            arena: None,
            replays: Vec::new(),
            downloads: None,
            cue: Event::new(gpu)?,
            start: Event::new(gpu)?,
            ends: Vec::new(),
            bindings: Vec::new(),
            upload_starts: Vec::new(),
            times: None,
        };
        executor.load(plan)?;
        Ok(executor)
    }

    fn arena_for(&mut self, plan: &GpuPlan) -> Result<Arc<Arena>> {
        let needed = plan.arena_bytes();
        let arena = match self.arena.take() {
            Some(arena) if arena.bytes >= needed => arena,
            outgrown => {
                // Device memory is scarce, so the old arena goes first, with the graphs that point into it.
                self.replays.clear();
                let roomy = grown(outgrown.map_or(0, |arena| arena.bytes), needed);
                let allocate = |bytes| Arena::new(plan.link.gpu, bytes, &self.stream);
                Arc::new(allocate(roomy).or_else(|_| allocate(needed))?)
            }
        };
        Ok(self.arena.insert(arena).clone())
    }

    fn load(&mut self, plan: Arc<GpuPlan>) -> Result<()> {
        let gpu = plan.link.gpu;
        while self.ends.len() < plan.segments.len() {
            self.ends.push(Event::new(gpu)?);
        }
        if let Some(last) = plan.slots[plan.input_count..].iter().rposition(is_downloaded_apart) {
            let downloads = match &mut self.downloads {
                Some(downloads) => downloads,
                none => none.insert(Downloads { stream: Stream::new(gpu)?, marks: Vec::new() }),
            };
            while downloads.marks.len() <= last {
                downloads.marks.push([Event::new(gpu)?, Event::new(gpu)?]);
            }
        }
        let arena = self.arena_for(&plan)?;
        let replays = match self.replays.iter().rposition(|replays| Arc::ptr_eq(&replays.plan, &plan)) {
            Some(known) => self.replays.remove(known),
            None => Replays::new(plan.clone(), arena),
        };
        if self.replays.len() == MOST_PLANS {
            self.replays.remove(0);
        }
        self.replays.push(replays);
        self.bindings.clear();
        self.bindings.resize(plan.slots.len(), [0; 2]);
        self.upload_starts.clear();
        self.upload_starts.resize(plan.input_count, None);
        self.times = None;
        self.plan = plan;
        Ok(())
    }

    fn buffer<'a>(&self, buffer: &'a Arc<dyn Buffer>, slot: usize) -> Result<&'a GpuBuffer> {
        let buffer =
            GpuBuffer::of(&**buffer, self.plan.link.gpu).filter(|buffer| buffer.len() == self.plan.slots[slot].bytes);
        buffer.ok_or_else(|| error!(Internal, "buffer {slot} of a run is of another device or size"))
    }

    fn bind(&mut self, run: &Run<'_>) -> Result<()> {
        let inputs = self.plan.input_count;
        let complete = run.inputs.len() == inputs && inputs + run.results.len() == self.bindings.len();
        ensure!(complete, Internal, "a run has the wrong number of buffers");
        for (slot, buffer) in run.inputs.iter().chain(run.results).enumerate() {
            let buffer = self.buffer(buffer, slot)?;
            let crosses = self.plan.slots[slot].crosses;
            let host = if slot >= inputs {
                buffer.open_result(&self.stream, crosses)?
            } else if crosses {
                buffer.await_slice(&self.stream, if self.plan.sliced_input == Some(slot) { 0 } else { SLICES })?;
                let (host, upload_start) = buffer.open_input();
                self.upload_starts[slot] = upload_start;
                host
            } else if self.plan.slots[slot].is_cache {
                None
            } else {
                continue;
            };
            self.bindings[slot] = [buffer.address(), host.map_or(0, |host| host.address())];
        }
        Ok(())
    }

    fn launch_count(&self) -> usize {
        self.plan.segments.iter().map(|segment| segment.items.len()).sum()
    }

    /// The events around a result's download, if the run in progress makes one.
    fn download_marks(&self, result: usize) -> Option<&[Event; 2]> {
        let slot = self.plan.input_count + result;
        let is_downloaded = self.bindings[slot][1] != 0 && is_downloaded_apart(&self.plan.slots[slot]);
        self.downloads.as_ref()?.marks.get(result).filter(|_| is_downloaded)
    }

    fn enqueue(&mut self, run: &Run<'_>) -> Result<()> {
        self.bind(run)?;
        if run.spans.is_some() && self.times.is_none() {
            let bytes = 16 * self.launch_count();
            self.times = Some(self.plan.link.upload(&vec![0; bytes.max(16)])?);
        }
        let times = self.times.as_ref().filter(|_| run.spans.is_some()).map_or(0, DeviceMemory::address);
        let sliced = self.plan.sliced_input.map(|slot| self.buffer(&run.inputs[slot], slot)).transpose()?;
        let replays = self.replays.last_mut().ok_or_else(|| error!(Internal, "an executor has no memory"))?;
        let replays = replays.select(&self.bindings, times)?;
        if let Some(callers) = run.observer.stream() {
            // SAFETY: the observer vouches for the stream until `launched`.
            unsafe { self.stream.follow(callers, &self.cue) }?;
        }
        self.stream.record(&self.start)?;
        for (number, (replay, end)) in replays.iter_mut().zip(&self.ends).enumerate() {
            if let Some(buffer) = sliced.filter(|_| (1..SLICES).contains(&number)) {
                buffer.await_slice(&self.stream, number)?;
            }
            if let Some(replay) = replay {
                // SAFETY: the buffers have the plan's sizes, and `run` holds them until the stream is done.
                unsafe { replay.launch(&self.stream) }?;
            }
            self.stream.record(end)?;
        }
        if let Some(Downloads { stream, .. }) = &self.downloads {
            for (segment, end) in self.plan.segments.iter().zip(&self.ends) {
                for (result, [before, after]) in
                    segment.results.iter().filter_map(|&r| Some((r, self.download_marks(r)?)))
                {
                    let slot = self.plan.input_count + result;
                    let [device, host] = self.bindings[slot];
                    stream.wait_for(end)?;
                    stream.record(before)?;
                    // SAFETY: as above.
                    unsafe {
                        stream.download(
                            std::ptr::with_exposed_provenance_mut(host as usize),
                            device,
                            self.plan.slots[slot].bytes,
                        )
                    }?;
                    stream.record(after)?;
                }
            }
        }
        if let Some(callers) = run.observer.stream() {
            // SAFETY: as above.
            unsafe { self.last_end().hold_back(callers) }?;
        }
        run.observer.launched();
        Ok(())
    }

    fn last_end(&self) -> &Event {
        &self.ends[self.plan.segments.len() - 1]
    }

    fn follow(&self, run: &Run<'_>) -> Result<()> {
        for (number, (segment, end)) in self.plan.segments.iter().zip(&self.ends).enumerate() {
            end.wait()?;
            // Returning covers the results that nothing is awaited after, such as a decoder's dozens of caches.
            let is_last = number + 1 == self.plan.segments.len();
            let last_download = segment.results.iter().rposition(|&result| self.download_marks(result).is_some());
            for (place, &result) in segment.results.iter().enumerate() {
                self.download_marks(result).map_or(Ok(()), |[_, after]| after.wait())?;
                if !is_last || last_download.is_some_and(|last| place < last) {
                    run.observer.result_ready(result);
                }
            }
        }
        Ok(())
    }

    /// The timeline of the run that has just finished. The device's clocks are tied to the host's at its end.
    fn profile(&self, run: &Run<'_>, entered: Instant, spans: &mut Vec<Span>) -> Result<()> {
        let marks = (0..run.results.len()).filter_map(|result| Some((result, self.download_marks(result)?)));
        let mut overrun: f64 = 0.0;
        for (_, [_, after]) in marks.clone() {
            overrun = overrun.max(after.micros_since(self.last_end())?);
        }
        let end_us = entered.elapsed().as_secs_f64() * 1e6 - overrun;
        let time_of = |event: &Event| Ok::<_, crate::Error>(end_us - self.last_end().micros_since(event)?);
        let mut add = |activity, start_us: f64, end_us: f64| {
            spans.push(Span { activity, start_us, duration_us: (end_us - start_us).max(0.0) })
        };
        for (input, start) in
            self.upload_starts.iter().enumerate().filter_map(|(input, start)| Some((input, (*start)?)))
        {
            let start_us = -entered.saturating_duration_since(start).as_secs_f64() * 1e6;
            add(Activity::Upload(input), start_us, time_of(self.buffer(&run.inputs[input], input)?.arrival())?);
        }
        let mut times = vec![[0u64; 2]; self.launch_count()];
        if let Some(memory) = self.times.as_ref().filter(|_| !times.is_empty()) {
            // SAFETY: the memory has two words for each launch, and they have finished.
            unsafe { self.plan.link.fetch(bytemuck::cast_slice_mut(&mut times), memory.address()) }?;
        }
        let last = times.iter().map(|time| time[1]).max().unwrap_or(0);
        for (item, time) in self.plan.segments.iter().flat_map(|segment| &segment.items).zip(times) {
            let [start_us, finish_us] = time.map(|nanos| end_us - last.saturating_sub(nanos) as f64 / 1e3);
            let happened = |activity: &&Activity| match **activity {
                Activity::Step(_) => true,
                Activity::Upload(input) => self.bindings[input][1] != 0,
                Activity::Download(result) => self.bindings[self.plan.input_count + result][1] != 0,
            };
            for &activity in item.activities.iter().filter(happened) {
                add(activity, start_us, finish_us);
            }
        }
        for (result, [before, after]) in marks {
            add(Activity::Download(result), time_of(before)?, time_of(after)?);
        }
        Ok(())
    }
}

impl Executor for GpuExecutor {
    fn switch_to(&mut self, plan: &Arc<dyn Plan>) -> Result<()> {
        self.load(own_plan(plan)?)
    }

    fn run(&mut self, mut run: Run<'_>) -> Result<Duration> {
        let entered = Instant::now();
        run.observer.ensure_wanted()?;
        if let Err(error) = self.enqueue(&run).and_then(|()| self.follow(&run)) {
            // The device must let go of the buffers; the first failure is the one to report.
            let _ = self.stream.finish();
            let _ = self.downloads.as_ref().map(|downloads| downloads.stream.finish());
            return Err(error);
        }
        if let Some(spans) = run.spans.take() {
            self.profile(&run, entered, spans)?;
        }
        Ok(Duration::from_secs_f64(self.last_end().micros_since(&self.start)?.max(0.0) / 1e6))
    }
}
