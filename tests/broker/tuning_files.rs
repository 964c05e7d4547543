//! The files in `tuning/`, and the seccomp profile, put to use.

use std::fs;
use std::path::PathBuf;

use serde_json::{Value, json};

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

/// Calls of other architectures are left out, and so are the conditions on arguments.
#[test]
fn the_seccomp_profile_is_enough_for_a_broker_on_io_uring() {
    let profile = fs::read(file("../packaging/seccomp.json")).unwrap();
    let profile: Value = serde_json::from_slice(&profile).unwrap();
    assert_eq!(profile["defaultAction"], "SCMP_ACT_ERRNO");
    let compile = |rules: &[Value]| {
        let refusal = json!({ "errno": profile["defaultErrnoRet"] });
        let filter =
            json!({ "mismatch_action": refusal, "match_action": "allow", "filter": rules });
        let text = json!({ "broker": filter }).to_string();
        let architecture = std::env::consts::ARCH.try_into().unwrap();
        seccompiler::compile_from_json(text.as_bytes(), architecture)
    };
    let groups = profile["syscalls"].as_array().unwrap().iter();
    let names = groups.flat_map(|group| group["names"].as_array().unwrap());
    let mut rules = Vec::from_iter(names.map(|name| json!({ "syscall": name })));
    rules.dedup();
    rules.retain(|rule| compile(std::slice::from_ref(rule)).is_ok());
    let program = compile(&rules).unwrap().remove("broker").unwrap();
    let filtered = std::thread::spawn(move || {
        seccompiler::apply_filter(&program).unwrap();
        let mut broker = Broker::start_with(&[("io.mode", "uring")]);
        write_and_read(broker.client());
        broker.restart();
        assert!(!broker.stderr().contains("WARN"), "{}", broker.stderr());
    });
    filtered.join().unwrap();
}
