//! The limits that Linux's control groups set, in versions 1 and 2. A group is bound by all of its ancestors' too.

use std::path::{Path, PathBuf};

use super::ReadFile;

pub fn memory_limit(read: ReadFile) -> Option<u64> {
    tightest(read, "memory", &|group| {
        let limit = read(&group.join("memory.max")).or_else(|| read(&group.join("memory.limit_in_bytes")))?;
        limit.trim().parse().ok()
    })
}

/// How many whole cores the groups' share of processor time amounts to.
pub fn core_quota(read: ReadFile) -> Option<usize> {
    // Without a limit the quota is "max" or "-1", which do not parse.
    let ratio = |quota: &str, period: &str| quota.trim().parse::<u64>().ok()?.checked_div(period.trim().parse().ok()?);
    let cores = tightest(read, "cpu", &|group| match read(&group.join("cpu.max")) {
        Some(line) => line.split_once(' ').and_then(|(quota, period)| ratio(quota, period)),
        None => ratio(&read(&group.join("cpu.cfs_quota_us"))?, &read(&group.join("cpu.cfs_period_us"))?),
    })?;
    usize::try_from(cores).ok()
}

/// The least limit of the process's group and of its visible ancestors. `limit_of` takes a group's folder.
fn tightest(read: ReadFile, controller: &str, limit_of: &dyn Fn(&Path) -> Option<u64>) -> Option<u64> {
    let (mount_point, group) = own_group(read, controller)?;
    group.ancestors().filter_map(|ancestor| limit_of(&mount_point.join(ancestor))).min()
}

/// Where the controller's hierarchy is mounted, and the path from there to the process's group.
fn own_group(read: ReadFile, controller: &str) -> Option<(PathBuf, PathBuf)> {
    let lists_controller = |list: &str| list.split(',').any(|name| name == controller);

    // Lines of "hierarchy:controllers:path". A controller that no version 1 hierarchy has belongs to version 2.
    let memberships = read(Path::new("/proc/self/cgroup"))?;
    let version_1_group = memberships.lines().find_map(|line| {
        let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
        lists_controller(controllers).then_some(group)
    });
    let group = version_1_group.or_else(|| memberships.lines().find_map(|line| line.strip_prefix("0::")))?;

    // Lines of "id parent device root mount-point ... - type source options". A container's root is its own group.
    read(Path::new("/proc/self/mountinfo"))?.lines().find_map(|line| {
        let (place, file_system) = line.split_once(" - ")?;
        let has_controller = match version_1_group {
            Some(_) => file_system.starts_with("cgroup ") && lists_controller(file_system.rsplit(' ').next()?),
            None => file_system.starts_with("cgroup2 "),
        };
        let root = place.split(' ').nth(3)?;
        let mount_point = place.split(' ').nth(4)?;
        let below_root = Path::new(group).strip_prefix(root).ok()?;
        has_controller.then(|| (mount_point.into(), below_root.into()))
    })
}
