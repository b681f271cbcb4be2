//! Finds values again by a hash of what they are made from, as the caches of weights, constants and stages do.

use std::collections::HashMap;
use std::hash::{Hash, Hasher};
use std::sync::{Arc, Mutex, Weak};

use xxhash_rust::xxh3::Xxh3Default;

use crate::lock::lock;

/// A hash that is long enough to stand for its value.
pub fn wide_hash(value: &impl Hash) -> u128 {
    digest(&|mut hasher| value.hash(&mut hasher))
}

/// Not generic, since the hasher is a lot of code.
#[inline(never)]
fn digest(write: &dyn Fn(&mut dyn Hasher)) -> u128 {
    let mut hasher = Xxh3Default::new();
    write(&mut hasher);
    hasher.digest128()
}

/// Values by the wide hash of their key, each kept only while something else holds it.
pub struct WeakTable<V>(Mutex<HashMap<u128, Weak<V>>>);

impl<V> Default for WeakTable<V> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<V> WeakTable<V> {
    pub fn get(&self, key: u128) -> Option<Arc<V>> {
        lock(&self.0).get(&key)?.upgrade()
    }

    pub fn insert(&self, key: u128, value: V) -> Arc<V> {
        let value = Arc::new(value);
        let mut entries = lock(&self.0);
        // Sweeping only when the table would grow keeps insertion constant on average.
        if entries.len() == entries.capacity() {
            entries.retain(|_, value| value.strong_count() > 0);
        }
        entries.insert(key, Arc::downgrade(&value));
        value
    }
}
