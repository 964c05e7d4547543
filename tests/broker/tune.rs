//! `hayase tune` on a made-up host. No test here may apply anything without `--root`.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;

use tempfile::TempDir;

use crate::support::hayase;
use crate::volume::is_root;

const GOVERNOR: &str = "sys/devices/system/cpu/cpufreq/policy1/scaling_governor";
const SWAPPINESS: &str = "proc/sys/vm/swappiness";
const JOURNAL: &str = "run/hayase-tune.json";
const LIMITS: &str = "\
Limit                     Soft Limit           Hard Limit           Units
Max cpu time              unlimited            unlimited            seconds
Max file size             unlimited            unlimited            bytes
Max data size             unlimited            unlimited            bytes
Max stack size            unlimited            unlimited            bytes
Max core file size        unlimited            unlimited            bytes
Max resident set          unlimited            unlimited            bytes
Max processes             unlimited            unlimited            processes
Max open files            1024                 4096                 files
Max locked memory         65536                unlimited            bytes
Max address space         unlimited            unlimited            bytes
Max file locks            unlimited            unlimited            locks
Max pending signals       unlimited            unlimited            signals
Max msgqueue size         unlimited            unlimited            bytes
Max nice priority         unlimited            unlimited
Max realtime priority     unlimited            unlimited
Max realtime timeout      unlimited            unlimited            us
";
const MOUNTS: &str = "\
/dev/vda / ext4 rw,relatime 0 0
/dev/vdb /no-such/fast xfs rw 0 0
tmpfs /no-such/fast tmpfs rw 0 0
/dev/vdc /no-such/my\\040disk ext4 rw,nobarrier 0 0
";
/// Everything that can be wrong is.
const FILES: [(&str, &str); 24] = [
    ("proc/sys/kernel/osrelease", "5.4.0-150-generic"),
    ("proc/sys/kernel/io_uring_disabled", "2"),
    ("proc/sys/fs/pipe-max-size", "65536"),
    ("proc/sys/fs/pipe-user-pages-soft", "16384"),
    ("proc/sys/vm/dirty_background_ratio", "10"),
    ("proc/sys/vm/dirty_ratio", "5"),
    ("proc/sys/vm/dirty_expire_centisecs", "60000"),
    (SWAPPINESS, "60"),
    ("proc/sys/net/core/somaxconn", "128"),
    ("proc/sys/net/ipv4/tcp_rmem", "4096\t131072\t6291456"),
    ("proc/sys/net/ipv4/tcp_wmem", "4096\t16384\t4194304"),
    ("proc/sys/net/ipv4/tcp_slow_start_after_idle", "1"),
    ("proc/self/limits", LIMITS),
    ("proc/self/mounts", MOUNTS),
    ("proc/irq/9/smp_affinity_list", "0-63"),
    ("proc/irq/9/effective_affinity_list", "0"),
    ("proc/irq/10/smp_affinity_list", "0"),
    ("proc/irq/11/smp_affinity_list", "0"),
    ("sys/class/net/eth0/device/msi_irqs/9", "msix"),
    ("sys/class/net/eth0/device/msi_irqs/10", "msix"),
    ("sys/class/net/lo/mtu", "65536"),
    ("sys/devices/system/cpu/online", "0-63"),
    (
        "sys/devices/system/cpu/cpufreq/policy0/scaling_governor",
        "performance",
    ),
    (GOVERNOR, "powersave"),
];

struct Host(TempDir);

fn words(text: &str) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}

impl Host {
    fn new() -> Self {
        let host = Self(tempfile::tempdir().unwrap());
        FILES.iter().for_each(|(file, text)| host.write(file, text));
        host
    }

    fn path(&self, file: &str) -> PathBuf {
        self.0.path().join(file)
    }

    fn write(&self, file: &str, text: &str) {
        fs::create_dir_all(self.path(file).parent().unwrap()).unwrap();
        fs::write(self.path(file), format!("{text}\n")).unwrap();
    }

    fn read(&self, file: &str) -> String {
        words(&fs::read_to_string(self.path(file)).unwrap())
    }

    fn values(&self) -> BTreeMap<&'static str, String> {
        FILES.map(|(file, _)| (file, self.read(file))).into()
    }

    /// All that it prints.
    #[track_caller]
    fn tune(&self, flags: &[&str], code: i32) -> String {
        let mut command = hayase();
        command.arg("tune").arg("--root").arg(self.0.path());
        let output = command.args(flags).output().unwrap();
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert_eq!(output.status.code(), Some(code), "{text}");
        text
    }
}

#[track_caller]
fn assert_says(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(words(text).contains(part), "no `{part}` in:\n{text}");
    }
}

#[test]
fn it_prints_each_finding_with_its_fix_and_changes_nothing() {
    let host = Host::new();
    let before = host.values();
    let command = format!("echo 'performance' > {}", host.path(GOVERNOR).display());
    let expected = [
        "manual kernel: 5.4.0-150-generic Use Linux 5.15",
        "kernel.io_uring_disabled=0",
        "manual open files: 4096 files",
        "ok locked memory: unlimited",
        "fix CPU governor: performance, powersave",
        &command,
        "fix network interrupts: 2 on 1 of 64 cores",
        "ok file system: ext4 on /",
        "echo '4096 16384 16777216'",
        "12 findings for --apply, and 3 to mend by hand",
    ];
    assert_says(&host.tune(&[], 0), &expected);
    assert_eq!(host.values(), before);
    assert!(!host.path("run").exists());
}

#[test]
fn apply_sets_what_the_sysctl_file_does_and_undo_restores_it() {
    let host = Host::new();
    let before = host.values();
    host.tune(&["--apply"], 0);
    let mut changed = host.values();
    changed.retain(|file, value| before[file] != *value);
    let conf = include_str!("../../tuning/90-hayase.conf").lines();
    let settings = conf.filter_map(|line| line.split_once(" = "));
    let mut expected: BTreeMap<_, _> = settings
        .map(|(key, value)| (format!("proc/sys/{}", key.replace('.', "/")), value))
        .collect();
    expected.insert(GOVERNOR.into(), "performance");
    expected.insert("proc/irq/9/smp_affinity_list".into(), "0");
    expected.insert("proc/irq/10/smp_affinity_list".into(), "1");
    assert_eq!(format!("{changed:?}"), format!("{expected:?}"));

    assert_says(
        &host.tune(&["--apply"], 0),
        &["0 findings", "nothing to apply"],
    );
    host.tune(&["--undo"], 0);
    assert_eq!(host.values(), before);
    assert_says(&host.tune(&["--undo"], 0), &["nothing to undo"]);
}

#[test]
fn undo_keeps_what_someone_has_set_since() {
    let host = Host::new();
    host.tune(&["--apply"], 0);
    host.write(SWAPPINESS, "30");
    host.tune(&["--apply"], 0);
    host.write(GOVERNOR, "schedutil");
    assert_says(&host.tune(&["--undo"], 0), &["no longer performance"]);
    let values = [SWAPPINESS, GOVERNOR, "proc/sys/vm/dirty_ratio"].map(|file| host.read(file));
    assert_eq!(values, ["30", "schedutil", "5"]);
}

#[test]
fn nothing_is_changed_unless_the_old_values_can_be_kept() {
    let (damaged, blocked) = (Host::new(), Host::new());
    damaged.write(JOURNAL, "[{");
    blocked.write("run", "not a folder");
    for host in [damaged, blocked] {
        let before = host.values();
        assert_says(&host.tune(&["--apply"], 1), &[JOURNAL]);
        assert_eq!(host.values(), before);
    }
}

#[test]
fn a_setting_that_is_refused_fails_the_command_and_spares_the_rest() {
    let host = Host::new();
    fs::set_permissions(host.path(GOVERNOR), fs::Permissions::from_mode(0o444)).unwrap();
    // Without this capability, root too is held to a file's mode.
    let mut command = Command::new("setpriv");
    command.args(is_root().then_some("--bounding-set=-dac_override"));
    command.args([env!("CARGO_BIN_EXE_hayase"), "tune", "--apply", "--root"]);
    let output = command.arg(host.0.path()).output().unwrap();
    assert_says(
        &String::from_utf8_lossy(&output.stderr),
        &["cannot set", GOVERNOR],
    );
    assert_eq!(output.status.code(), Some(1));
    assert_eq!(host.read(SWAPPINESS), "10");
    assert!(!host.tune(&["--undo"], 0).contains(GOVERNOR));
    assert_eq!(host.read(SWAPPINESS), "60");
}

#[test]
fn choices_that_an_operator_has_made_are_left_alone() {
    let host = Host::new();
    host.write("proc/700/comm", "irqbalance");
    // The kernel shows 0 for a ratio once the limit is given in bytes.
    host.write("proc/sys/vm/dirty_ratio", "0");
    host.write("proc/sys/net/core/somaxconn", "65535");
    fs::remove_dir_all(host.path("sys/devices/system/cpu/cpufreq")).unwrap();
    let expected = [
        "ok network interrupts: 2 on 1 of 64 cores, placed by irqbalance",
        "ok vm.dirty_ratio: 0",
        "ok net.core.somaxconn: 65535",
        "- CPU governor: not shown",
    ];
    assert_says(&host.tune(&[], 0), &expected);
}

#[test]
fn the_file_system_is_the_one_that_would_hold_the_data() {
    let host = Host::new();
    for (data_dir, expected) in [
        (
            "/no-such/fast/data",
            "manual file system: tmpfs on /no-such/fast",
        ),
        ("/no-such/faster", "ok file system: ext4 on /"),
        ("/no-such/my disk/data", "Remount it with barrier"),
    ] {
        assert_says(&host.tune(&["--data-dir", data_dir], 0), &[expected]);
    }
}

#[test]
fn a_root_without_proc_is_refused() {
    let host = Host(tempfile::tempdir().unwrap());
    assert_says(&host.tune(&["--apply"], 1), &["no proc/sys"]);
    assert!(fs::read_dir(host.0.path()).unwrap().next().is_none());
}
