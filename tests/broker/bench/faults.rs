//! Each kind of fault, caused by a proxy, is counted exactly and fails the run.

use super::proxy::{Fault, Proxy};
use super::{Bench, Outcome};

/// Batches of 7 records. With acks=1 they carry no sequence for the broker to find fault with.
fn run_through(fault: Fault, options: &str) -> Outcome {
    let proxy = Proxy::start(fault);
    let load = "--partitions 1 --consumers 1 --batch-size 8KiB --acks 1 --warmup 0s --duration 60s";
    Bench::start(&format!("{load} {options} -b {}", proxy.address)).finish()
}

fn assert_found(fault: Fault, expected: [u64; 4]) {
    let run = run_through(fault, "--max-bytes 70KiB");
    run.assert_failed_with("the check failed");
    assert_eq!(run.faults(), expected, "{}", run.stdout);
}

#[test]
fn a_proxy_that_changes_nothing_passes() {
    let run = run_through(Fault::Produced(|_| {}), "--max-bytes 70KiB");
    assert!(run.succeeded, "{}", run.stderr);
    assert_eq!(run.count("/records_consumed"), 70);
}

#[test]
fn lost() {
    assert_found(
        Fault::Produced(|values| drop(values.drain(2..5))),
        [3, 0, 0, 0],
    );
}

#[test]
fn lost_at_the_very_end() {
    let run = run_through(
        Fault::Produced(|values| values.truncate(5)),
        "--max-bytes 7KiB --timeout 5s",
    );
    run.assert_failed_with("the check failed: 2 lost");
}

#[test]
fn duplicated() {
    assert_found(
        Fault::Produced(|values| values.extend_from_within(1..3)),
        [0, 2, 0, 0],
    );
}

#[test]
fn reordered() {
    assert_found(Fault::Produced(|values| values.swap(3, 4)), [0, 0, 1, 0]);
}

#[test]
fn corrupt_under_a_correct_crc() {
    assert_found(Fault::Produced(|values| values[2][700] ^= 1), [0, 0, 0, 1]);
}

#[test]
fn corrupt_on_the_way_back() {
    assert_found(Fault::FetchedBit, [0, 0, 0, 1]);
}
