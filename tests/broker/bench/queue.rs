//! The workloads of share groups.

use super::Bench;
use super::proxy::{Fault, Proxy};

const BRIEF: &str = "--max-bytes 256KiB --warmup 0s --duration 60s";

#[test]
fn many_workers_on_one_thread_get_every_record_once() {
    let run = Bench::start(&format!(
        "queue-200 {BRIEF} --consumers 20 --acquire-mode record_limit --max-records 7 --record-locks 100 \
         --broker-config share.coordinator.state.topic.num.partitions=1 \
         --broker-config offsets.topic.num.partitions=1"
    ))
    .finish();
    assert!(run.succeeded, "{}", run.stderr);
    assert!(run.count("/records_acked") >= 512);
    assert_eq!(run.count("/records_consumed"), run.count("/records_acked"));
    assert_eq!((run.faults(), run.count("/redelivered")), ([0; 4], 0));
}

#[test]
fn records_that_come_again_after_their_acknowledgement_fail_the_run() {
    let proxy = Proxy::start(Fault::AcceptBecomesRelease);
    let load = "--partitions 1 --consumers 1 --max-records 5 --acquire-mode record_limit";
    let run = Bench::start(&format!("queue {BRIEF} {load} -b {}", proxy.address)).finish();
    run.assert_failed_with("the check failed");
    assert_eq!(run.faults(), [0, 5, 0, 0], "{}", run.stdout);
}
