//! How much memory the machine has. A system that overcommits grants more than that, and kills the process later.

use std::fs::read_to_string;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::limits;
use crate::Result;

/// Needs below this are never refused, and so spare small models the look at the machine.
const SMALL: usize = 64 << 20;

/// Refuses what could not fit even if nothing else used the machine.
pub fn ensure_fits(bytes: usize) -> Result<()> {
    // Not a lock, which a fork could leave shut.
    static CAPACITY: AtomicU64 = AtomicU64::new(0);
    if bytes > SMALL {
        let limit = limits::ALLOCATION_BYTES;
        if CAPACITY.load(Relaxed) == 0 {
            CAPACITY.store(capacity(|path| read_to_string(path).ok()).unwrap_or(limit).min(limit), Relaxed);
        }
        let most = CAPACITY.load(Relaxed);
        ensure!(bytes as u64 <= most, OutOfMemory, "out of memory: {bytes} bytes are needed, and the limit is {most}");
    }
    Ok(())
}

/// On Linux, the memory of the machine or of the tightest control group around the process, plus swap.
fn capacity(read: impl Fn(&Path) -> Option<String>) -> Option<u64> {
    let totals = read(Path::new("/proc/meminfo"))?;
    let total = |key: &str| {
        let kilobytes = totals.lines().find_map(|line| line.strip_prefix(key))?.trim_end_matches("kB");
        kilobytes.trim().parse::<u64>().ok()?.checked_mul(1024)
    };
    let groups = read(Path::new("/proc/self/cgroup")).unwrap_or_default();
    let own = groups.lines().find_map(|line| line.strip_prefix("0::/")).unwrap_or_default();
    let files = Path::new(own).ancestors().map(|group| group.join("memory.max"));
    let files = files.chain(["memory/memory.limit_in_bytes".into()]);
    let bounds = files.filter_map(|file| read(&Path::new("/sys/fs/cgroup").join(file))?.trim().parse().ok());
    bounds.fold(total("MemTotal:")?, u64::min).checked_add(total("SwapTotal:")?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_group_bounds_the_machine() {
        let with_parent_limit = |limit: &'static str| {
            capacity(move |path| match path.to_str()? {
                "/proc/meminfo" => Some("MemTotal:   8000 kB\nMemFree: 1 kB\nSwapTotal:  2 kB\n".into()),
                "/proc/self/cgroup" => Some("0::/parent/own\n".into()),
                "/sys/fs/cgroup/parent/own/memory.max" => Some("max\n".into()),
                "/sys/fs/cgroup/parent/memory.max" => Some(limit.into()),
                _ => None,
            })
        };
        assert_eq!(with_parent_limit("max\n"), Some(8002 * 1024));
        assert_eq!(with_parent_limit("4096\n"), Some(4096 + 2048));
        assert_eq!(capacity(|_| None), None);
    }
}
