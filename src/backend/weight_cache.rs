//! Lets the plans of one model share packed weights across shapes and replaced weights, and processes share them
//! through the disk cache.

use std::hash::Hash;
use std::marker::PhantomData;
use std::sync::Arc;

use super::disk_cache::DiskCache;
use crate::Result;
use crate::graph::Bytes;
use crate::weak_table::{WeakTable, wide_hash};

/// Smaller weights are packed as quickly as a file is opened.
const LEAST_STORED_BYTES: usize = 32 << 10;

/// Values by key, each kept only while some plan holds it. Keys name their tensors by `Tensor::fingerprint`.
pub struct WeightCache<K, V> {
    entries: WeakTable<V>,
    /// With all that a value's bytes depend on besides its key.
    disk: Option<(Arc<DiskCache>, String)>,
    keys: PhantomData<fn(K)>,
}

impl<K, V> Default for WeightCache<K, V> {
    fn default() -> Self {
        Self { entries: WeakTable::default(), disk: None, keys: PhantomData }
    }
}

impl<K: Hash, V> WeightCache<K, V> {
    /// Whether some plan holds the value for `key`.
    pub fn holds(&self, key: &K) -> bool {
        self.entries.get(wide_hash(key)).is_some()
    }

    /// One that also keeps values on the disk, if there is one. `format` names how this back end packs them.
    pub(super) fn with_disk(disk: Option<&Arc<DiskCache>>, format: &str) -> Self {
        let format = format!("{} {} {format}", std::env::consts::ARCH, env!("MXPRED_PACKING_HASH"));
        Self { disk: disk.map(|disk| (disk.clone(), format)), ..Self::default() }
    }

    /// As [`Self::get_or_pack`], for a value of `len` bytes. If the disk has those, `restore` makes the value of them.
    pub fn get_or_load(
        &self,
        key: K,
        len: usize,
        restore: impl FnOnce(Bytes) -> V,
        pack: impl FnOnce() -> Result<V>,
    ) -> Result<Arc<V>>
    where
        V: AsRef<[u8]>,
    {
        let Some((disk, format)) = self.disk.as_ref().filter(|_| len >= LEAST_STORED_BYTES) else {
            return self.get_or_pack(key, pack);
        };
        let hash = wide_hash(&key);
        self.get_or_pack(key, || {
            let name = format!("{format} {hash:x}");
            if let Some(bytes) = disk.map(&name).filter(|bytes| bytes.len() == len) {
                return Ok(restore(bytes));
            }
            pack().inspect(|value| disk.write(&name, value.as_ref()))
        })
    }

    /// The value for `key`, made by `pack` if no plan holds one. `pack` runs with no lock held.
    pub fn get_or_pack(&self, key: K, pack: impl FnOnce() -> Result<V>) -> Result<Arc<V>> {
        let hash = wide_hash(&key);
        self.entries.get(hash).map_or_else(|| Ok(self.entries.insert(hash, pack()?)), Ok)
    }
}
