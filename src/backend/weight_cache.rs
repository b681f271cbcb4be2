//! Lets the plans of one model share packed weights across shapes and replaced weights.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, Mutex, Weak};

use crate::Result;
use crate::lock::lock;

/// Values by key, each kept only while some plan holds it. Keys name their tensors by `Tensor::fingerprint`.
pub struct WeightCache<K, V> {
    entries: Mutex<HashMap<K, Weak<V>>>,
}

impl<K, V> Default for WeightCache<K, V> {
    fn default() -> Self {
        Self { entries: Mutex::default() }
    }
}

impl<K: Eq + Hash, V> WeightCache<K, V> {
    /// Whether some plan holds the value for `key`.
    pub fn holds(&self, key: &K) -> bool {
        lock(&self.entries).get(key).is_some_and(|value| value.strong_count() > 0)
    }

    /// The value for `key`, made by `pack` if no plan holds one. `pack` runs with no lock held.
    pub fn get_or_pack(&self, key: K, pack: impl FnOnce() -> Result<V>) -> Result<Arc<V>> {
        if let Some(value) = lock(&self.entries).get(&key).and_then(Weak::upgrade) {
            return Ok(value);
        }
        let value = Arc::new(pack()?);
        let mut entries = lock(&self.entries);
        // Sweeping only when the table would grow keeps insertion constant on average.
        if entries.len() == entries.capacity() {
            entries.retain(|_, value| value.strong_count() > 0);
        }
        entries.insert(key, Arc::downgrade(&value));
        Ok(value)
    }
}
