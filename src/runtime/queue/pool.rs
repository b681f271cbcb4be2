//! Recycles shared values, so that runs allocate nothing once a few have been made.

use std::collections::VecDeque;
use std::sync::Arc;

/// How many values are looked at from each end, so that a search takes constant time however deep the queue is.
const PROBES: usize = 8;

/// Values in use or free, the most recently used last. One is free again as soon as the pool alone refers to it.
pub(super) struct Pool<T: ?Sized> {
    values: VecDeque<Arc<T>>,
    /// Beyond this many, values that a caller holds on to are left to that caller.
    most: usize,
}

fn is_free<T: ?Sized>(value: &Arc<T>) -> bool {
    Arc::strong_count(value) == 1
}

impl<T: ?Sized> Pool<T> {
    pub fn for_queue_depth(depth: usize) -> Self {
        Self { values: VecDeque::new(), most: depth + 2 * PROBES }
    }

    pub fn keep(&mut self, value: Arc<T>) {
        self.values.push_back(value);
    }

    /// Whether the next search would find the value, were it not for this one reference.
    pub fn would_reuse(&self, value: &Arc<T>) -> bool {
        Arc::strong_count(value) == 2 && self.values.back().is_some_and(|last| Arc::ptr_eq(last, value))
    }

    /// A free value: one used lately, which is likeliest to be in a cache, or else one of the oldest.
    pub fn take_unused(&mut self) -> Option<Arc<T>> {
        if let Some(age) = self.values.iter().rev().take(PROBES).position(is_free) {
            return self.values.remove(self.values.len() - 1 - age);
        }
        for _ in 0..self.values.len().saturating_sub(PROBES).min(PROBES) {
            let oldest = self.values.pop_front()?;
            if is_free(&oldest) {
                return Some(oldest);
            }
            if self.values.len() < self.most {
                self.values.push_back(oldest);
            }
        }
        None
    }
}
