//! Volumes that are frozen, one for long, one briefly, one in part or all at once, and one that is throttled.

use std::fs;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use hayase::metadata::{OFFSETS_TOPIC, TRANSACTIONS_TOPIC};
use kafka_protocol::messages::{ApiVersionsRequest, FindCoordinatorRequest, ProduceRequest};

use crate::support::*;
use crate::transactions::producer::{Producer, TOPIC, V2, committed, find_coordinator};
use crate::volume::{Volume, skip};

/// With the session below, a disk counts as hung after 4 s.
const PAST_THE_LIMIT: Duration = Duration::from_millis(4500);
const STEPPED_DOWN: &str = "hands its partitions over";

/// Three nodes, each on a volume of its own.
fn start() -> Option<(Cluster, [Volume; 3])> {
    let volumes = [Volume::xfs()?, Volume::xfs()?, Volume::xfs()?];
    let settings = [
        ("broker.session.timeout.ms", "3000"),
        ("offsets.topic.num.partitions", "1"),
        ("transaction.state.log.num.partitions", "1"),
        ("leader.imbalance.check.interval.seconds", "1"),
    ];
    let mut cluster = Cluster::new(3, &settings);
    for (id, volume) in (1..).zip(&volumes) {
        cluster
            .node_mut(id)
            .set_data_dir(volume.path().join("data"));
    }
    cluster.start_all();
    Some((cluster, volumes))
}

#[test]
fn the_others_take_over_from_a_hung_node_which_rejoins_after_the_thaw() {
    let Some((mut cluster, volumes)) = start() else {
        return;
    };
    cluster.create_topic_on(TOPIC, &[&[1, 2, 3], &[2, 3, 1], &[3, 1, 2]], &[]);
    find_coordinator(&mut cluster.any_client(), "p");
    let find = FindCoordinatorRequest::default().with_key(text("g"));
    wait_until("a group coordinator", || {
        cluster.any_client().call(0, &find).error_code == 0
    });

    for (round, value) in ["controller", "follower"].into_iter().enumerate() {
        cluster.wait_for_whole_isrs();
        let hung = [cluster.controller(), cluster.controller() % 3 + 1][round];
        wait_until("the node to lead its partition", || {
            cluster.leader(TOPIC, hung - 1) == hung
        });
        let mut stuck = cluster.client(hung);
        let frozen = volumes[hung as usize - 1].freeze();
        let unanswered = stuck.send(12, &produce_request(TOPIC, hung - 1, batch(&["stuck"])));
        let closed = stuck.try_receive::<ProduceRequest>(12, unanswered);
        assert_ne!(closed.unwrap_err().kind(), std::io::ErrorKind::WouldBlock);
        let refused = cluster
            .client(hung)
            .try_call(0, &ApiVersionsRequest::default());
        assert_ne!(refused.unwrap_err().kind(), std::io::ErrorKind::WouldBlock);

        cluster.set_reachable(hung, false);
        let fenced = format!("fencing broker {hung}: its disk hangs");
        cluster.node(cluster.controller()).wait_for_log(&fenced);
        let coordinator = &mut cluster.leader_client(TRANSACTIONS_TOPIC, 0);
        let mut producer = Producer::start(coordinator, "p", V2, 60_000);
        for partition in 0..3 {
            let leader = &mut cluster.leader_client(TOPIC, partition);
            producer.produce(leader, partition, value).unwrap();
        }
        producer.end(coordinator, true).unwrap();
        let leader = &mut cluster.leader_client(TOPIC, hung - 1);
        assert_eq!(committed(leader, hung - 1).last().unwrap(), value);
        (cluster.leader_client(OFFSETS_TOPIC, 0)).commit("g", TOPIC, 0, 1);

        drop(frozen);
        cluster.set_reachable(hung, true);
    }
    cluster.wait_for_whole_isrs();
    for partition in 0..3 {
        wait_until("the preferred leader", || {
            cluster.leader(TOPIC, partition) == partition + 1
        });
        cluster.wait_for_identical_logs(TOPIC, partition);
        let leader = &mut cluster.leader_client(TOPIC, partition);
        // Two records and their markers.
        assert_eq!(leader.end_offset(TOPIC, partition), 4);
    }
}

#[test]
fn a_log_sync_that_hangs_while_the_rest_of_the_disk_works_is_a_hang() {
    let Some(volume) = Volume::stacked() else {
        return;
    };
    let settings = [
        ("broker.session.timeout.ms", "3000"),
        ("leader.imbalance.check.interval.seconds", "1"),
    ];
    let mut cluster = Cluster::start_with(3, &settings);
    cluster.create_topic_on(TOPIC, &[&[1, 2, 3]], &[]);
    cluster.client(1).append(TOPIC, 0, batch(&["before"]));
    cluster.stop(1);
    let folder = cluster.node(1).data_dir().join(format!("{TOPIC}-0"));
    let moved = volume.path().join("log");
    assert!(
        Command::new("mv")
            .arg(&folder)
            .arg(&moved)
            .status()
            .unwrap()
            .success()
    );
    std::os::unix::fs::symlink(moved, folder).unwrap();
    cluster.start_node(1);
    wait_until("node 1 to lead", || cluster.leader(TOPIC, 0) == 1);
    let mut stuck = cluster.client(1);
    wait_until("node 1 to know it", || {
        stuck.fetch(TOPIC, 0, 0).error_code == 0
    });
    stuck.append(TOPIC, 0, batch(&["moved"]));

    let frozen = volume.backing().freeze();
    // Too large for the journal, which is on the disk that works.
    let large = batch(&["stuck".repeat(60_000)]);
    let unanswered = stuck.send(12, &produce_request(TOPIC, 0, large));
    let closed = stuck.try_receive::<ProduceRequest>(12, unanswered);
    assert_ne!(closed.unwrap_err().kind(), std::io::ErrorKind::WouldBlock);
    cluster.node(1).wait_for_log(STEPPED_DOWN);
    cluster.set_reachable(1, false);
    (cluster.leader_client(TOPIC, 0)).append(TOPIC, 0, batch(&["after"]));

    drop(frozen);
    cluster.set_reachable(1, true);
    cluster.wait_for_whole_isrs();
    cluster.wait_for_identical_logs(TOPIC, 0);
    assert_eq!(cluster.node(1).stderr().matches(STEPPED_DOWN).count(), 1);
}

#[test]
fn no_node_steps_down_for_a_sole_copy_a_slow_disk_or_a_stall_of_all() {
    let Some((cluster, volumes)) = start() else {
        return;
    };
    let write_through = |id: i32, topic: &str, frozen: &[Volume], stall: Duration| {
        let mut client = cluster.client(id);
        let frozen: Vec<_> = frozen.iter().map(Volume::freeze).collect();
        let sent = client.send(12, &produce_request(topic, 0, batch(&["waits"])));
        sleep(stall);
        drop(frozen);
        let answer = client.receive::<ProduceRequest>(12, sent);
        assert_eq!(answer.responses[0].partition_responses[0].error_code, 0);
    };
    let id = cluster.controller() % 3 + 1;
    let own = &volumes[id as usize - 1..][..1];
    cluster.create_topic_on("sole", &[&[id]], &[]);
    write_through(id, "sole", own, PAST_THE_LIMIT);

    cluster.create_topic_on(TOPIC, &[&[id, id % 3 + 1, (id + 1) % 3 + 1]], &[]);
    write_through(id, TOPIC, own, Duration::from_secs(2));
    write_through(id, TOPIC, &volumes, PAST_THE_LIMIT);
    for id in cluster.ids() {
        let log = cluster.node(id).stderr();
        assert!(!log.contains(STEPPED_DOWN), "{log}");
    }
}

#[test]
fn waiting_behind_a_backlog_that_the_device_works_off_is_no_hang() {
    // Declared first, since it can be removed only once the brokers have ended.
    struct Cgroup(std::path::PathBuf);
    impl Drop for Cgroup {
        fn drop(&mut self) {
            wait_until("the cgroup to be empty", || fs::remove_dir(&self.0).is_ok());
        }
    }
    let path = Path::new("/sys/fs/cgroup/blkio").join(format!("hayase-{}", std::process::id()));
    if let Err(error) = fs::create_dir(&path) {
        return skip(&format!("it needs root and the blkio controller ({error})"));
    }
    let cgroup = Cgroup(path);
    let Some((cluster, volumes)) = start() else {
        return;
    };
    cluster.create_topic_on(TOPIC, &[&[1, 2, 3]], &[]);
    let device = volumes[0].path().metadata().unwrap().dev();
    let (major, minor) = (device >> 8 & 0xfff, device & 0xff | device >> 12 & !0xff);
    let set = |name: &str, value: String| fs::write(cgroup.0.join(name), value).unwrap();
    set(
        "blkio.throttle.write_bps_device",
        format!("{major}:{minor} 1200000"),
    );
    set("cgroup.procs", cluster.node(1).pid().to_string());

    // Six seconds' worth of writes. The holes keep them apart, so that they finish one by one.
    let path = volumes[0].path().join("backlog");
    let backlog = fs::File::create(&path).unwrap();
    for piece in 0..110 {
        backlog.write_all_at(&[7; 1 << 16], piece << 17).unwrap();
    }
    let mut sync = Command::new("sh");
    sync.args(["-c", r#"echo $$ > "$0/cgroup.procs" && exec sync -d "$1""#]);
    assert!(sync.arg(&cgroup.0).arg(path).status().unwrap().success());
    cluster.client(1).append(TOPIC, 0, batch(&["after"]));
    assert!(!cluster.node(1).stderr().contains(STEPPED_DOWN));
}
