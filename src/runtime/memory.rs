//! The process's memory limit, from its cgroup and the machine, and returning freed memory to the kernel.

use std::fs;
use std::path::{Path, PathBuf};

use procfs::process::MountInfos;
use procfs::{Current, FromBufRead, Meminfo, ProcessCGroups};

/// The limit assumed where `/proc` is hidden.
const ASSUMED_LIMIT_BYTES: u64 = 2 << 30;

/// Half of the lowest limit of this process's cgroup and its ancestors, or of the machine's memory if
/// that is less. The other half is left to stored state, to socket buffers and to the page cache.
pub fn default_budget_bytes() -> usize {
    let machine_bytes = Meminfo::current().ok().map(|memory| memory.mem_total);
    let limit_bytes = lowest_limit(machine_bytes, |path| fs::read_to_string(path).ok());
    (limit_bytes.unwrap_or(ASSUMED_LIMIT_BYTES) / 2) as usize
}

/// Returns the free pages of this thread's heap to the kernel. mimalloc would otherwise do so only
/// during later allocations.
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
    /// The cgroup of this process.
    #[cfg(feature = "unstable-internals")]
    pub fn own() -> Option<Self> {
        Self::find(&|path| fs::read_to_string(path).ok())
    }

    /// Where cgroup v1 and v2 are both mounted, a v1 memory controller is the one in force.
    fn find(read: &impl Fn(&Path) -> Option<String>) -> Option<Self> {
        let cgroups = read("/proc/self/cgroup".as_ref())?;
        let cgroups = ProcessCGroups::from_buf_read(cgroups.as_bytes()).ok()?;
        let mounts = read("/proc/self/mountinfo".as_ref())?;
        let mounts = MountInfos::from_buf_read(mounts.as_bytes()).ok()?;
        let of_version = |is_v1: bool| {
            let own = cgroups.0.iter().find(|cgroup| match is_v1 {
                true => cgroup.controllers.iter().any(|name| name == "memory"),
                false => cgroup.controllers.is_empty(),
            })?;
            mounts.iter().find_map(|mount| {
                let limit_files: &[_] = match mount.fs_type.as_str() {
                    "cgroup" if is_v1 && mount.super_options.contains_key("memory") => {
                        &["memory.limit_in_bytes"]
                    }
                    "cgroup2" if !is_v1 => &["memory.max", "memory.high"],
                    _ => return None,
                };
                // A container may have only a subtree of the hierarchy mounted.
                let below_root = Path::new(&own.pathname).strip_prefix(&mount.root).ok()?;
                Some(Self {
                    directory: mount.mount_point.join(below_root),
                    limit_files,
                    mount_point: mount.mount_point.clone(),
                })
            })
        };
        of_version(true).or_else(|| of_version(false))
    }
}

fn lowest_limit(machine_bytes: Option<u64>, read: impl Fn(&Path) -> Option<String>) -> Option<u64> {
    let mut limits = Vec::from_iter(machine_bytes);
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

    const ROOT: &str = "1 0 8:1 / / rw - ext4 /dev/sda1 rw";
    const V1: &str = "7 1 0:6 /pod /cg/memory rw - cgroup cgroup rw,memory";
    const V2: &str = "8 1 0:7 / /cg/all rw shared:4 - cgroup2 cgroup2 rw";

    fn limit(memberships: &str, mounts: &[&str], files: &[(&str, &str)]) -> Option<u64> {
        let mounts = [&[ROOT], mounts].concat().join("\n");
        let proc = [
            ("/proc/self/cgroup", memberships),
            ("/proc/self/mountinfo", &mounts),
        ];
        lowest_limit(Some(8192), |path| {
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
        assert_eq!(lowest_limit(None, |_| None), None);
    }

    #[test]
    fn a_v1_controller_is_found_beside_v2_and_under_a_mounted_subtree() {
        let files = [
            ("/cg/memory/b/memory.limit_in_bytes", "9223372036854771712"),
            ("/cg/memory/memory.limit_in_bytes", "3000"),
        ];
        let memberships = "4:memory:/pod/b\n0::/";
        assert_eq!(limit(memberships, &[V2, V1], &files), Some(3000));
    }
}
