//! Compiled kernels, tuning results and packed weights on disk. Every failure here only costs time.

use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::SystemTime;

use xxhash_rust::xxh3::xxh3_128;

use crate::graph::Bytes;
use crate::sorting;

const CHECKSUM_BYTES: usize = 16;
/// The digits of a key's hash, with which the name of each of our files begins.
const NAME_DIGITS: usize = 32;
/// The folder is measured again once a process has written this share of the limit, and then trimmed to leave room
/// for as much.
const SHARES_OF_THE_LIMIT: u64 = 8;

/// One file a key: the content, then a checksum of key and content. Files appear whole, by renaming, and are never
/// changed in place, so processes need no lock and may map them. Those that were used longest ago make way.
pub struct DiskCache {
    folder: Option<PathBuf>,
    most_bytes: u64,
    /// What may still be written before the folder is measured.
    room: AtomicU64,
}

fn checksum(key: &str, content: &[u8]) -> [u8; CHECKSUM_BYTES] {
    (xxh3_128(key.as_bytes()) ^ xxh3_128(content)).to_le_bytes()
}

/// The length of the content, if the file's bytes are whole and belong to the key.
fn verified_len(key: &str, file: &[u8]) -> Option<usize> {
    let (content, stored) = file.split_last_chunk()?;
    (*stored == checksum(key, content)).then_some(content.len())
}

impl DiskCache {
    /// The cache for one `kind` of content, in a folder of that name.
    pub fn new(root: Option<&Path>, kind: &str, most_bytes: u64) -> Self {
        Self { folder: root.map(|root| root.join(kind)), most_bytes, room: AtomicU64::new(0) }
    }

    fn path(&self, key: &str) -> Option<PathBuf> {
        Some(self.folder.as_ref()?.join(format!("{:0NAME_DIGITS$x}", xxh3_128(key.as_bytes()))))
    }

    fn open(&self, key: &str) -> Option<File> {
        let file = File::open(self.path(key)?).ok()?;
        let _ = file.set_modified(SystemTime::now());
        Some(file)
    }

    #[cfg(any(feature = "cuda", test))]
    pub fn read(&self, key: &str) -> Option<Vec<u8>> {
        let mut bytes = Vec::new();
        io::Read::read_to_end(&mut self.open(key)?, &mut bytes).ok()?;
        bytes.truncate(verified_len(key, &bytes)?);
        Some(bytes)
    }

    /// The content, in pages that all processes which map it share.
    pub fn map(&self, key: &str) -> Option<Bytes> {
        // SAFETY: no process of ours changes a file in place, and `docs/serving.md` asks the same of others.
        let pages = unsafe { memmap2::MmapOptions::new().map_copy(&self.open(key)?) }.ok()?;
        #[cfg(target_os = "linux")]
        let _ = pages.advise(memmap2::Advice::PopulateRead);
        let len = verified_len(key, &pages)?;
        Some(Bytes::in_pages(pages, len))
    }

    pub fn write(&self, key: &str, content: &[u8]) {
        let (Some(folder), Some(path)) = (&self.folder, self.path(key)) else { return };
        let len = (content.len() + CHECKSUM_BYTES) as u64;
        if len > self.most_bytes || fs::create_dir_all(folder).is_err() {
            return;
        }
        if self.room.fetch_update(Relaxed, Relaxed, |room| room.checked_sub(len)).is_err() {
            let room = len.max(self.most_bytes / SHARES_OF_THE_LIMIT);
            let _ = trim(folder, self.most_bytes - room);
            self.room.store(room - len, Relaxed);
        }
        // Processes in different containers may have the same id, so a draft's name is random.
        let draft = path.with_extension(format!("{:x}", RandomState::new().hash_one(std::process::id())));
        let Ok(mut file) = File::create_new(&draft) else { return };
        let written = file.write_all(content).and_then(|()| file.write_all(&checksum(key, content)));
        drop(file);
        if written.and_then(|()| fs::rename(&draft, &path)).is_err() {
            let _ = fs::remove_file(draft);
        }
    }
}

/// Removes our files, drafts included, from the one used longest ago on, until they take at most so many bytes.
fn trim(folder: &Path, most_bytes: u64) -> io::Result<()> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder)?.flatten() {
        let name = entry.file_name();
        let is_ours = name.as_encoded_bytes().get(..NAME_DIGITS).is_some_and(|it| it.iter().all(u8::is_ascii_hexdigit));
        // Another process may just have removed it.
        if is_ours && let Ok(metadata) = entry.metadata() {
            files.push((metadata.modified()?, metadata.len(), entry.path()));
        }
    }
    let mut total: u64 = files.iter().map(|&(_, len, _)| len).sum();
    for (_, len, path) in sorting::sorted(files, |a, b| a.0.cmp(&b.0)) {
        if total <= most_bytes {
            break;
        }
        let _ = fs::remove_file(path);
        total -= len;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cache_in(root: &Path) -> DiskCache {
        DiskCache::new(Some(root), "test", 1 << 20)
    }

    fn in_fresh_folder(name: &str, test: impl FnOnce(&Path)) {
        let root = std::env::temp_dir().join(format!("mxpred-{name}-{}", std::process::id()));
        test(&root);
        fs::remove_dir_all(root).unwrap();
    }

    #[test]
    fn damaged_and_misplaced_files_are_ignored() {
        in_fresh_folder("damaged", |root| {
            let cache = cache_in(root);
            cache.write("a", b"content");
            assert_eq!(cache.read("a").as_deref(), Some(&b"content"[..]));
            let path = cache.path("a").unwrap();
            let whole = fs::read(cache.path("a").unwrap()).unwrap();
            fs::write(cache.path("b").unwrap(), &whole).unwrap();
            assert_eq!(cache.read("b"), None);
            for len in 0..whole.len() {
                fs::write(&path, &whole[..len]).unwrap();
                assert_eq!(cache.read("a"), None, "cut to {len} bytes");
                let mut flipped = whole.clone();
                flipped[len] ^= 1;
                assert!(cache.map("a").is_none());
                fs::write(&path, flipped).unwrap();
                assert!(cache.map("a").is_none(), "byte {len} was changed");
            }
            // A file stands where the folder should be.
            let blocked = cache_in(&path);
            blocked.write("a", b"content");
            assert_eq!(blocked.read("a"), None);
        });
    }

    #[test]
    fn the_entries_used_longest_ago_make_way_and_a_mapping_outlives_its_file() {
        in_fresh_folder("limit", |root| {
            let cache = DiskCache::new(Some(root), "test", 3500);
            for (key, age) in [("a", 30), ("b", 20), ("c", 10)] {
                cache.write(key, &[age; 1000]);
                let file = File::options().write(true).open(cache.path(key).unwrap()).unwrap();
                file.set_modified(SystemTime::now() - std::time::Duration::from_secs(age.into())).unwrap();
            }
            let foreign = root.join("test/notes.txt");
            fs::write(&foreign, [0; 5000]).unwrap();
            let mapped = cache.map("a").unwrap();
            cache.write("too large", &[0; 3500]);
            cache.write("d", &[0; 1000]);
            let kept = || ["a", "b", "c", "d", "too large"].map(|key| cache.path(key).unwrap().exists());
            assert_eq!(kept(), [true, false, true, true, false]);
            cache.write("e", &[0; 3000]);
            assert!(kept() == [false; 5] && foreign.exists() && *mapped == [30; 1000]);
        });
    }

    #[test]
    fn readers_never_miss_while_others_rewrite() {
        in_fresh_folder("shared", |root| {
            std::thread::scope(|scope| {
                for writer in 0..4u8 {
                    scope.spawn(move || {
                        let cache = cache_in(root);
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
