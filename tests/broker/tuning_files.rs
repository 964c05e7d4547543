//! The files in `tuning/`, put to use.

use std::fs;
use std::path::PathBuf;

use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

use crate::host::write_and_read;
use crate::support::*;

fn file(name: &str) -> PathBuf {
    [env!("CARGO_MANIFEST_DIR"), "tuning", name]
        .iter()
        .collect()
}

#[test]
fn each_profile_starts_a_broker_that_acts_on_all_of_it() {
    for (profile, key, value) in [
        ("throughput", "max.message.bytes", "4000000"),
        ("latency", "segment.bytes", "134217728"),
        ("durability", "min.insync.replicas", "2"),
    ] {
        let path = file(&format!("{profile}.properties"));
        let broker = Broker::builder().file(path).start();
        write_and_read(broker.client());
        let topic = Shell(broker.address().to_string()).json("topic describe t --all");
        assert_eq!(topic["config"][key], value, "{profile}");
        // A key that is unknown, or has no effect, gets a warning.
        assert!(!broker.stderr().contains("WARN"), "{}", broker.stderr());
    }
}

/// That each of the three calls is needed is shown among the tests of hosts.
#[test]
fn the_seccomp_addition_is_enough_for_a_filter_that_lacks_io_uring() {
    const IO_URING: [(&str, i64); 3] = [
        ("io_uring_setup", 425),
        ("io_uring_enter", 426),
        ("io_uring_register", 427),
    ];
    let addition = fs::read(file("seccomp-io-uring.json")).unwrap();
    let addition: serde_json::Value = serde_json::from_slice(&addition).unwrap();
    assert_eq!(addition["action"], "SCMP_ACT_ALLOW");
    let added = addition["names"].as_array().unwrap().iter().map(|name| {
        let known = IO_URING.iter().find(|(known, _)| name == known);
        known.expect("nothing else is added").1
    });
    let others = (0..460).filter(|call| IO_URING.iter().all(|(_, number)| number != call));
    let filter = SeccompFilter::new(
        others.chain(added).map(|call| (call, Vec::new())).collect(),
        SeccompAction::Errno(1),
        SeccompAction::Allow,
        std::env::consts::ARCH.try_into().unwrap(),
    );
    let program: BpfProgram = filter.unwrap().try_into().unwrap();
    let filtered = std::thread::spawn(move || {
        seccompiler::apply_filter(&program).unwrap();
        let broker = Broker::start();
        write_and_read(broker.client());
    });
    filtered.join().unwrap();
}
