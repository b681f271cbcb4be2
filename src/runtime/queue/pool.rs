//! Recycles shared values, so that runs allocate nothing once a few have been made.

use std::sync::Arc;

/// Values in use or free. One is free again as soon as the pool alone refers to it.
pub(super) struct Pool<T: ?Sized>(Vec<Arc<T>>);

impl<T: ?Sized> Default for Pool<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T: ?Sized> Pool<T> {
    pub fn keep(&mut self, value: Arc<T>) {
        self.0.push(value);
    }

    /// The free value that was used last, and so is likeliest to be in a cache.
    pub fn take_unused(&mut self) -> Option<Arc<T>> {
        let free = self.0.iter().rposition(|value| Arc::strong_count(value) == 1)?;
        Some(self.0.remove(free))
    }
}
