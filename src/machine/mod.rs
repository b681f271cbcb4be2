//! How much memory and how many cores the process may use.

mod affinity;
mod cgroup;

use std::fs::read_to_string;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

pub use affinity::CoreSet;

/// Gives a file's text, or nothing if it cannot be read. Tests stand in for the file system with one.
type ReadFile<'a> = &'a dyn Fn(&Path) -> Option<String>;

fn read_file(path: &Path) -> Option<String> {
    if cfg!(any(target_os = "linux", target_os = "android")) { read_to_string(path).ok() } else { None }
}

/// The memory of the machine or of the tightest control group around the process, plus swap. `u64::MAX` if unknown.
pub fn memory_bytes() -> u64 {
    // Not a lock, which a fork could leave held.
    static BYTES: AtomicU64 = AtomicU64::new(0);
    if BYTES.load(Relaxed) == 0 {
        BYTES.store(read_memory_bytes(&read_file).unwrap_or(u64::MAX), Relaxed);
    }
    BYTES.load(Relaxed)
}

fn read_memory_bytes(read: ReadFile) -> Option<u64> {
    let meminfo = read(Path::new("/proc/meminfo"))?;
    let bytes_of = |key: &str| {
        let kilobytes = meminfo.lines().find_map(|line| line.strip_prefix(key))?.trim_end_matches("kB");
        kilobytes.trim().parse::<u64>().ok()?.checked_mul(1024)
    };
    let memory = bytes_of("MemTotal:")?.min(cgroup::memory_limit(read).unwrap_or(u64::MAX));
    memory.checked_add(bytes_of("SwapTotal:")?)
}

/// The cores that the process's affinity and the quotas of its control groups allow: at least one.
pub fn core_count() -> usize {
    let Some(allowed) = CoreSet::of_process() else {
        return std::thread::available_parallelism().map_or(1, usize::from);
    };
    allowed.count().min(cgroup::core_quota(&read_file).unwrap_or(usize::MAX)).max(1)
}

#[cfg(test)]
mod tests {
    use super::*;

    const UNIFIED: &str = "30 24 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n";

    /// A container that sees only its own part of each version 1 hierarchy, beside an empty version 2 one.
    const CONTAINER: &str = "\
        36 27 0:32 / /sys/fs/cgroup rw - tmpfs tmpfs rw,mode=755\n\
        37 36 0:33 /docker/id /sys/fs/cgroup/cpuset ro master:2 - cgroup cgroup rw,cpuset\n\
        38 36 0:34 /docker/id /sys/fs/cgroup/cpu,cpuacct ro master:3 - cgroup cgroup rw,cpu,cpuacct\n\
        39 36 0:35 /docker/id /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory\n\
        40 36 0:36 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n";

    fn files(files: &[(&str, &str)]) -> impl Fn(&Path) -> Option<String> {
        move |path| files.iter().find(|(name, _)| Path::new(name) == path).map(|(_, text)| text.to_string())
    }

    #[test]
    fn the_tightest_group_bounds_the_machines_memory() {
        let with_parent_limit = |limit| {
            read_memory_bytes(&files(&[
                ("/proc/meminfo", "MemTotal:   8000 kB\nMemFree: 1 kB\nSwapTotal:  2 kB\n"),
                ("/proc/self/mountinfo", UNIFIED),
                ("/proc/self/cgroup", "0::/parent/own\n"),
                ("/sys/fs/cgroup/parent/own/memory.max", "max\n"),
                ("/sys/fs/cgroup/parent/memory.max", limit),
            ]))
        };
        assert_eq!(with_parent_limit("max\n"), Some(8002 * 1024));
        assert_eq!(with_parent_limit("4096\n"), Some(4096 + 2048));
        assert_eq!(read_memory_bytes(&files(&[])), None);
    }

    #[test]
    fn a_parents_quota_bounds_the_cores() {
        let read = files(&[
            ("/proc/self/mountinfo", UNIFIED),
            ("/proc/self/cgroup", "0::/parent/own\n"),
            ("/sys/fs/cgroup/parent/own/cpu.max", "max 100000\n"),
            ("/sys/fs/cgroup/parent/cpu.max", "250000 100000\n"),
        ]);
        assert_eq!(cgroup::core_quota(&read), Some(2));
    }

    #[test]
    fn nested_version_1_groups_bound_memory_and_cores() {
        let read = files(&[
            ("/proc/self/mountinfo", CONTAINER),
            ("/proc/self/cgroup", "5:cpuset:/docker/id\n4:memory:/docker/id/a/b\n3:cpu,cpuacct:/docker/id/c/d\n0::/\n"),
            ("/sys/fs/cgroup/memory/memory.limit_in_bytes", "9000\n"),
            ("/sys/fs/cgroup/memory/a/memory.limit_in_bytes", "4096\n"),
            ("/sys/fs/cgroup/memory/a/b/memory.limit_in_bytes", "9223372036854771712\n"),
            ("/sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "800000\n"),
            ("/sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000\n"),
            ("/sys/fs/cgroup/cpu,cpuacct/c/cpu.cfs_quota_us", "150000\n"),
            ("/sys/fs/cgroup/cpu,cpuacct/c/cpu.cfs_period_us", "50000\n"),
            ("/sys/fs/cgroup/cpu,cpuacct/c/d/cpu.cfs_quota_us", "-1\n"),
            ("/sys/fs/cgroup/cpu,cpuacct/c/d/cpu.cfs_period_us", "100000\n"),
        ]);
        assert_eq!(cgroup::memory_limit(&read), Some(4096));
        assert_eq!(cgroup::core_quota(&read), Some(3));
    }
}
