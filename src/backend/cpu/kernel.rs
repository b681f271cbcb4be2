//! What a plan's steps have in common.

use std::ops::Range;
use std::sync::Arc;

use super::simd::Simd;
use super::threads::Team;
use crate::backend::Observer;
use crate::backend::float_mode::FloatMode;

/// Work, in cycles, below which handing a task to another thread costs more than it saves.
const TASK_CYCLES: usize = 6000;
/// Tasks for each thread: enough that one which starts late or runs slowly delays the step but little.
const TASKS_PER_THREAD: usize = 8;

/// What a kernel is prepared for.
#[derive(Clone, Copy, Debug)]
pub struct Target {
    pub simd: Simd,
    pub threads: usize,
}

impl Target {
    /// The number of tasks for work that takes one thread about `cycles`.
    pub fn tasks_for(&self, cycles: usize) -> usize {
        if self.threads == 1 {
            return 1;
        }
        let tasks = (cycles / TASK_CYCLES).clamp(1, self.threads * TASKS_PER_THREAD);
        if tasks > self.threads { tasks - tasks % self.threads } else { tasks }
    }
}

/// Range number `index` of `0..count`, cut into `parts` nearly equal ranges.
pub fn even_range(count: usize, parts: usize, index: usize) -> Range<usize> {
    let bound = |index: usize| count / parts * index + (count % parts).min(index);
    bound(index)..bound(index + 1)
}

/// One step, with every choice made that does not depend on a run's data. It allocates nothing when it runs.
pub trait Kernel: Send + Sync {
    /// The kernel and its variant, for profiles.
    fn name(&self) -> String;

    /// The bytes of [`Scratch`] that each thread needs.
    fn scratch_bytes(&self) -> usize {
        0
    }

    /// The bytes of [`Context::shared`] that it needs.
    fn shared_bytes(&self) -> usize {
        0
    }

    /// Whether its tasks may treat denormal floats as zero, as sums of products can afford to.
    fn flushes_denormals(&self) -> bool {
        false
    }

    /// # Safety
    /// The context's buffers are those of the node that the kernel was prepared for, nothing else writes to them
    /// meanwhile, and its scratch space is as large as the kernel asked.
    unsafe fn run(&self, context: &Context<'_>);
}

impl<K: Kernel> Kernel for Arc<K> {
    fn name(&self) -> String {
        K::name(self)
    }

    fn scratch_bytes(&self) -> usize {
        K::scratch_bytes(self)
    }

    fn shared_bytes(&self) -> usize {
        K::shared_bytes(self)
    }

    fn flushes_denormals(&self) -> bool {
        K::flushes_denormals(self)
    }

    unsafe fn run(&self, context: &Context<'_>) {
        // SAFETY: passed on to the caller.
        unsafe { K::run(self, context) }
    }
}

/// The memory and the threads of one step of one run.
pub struct Context<'a> {
    pub(super) inputs: &'a [*const u8],
    pub(super) output: *mut u8,
    pub(super) shared: *mut u8,
    /// `scratch_bytes` for each of the team's threads.
    pub(super) scratch: *mut u8,
    pub(super) scratch_bytes: usize,
    pub(super) flushes_denormals: bool,
    pub(super) target: Target,
    pub(super) team: &'a Team,
    pub(super) observer: Option<&'a dyn Observer>,
}

// SAFETY: it only hands out raw pointers, and each thread's own scratch space. Tasks do not ask the observer.
unsafe impl Sync for Context<'_> {}

impl Context<'_> {
    /// The start of the buffer of the node that this input views. The kernel adds the view's offset.
    pub fn input<T>(&self, index: usize) -> *const T {
        self.inputs[index].cast()
    }

    /// The start of the node's own buffer, whose content is arbitrary.
    pub fn output<T>(&self) -> *mut T {
        self.output.cast()
    }

    /// Working memory for all threads together. It starts on a cache line, with arbitrary content.
    pub fn shared<T>(&self) -> *mut T {
        self.shared.cast()
    }

    /// Whether a long kernel may return at once, with its output unfinished. Not to be called from a task.
    pub fn is_cancelled(&self) -> bool {
        self.observer.is_some_and(Observer::is_cancelled)
    }

    /// Calls `task` for each of `0..count`, on any of the threads. Calls must not nest.
    pub fn parallel(&self, count: usize, task: impl Fn(usize, &mut Scratch) + Sync) {
        self.team.share(count, &|seat, tasks| {
            let _mode = self.flushes_denormals.then(FloatMode::flushing_denormals);
            let mut scratch = Scratch { start: self.scratch.wrapping_add(seat * self.scratch_bytes), holds: None };
            for index in tasks {
                task(index, &mut scratch);
            }
        });
    }

    /// Covers `0..count` with ranges, as many as suit items of about `cycles` each. Calls must not nest.
    pub fn parallel_ranges(&self, count: usize, cycles: usize, task: impl Fn(Range<usize>, &mut Scratch) + Sync) {
        let parts = self.target.tasks_for(count.saturating_mul(cycles)).min(count);
        self.parallel(parts, |index, scratch| task(even_range(count, parts, index), scratch));
    }
}

/// One thread's working memory. It starts on a cache line, with arbitrary content.
pub struct Scratch {
    start: *mut u8,
    holds: Option<usize>,
}

impl Scratch {
    pub fn start<T>(&self) -> *mut T {
        self.start.cast()
    }

    /// Notes that the memory is to hold the data that the kernel calls `key`. False if this thread's previous task of
    /// the same section has left that very data there.
    pub fn needs(&mut self, key: usize) -> bool {
        self.holds.replace(key) != Some(key)
    }
}
