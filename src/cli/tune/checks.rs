//! What `hayase tune` looks at. Nothing here changes the host.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use procfs::MountEntry;
use procfs::process::{Limit, LimitValue, Limits};

use super::host::{Host, HostChange};
use super::{Finding, Verdict, sysctls};
use crate::runtime;

const OLDEST_KERNEL: (u32, u32) = (5, 15);
const ENOUGH_OPEN_FILES: u64 = 100_000;

/// What was found and the verdict on it, or `None` if the host does not show it.
type Seen = Option<(String, Verdict)>;

pub(super) fn inspect(host: &Host, data_dir: &Path) -> Vec<Finding> {
    let checks = [
        ("kernel", kernel(host)),
        ("io_uring", io_uring(host)),
        ("open files", open_files(host)),
        ("locked memory", locked_memory(host)),
        ("CPU governor", governor(host)),
        ("network interrupts", interrupts(host)),
        ("file system", file_system(host, data_dir)),
    ];
    let finding = |(subject, seen): (&str, Seen)| match seen {
        Some((found, verdict)) => Finding::new(subject, found, verdict),
        None => Finding::unknown(subject),
    };
    checks
        .into_iter()
        .map(finding)
        .chain(sysctls::inspect(host))
        .collect()
}

fn good_if(is_good: bool, advice: impl ToString) -> Verdict {
    match is_good {
        true => Verdict::Good,
        false => Verdict::Manual(advice.to_string()),
    }
}

fn kernel(host: &Host) -> Seen {
    let release = host.value("proc/sys/kernel/osrelease")?;
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(str::parse);
    let version = (numbers.next()?.ok()?, numbers.next()?.ok()?);
    let (major, minor) = OLDEST_KERNEL;
    let advice = format!("Use Linux {major}.{minor} or later.");
    Some((release, good_if(version >= OLDEST_KERNEL, advice)))
}

/// Whoever switched it off did so for security, so `--apply` leaves it.
fn io_uring(host: &Host) -> Seen {
    if host.is_own() {
        return Some(match runtime::check_host() {
            Ok(()) => ("works".to_owned(), Verdict::Good),
            Err(error) => ("refused".to_owned(), Verdict::Manual(format!("{error}."))),
        });
    }
    let disabled = host.value("proc/sys/kernel/io_uring_disabled")?;
    let verdict = good_if(
        disabled == "0",
        format!("{}.", runtime::StartError::DisabledBySysctl),
    );
    Some((format!("kernel.io_uring_disabled is {disabled}"), verdict))
}

/// The broker raises its soft limits to the hard ones by itself.
fn hard_limit(limit: Limit, unit: &str, least: u64, advice: String) -> Seen {
    let (limit, is_enough) = match limit.hard_limit {
        LimitValue::Unlimited => ("unlimited".to_owned(), true),
        LimitValue::Value(value) => (value.to_string(), value >= least),
    };
    Some((
        format!("{limit} {unit} for this process"),
        good_if(is_enough, advice),
    ))
}

fn open_files(host: &Host) -> Seen {
    let advice = format!(
        "Each partition and each connection takes one. Allow {ENOUGH_OPEN_FILES} or more: \
         LimitNOFILE= in systemd, --ulimit nofile= in Docker, or nofile in /etc/security/limits.conf."
    );
    let limits: Limits = host.parse("proc/self/limits")?;
    hard_limit(limits.max_open_files, "files", ENOUGH_OPEN_FILES, advice)
}

fn locked_memory(host: &Host) -> Seen {
    let mib = host.online_cores().len().max(8) as u64;
    let advice = format!(
        "The shards' rings count against it. Allow {mib} MiB or more: LimitMEMLOCK= in systemd, \
         --ulimit memlock= in Docker, or memlock in /etc/security/limits.conf."
    );
    let limits: Limits = host.parse("proc/self/limits")?;
    hard_limit(limits.max_locked_memory, "bytes", mib << 20, advice)
}

fn governor(host: &Host) -> Seen {
    const POLICIES: &str = "sys/devices/system/cpu/cpufreq";
    const BEST: &str = "performance";
    let (mut found, mut changes) = (BTreeSet::new(), Vec::new());
    for policy in host.names(POLICIES) {
        let file = format!("{POLICIES}/{policy}/scaling_governor");
        let Some(from) = host.value(&file) else {
            continue;
        };
        found.insert(from.clone());
        if from != BEST {
            let to = BEST.to_owned();
            changes.push(HostChange { file, from, to });
        }
    }
    found.first()?;
    let why = "A core that has slowed down while idle serves the next requests slowly.";
    Some((Vec::from_iter(found).join(", "), fix_if_any(why, changes)))
}

fn fix_if_any(why: &'static str, changes: Vec<HostChange>) -> Verdict {
    match changes.is_empty() {
        true => Verdict::Good,
        false => Verdict::Fix { why, changes },
    }
}

/// The interrupts of each network card, and the cores that take each.
fn network_interrupts(host: &Host) -> Vec<Vec<(String, Vec<usize>)>> {
    let of_card = |card: String| {
        // Those of a virtio card belong to the PCI device above it.
        let numbers = ["msi_irqs", "../msi_irqs"]
            .map(|folder| host.names(&format!("sys/class/net/{card}/device/{folder}")));
        let numbers = numbers.into_iter().find(|numbers| !numbers.is_empty())?;
        let with_cores = |number| {
            let file = format!("proc/irq/{number}/smp_affinity_list");
            let effective = host.cores(&format!("proc/irq/{number}/effective_affinity_list"));
            let cores = effective.or_else(|| host.cores(&file))?;
            Some((file, cores))
        };
        Some(numbers.into_iter().filter_map(with_cores).collect())
    };
    let cards = host.names("sys/class/net").into_iter();
    cards.filter_map(of_card).collect()
}

fn interrupts(host: &Host) -> Seen {
    let (cards, online) = (network_interrupts(host), host.online_cores());
    let all: Vec<_> = cards.iter().flatten().collect();
    all.first()?;
    let taking: BTreeSet<_> = all.iter().flat_map(|(_, cores)| cores).collect();
    let found = format!(
        "{} on {} of {} cores",
        all.len(),
        taking.len(),
        online.len()
    );
    let is_balancer =
        |pid| host.value(&format!("proc/{pid}/comm")).as_deref() == Some("irqbalance");
    if host.names("proc").into_iter().any(is_balancer) {
        return Some((found + ", placed by irqbalance", Verdict::Good));
    }
    let is_on_one_core = |card: &&Vec<(String, Vec<usize>)>| {
        let taking: BTreeSet<_> = card.iter().flat_map(|(_, cores)| cores).collect();
        card.len() > 1 && taking.len() == 1 && online.len() > 1
    };
    let unbalanced = cards.iter().filter(is_on_one_core).flatten();
    let spread = unbalanced
        .zip(online.iter().cycle())
        .filter_map(|((file, _), core)| {
            let (file, from, to) = (file.clone(), host.value(file)?, core.to_string());
            (from != to).then_some(HostChange { file, from, to })
        });
    let why = "One core takes all of a card's interrupts, so its shard falls behind the others.";
    Some((found, fix_if_any(why, spread.collect())))
}

/// Where the directory is, or would be, once links are followed.
fn resolved(path: &Path) -> Option<PathBuf> {
    let path = std::path::absolute(path).ok()?;
    path.ancestors().find_map(|existing| {
        let rest = path.strip_prefix(existing).ok()?;
        Some(existing.canonicalize().ok()?.join(rest))
    })
}

fn file_system(host: &Host, data_dir: &Path) -> Seen {
    let data_dir = resolved(data_dir)?;
    let mounts: Vec<MountEntry> = host.parse("proc/self/mounts")?;
    let holding = mounts.iter().filter_map(|mount| {
        // procfs undoes every escape but that of a space.
        let point = mount.fs_file.replace("\\040", " ");
        data_dir.starts_with(&point).then_some((point, mount))
    });
    // Of two mounts on one point, the later hides the earlier.
    let (point, mount) = holding.max_by_key(|(point, _)| point.len())?;
    let (kind, options) = (mount.fs_vfstype.as_str(), &mount.fs_mntops);
    let has = |option: &str| options.contains_key(option);
    let is_set_to = |option: &str, value: &str| options.get(option) == Some(&Some(value.into()));
    let advice = match kind {
        "tmpfs" | "ramfs" => "It is in memory, and gone after a boot. Use ext4 or XFS.",
        "overlay" => "It goes with its container. Mount a volume of ext4 or XFS there.",
        "btrfs" | "zfs" => {
            "When it is full, no topic can be deleted to make room. Use ext4 or XFS."
        }
        _ if !matches!(kind, "ext4" | "xfs") => "Hayase is tested on ext4 and XFS only.",
        _ if has("ro") => "It is read-only. Choose another --data-dir, or remount it with rw.",
        _ if has("nobarrier") || is_set_to("barrier", "0") => {
            "A sync does not empty the disk's cache. Remount it with barrier."
        }
        _ if has("sync") || is_set_to("data", "journal") => {
            "Each append waits for the disk, or is written twice. Mount it without sync and data=journal."
        }
        _ => "",
    };
    Some((
        format!("{kind} on {point}"),
        good_if(advice.is_empty(), advice),
    ))
}
