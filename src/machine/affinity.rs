//! The cores that threads may run on, where the system tells.

const WORDS: usize = 1024 / usize::BITS as usize;

/// A bit for each core, laid out as Linux's `cpu_set_t`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CoreSet([usize; WORDS]);

impl CoreSet {
    /// Linux keeps an affinity for each thread and none for a process. The main thread's stands in for it, as it does
    /// for `taskset`, together with the calling thread's.
    pub fn of_process() -> Option<Self> {
        Some(Self::of_main_thread()?.union(Self::of_this_thread()?))
    }

    pub fn of_main_thread() -> Option<Self> {
        system::get(std::process::id())
    }

    pub fn of_this_thread() -> Option<Self> {
        system::get(0)
    }

    /// Confines the calling thread to these cores. False if the system allows none of them.
    pub fn apply_to_this_thread(&self) -> bool {
        system::set(self)
    }

    pub fn count(&self) -> usize {
        self.0.iter().map(|word| word.count_ones() as usize).sum()
    }

    pub fn union(self, other: Self) -> Self {
        Self(std::array::from_fn(|word| self.0[word] | other.0[word]))
    }

    pub fn without(mut self, core: usize) -> Self {
        if let Some(word) = self.0.get_mut(core / usize::BITS as usize) {
            *word &= !(1 << (core % usize::BITS as usize));
        }
        self
    }
}

#[cfg(any(target_os = "linux", target_os = "android"))]
mod system {
    use super::{CoreSet, WORDS};

    /// Thread 0 is the calling one.
    pub fn get(thread: u32) -> Option<CoreSet> {
        let mut words = [0; WORDS];
        // SAFETY: the call writes no more than the size that it is given.
        let status = unsafe { libc::sched_getaffinity(thread as _, size_of_val(&words), words.as_mut_ptr().cast()) };
        (status == 0).then_some(CoreSet(words))
    }

    pub fn set(CoreSet(words): &CoreSet) -> bool {
        // SAFETY: the call reads no more than the size that it is given.
        unsafe { libc::sched_setaffinity(0, size_of_val(words), words.as_ptr().cast()) == 0 }
    }
}

#[cfg(not(any(target_os = "linux", target_os = "android")))]
mod system {
    use super::CoreSet;

    pub fn get(_: u32) -> Option<CoreSet> {
        None
    }

    pub fn set(_: &CoreSet) -> bool {
        false
    }
}
