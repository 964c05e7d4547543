//! How much memory this process may use, and giving back what it has freed.

use std::fs;
use std::path::{Path, PathBuf};

/// Stands for the limit where `/proc` is hidden.
const ASSUMED_LIMIT_BYTES: u64 = 2 << 30;

/// Half of the lowest limit of this process's cgroup and its ancestors, or of the machine's memory if
/// that is less. The other half is left to what is stored, to sockets and to the page cache.
pub fn default_budget_bytes() -> usize {
    let limit_bytes = lowest_limit(|path| fs::read_to_string(path).ok());
    (limit_bytes.unwrap_or(ASSUMED_LIMIT_BYTES) / 2) as usize
}

/// Hands the kernel the pages that the allocator keeps for this thread, which it would otherwise do
/// only in the course of later allocations.
pub fn release_free_memory() {
    // SAFETY: the call takes no pointer, and may be made on any thread at any time.
    unsafe { mimalloc::sys::mi_collect(true) };
}

/// A directory of the memory controller, and the files in it that hold a limit.
pub struct MemoryCgroup {
    pub directory: PathBuf,
    /// The hard limit comes first.
    pub limit_files: &'static [&'static str],
    mount_point: PathBuf,
}

impl MemoryCgroup {
    /// This process's own.
    #[cfg(feature = "unstable-internals")]
    pub fn own() -> Option<Self> {
        Self::find(&|path| fs::read_to_string(path).ok())
    }

    /// Where both versions are mounted, the controller belongs to the first.
    fn find(read: &impl Fn(&Path) -> Option<String>) -> Option<Self> {
        let memberships = read("/proc/self/cgroup".as_ref())?;
        let mounts = read("/proc/self/mountinfo".as_ref())?;
        let has_memory = |list: &str| list.split(',').any(|item| item == "memory");
        let of_version = |is_first: bool| {
            let own = memberships.lines().find_map(|line| {
                let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
                let fits = match is_first {
                    true => has_memory(controllers),
                    false => controllers.is_empty(),
                };
                fits.then_some(Path::new(path))
            })?;
            mounts.lines().find_map(|line| {
                let (place, source) = line.split_once(" - ")?;
                let limit_files: &[_] = match source.split(' ').collect::<Vec<_>>()[..] {
                    ["cgroup", _, options] if is_first && has_memory(options) => {
                        &["memory.limit_in_bytes"]
                    }
                    ["cgroup2", ..] if !is_first => &["memory.max", "memory.high"],
                    _ => return None,
                };
                // In a container, what is mounted may be only a branch of the hierarchy.
                let mut place = place.split(' ').skip(3);
                let (branch, mount_point) = (place.next()?, PathBuf::from(place.next()?));
                Some(Self {
                    directory: mount_point.join(own.strip_prefix(branch).ok()?),
                    limit_files,
                    mount_point,
                })
            })
        };
        of_version(true).or_else(|| of_version(false))
    }
}

fn lowest_limit(read: impl Fn(&Path) -> Option<String>) -> Option<u64> {
    let machine = read("/proc/meminfo".as_ref()).and_then(|text| {
        let total = text.lines().find_map(|it| it.strip_prefix("MemTotal:"))?;
        Some(total.trim_end_matches("kB").trim().parse::<u64>().ok()? << 10)
    });
    let mut limits = Vec::from_iter(machine);
    if let Some(cgroup) = MemoryCgroup::find(&read) {
        let levels = cgroup.directory.ancestors();
        for level in levels.take_while(|level| level.starts_with(&cgroup.mount_point)) {
            let limit = |name: &&str| read(&level.join(name))?.trim().parse::<u64>().ok();
            limits.extend(cgroup.limit_files.iter().filter_map(limit));
        }
    }
    limits.into_iter().min()
}

#[cfg(test)]
mod tests {
    use super::*;

    const V1: &str = "7 1 0:6 /pod /cg/memory rw - cgroup cgroup rw,memory";
    const V2: &str = "8 1 0:7 / /cg/all rw shared:4 - cgroup2 cgroup2 rw";

    fn limit(memberships: &str, mounts: &[&str], files: &[(&str, &str)]) -> Option<u64> {
        let mounts = mounts.join("\n");
        let proc = [
            ("/proc/self/cgroup", memberships),
            ("/proc/self/mountinfo", &mounts),
            ("/proc/meminfo", "MemTotal:    8 kB\nMemFree:    1 kB"),
        ];
        lowest_limit(|path| {
            let mut all = proc.iter().chain(files);
            let (_, text) = all.find(|(name, _)| Path::new(name) == path)?;
            Some(format!("{text}\n"))
        })
    }

    #[test]
    fn the_lowest_limit_of_the_cgroup_its_ancestors_and_the_machine_counts() {
        let own = ("/cg/all/a/b/memory.max", "max");
        let parent = ("/cg/all/a/memory.max", "5000");
        let high = ("/cg/all/a/b/memory.high", "4000");
        let unrelated = ("/cg/all/c/memory.max", "1");
        assert_eq!(limit("0::/a/b", &[V2], &[own, unrelated]), Some(8192));
        assert_eq!(limit("0::/a/b", &[V2], &[own, parent]), Some(5000));
        assert_eq!(limit("0::/a/b", &[V2], &[own, parent, high]), Some(4000));
        assert_eq!(limit("0::/a/b", &[], &[parent]), Some(8192));
        assert_eq!(lowest_limit(|_| None), None);
    }

    #[test]
    fn the_first_version_is_found_beside_the_second_and_under_a_mounted_branch() {
        let files = [
            ("/cg/memory/b/memory.limit_in_bytes", "9223372036854771712"),
            ("/cg/memory/memory.limit_in_bytes", "3000"),
        ];
        let memberships = "4:memory:/pod/b\n0::/";
        assert_eq!(limit(memberships, &[V2, V1], &files), Some(3000));
    }
}
