//! Compiled kernels and tuning results on disk. Every failure here only costs time.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use xxhash_rust::xxh3::xxh3_128;

/// One file a key: the content, then a checksum of key and content. Files appear whole, by renaming, so processes
/// need no lock.
pub struct DiskCache {
    folder: Option<PathBuf>,
}

fn checksum(key: &str, content: &[u8]) -> [u8; 16] {
    (xxh3_128(key.as_bytes()) ^ xxh3_128(content)).to_le_bytes()
}

impl DiskCache {
    pub fn new(root: Option<&Path>) -> Self {
        Self { folder: root.map(|root| root.join("cuda")) }
    }

    fn path(&self, key: &str) -> Option<PathBuf> {
        Some(self.folder.as_ref()?.join(format!("{:032x}", xxh3_128(key.as_bytes()))))
    }

    pub fn read(&self, key: &str) -> Option<Vec<u8>> {
        let mut bytes = fs::read(self.path(key)?).ok()?;
        let stored = bytes.split_off(bytes.len().checked_sub(16)?);
        (stored == checksum(key, &bytes)).then_some(bytes)
    }

    pub fn write(&self, key: &str, content: &[u8]) {
        static DRAFTS: AtomicU64 = AtomicU64::new(0);
        let (Some(folder), Some(path)) = (&self.folder, self.path(key)) else { return };
        let draft = path.with_extension(format!("{}-{}", std::process::id(), DRAFTS.fetch_add(1, Ordering::Relaxed)));
        let written = fs::create_dir_all(folder)
            .and_then(|()| fs::write(&draft, [content, &checksum(key, content)].concat()))
            .and_then(|()| fs::rename(&draft, &path));
        if written.is_err() {
            let _ = fs::remove_file(draft);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn in_fresh_folder(name: &str, test: impl FnOnce(&Path)) {
        let root = std::env::temp_dir().join(format!("mxpred-{name}-{}", std::process::id()));
        test(&root);
        fs::remove_dir_all(root).unwrap();
    }

    #[test]
    fn damaged_and_misplaced_files_are_ignored() {
        in_fresh_folder("damaged", |root| {
            let cache = DiskCache::new(Some(root));
            cache.write("a", b"content");
            assert_eq!(cache.read("a").as_deref(), Some(&b"content"[..]));
            let path = cache.path("a").unwrap();
            let whole = fs::read(cache.path("a").unwrap()).unwrap();
            fs::write(cache.path("b").unwrap(), &whole).unwrap();
            assert_eq!(cache.read("b"), None);
            for len in 0..whole.len() {
                fs::write(&path, &whole[..len]).unwrap();
                assert_eq!(cache.read("a"), None, "cut to {len} bytes");
            }
            // A file stands where the folder should be.
            let blocked = DiskCache::new(Some(&path));
            blocked.write("a", b"content");
            assert_eq!(blocked.read("a"), None);
        });
    }

    #[test]
    fn readers_never_miss_while_others_rewrite() {
        in_fresh_folder("shared", |root| {
            std::thread::scope(|scope| {
                for writer in 0..4u8 {
                    scope.spawn(move || {
                        let cache = DiskCache::new(Some(root));
                        for _ in 0..50 {
                            cache.write("key", &[writer; 20_000]);
                            assert_eq!(cache.read("key").map(|content| content.len()), Some(20_000));
                        }
                    });
                }
            });
        });
    }
}
