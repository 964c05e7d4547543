//! The causes of rebalances, in the log and the metrics.

use regex::Regex;

use super::consumers::Consumer;
use super::*;
use crate::monitoring::Http;

const HTTP: (&str, &str) = ("http.address", "127.0.0.1:0");

/// The lines about `group`, with `M` for each member and `T` for each measured time.
fn story(broker: &Broker, group: &str) -> String {
    let member = Regex::new(r#"member "[\w-]+" \(client "hayase-test" at 127\.0\.0\.1\)"#).unwrap();
    let (log, start) = (broker.stderr(), format!("INFO group {group:?} "));
    let lines = log
        .lines()
        .filter_map(|line| Some(line.split_once(&start)?.1));
    let text = Vec::from_iter(lines).join("\n");
    let time = Regex::new(r"after \d+ ms").unwrap();
    time.replace_all(&member.replace_all(&text, "M"), "after T")
        .into()
}

#[track_caller]
fn assert_counted(broker: &Broker, group_type: &str, causes: &[(&str, u32)]) {
    let metrics = Http::of(broker).scrape();
    let start = format!("hayase_group_rebalances_total{{type=\"{group_type}\"");
    for (cause, count) in causes {
        let counted = metrics.sum(&format!("{start},cause=\"{cause}\""));
        assert_eq!(counted, Some(f64::from(*count)), "{cause}");
    }
    assert_eq!(
        metrics.sum(&start),
        Some(causes.iter().map(|it| f64::from(it.1)).sum())
    );
}

#[test]
fn a_classic_group_says_why_and_passes_the_clients_reason_on() {
    let broker = start(&[HTTP, ("group.min.session.timeout.ms", "1")]);
    let mut a = Member::new(&broker, "g").settle();
    let rejoin = a.join_request().with_reason(Some(text("new\ntopics")));
    let mut resubscribe = a.join_request();
    let topics = message!(ConsumerProtocolSubscription; topics: vec![text("other")]);
    resubscribe.protocols[0].metadata = encode_consumer_payload(1, &topics).unwrap();
    for request in [rejoin, resubscribe] {
        a.generation = a.client.call(9, &request).generation_id;
        a.sync(5);
    }
    let stable = r#"hayase_groups{type="classic",state="Stable"}"#;
    assert_eq!(Http::of(&broker).scrape().sum(stable), Some(1.0));
    let who = message!(MemberIdentity; member_id: a.id.clone(), reason: Some(text("poll timeout")));
    a.client.call(
        5,
        &message!(LeaveGroupRequest; group_id: group_id("g"), members: vec![who]),
    );
    let mut silent = Member::new(&broker, "g");
    silent.session_timeout_ms = 1;
    silent.join(3);
    wait_until("the group to be empty", || silent.state() == "Empty");
    let mut slow = Member::new(&broker, "g");
    let impatient = slow.join_request().with_rebalance_timeout_ms(1);
    slow.client.call(3, &impatient);
    wait_until("the group to be empty", || slow.state() == "Empty");

    let expected = r#"rebalances to generation 1, because M joined
is stable in generation 1 with 1 member(s), after T
rebalances to generation 2, because M rejoined as the leader, as it does when the topics change; the client's reason: "new\ntopics"
is stable in generation 2 with 1 member(s), after T
rebalances to generation 3, because M changed its subscription
is stable in generation 3 with 1 member(s), after T
rebalances to generation 4, because M left; the client's reason: "poll timeout"
rebalances to generation 5, because M joined
expires M, which sent no heartbeat within its session timeout of 1 ms
rebalances to generation 6, because M sent no heartbeat within its session timeout of 1 ms
rebalances to generation 7, because M joined
expires M, which did not send SyncGroup within the rebalance timeout of 1 ms
rebalances to generation 8, because M did not send SyncGroup within the rebalance timeout of 1 ms"#;
    assert_eq!(story(&broker, "g"), expected);
    let causes = [
        ("joined", 3),
        ("rejoined", 1),
        ("subscription", 1),
        ("left", 1),
        ("expired", 2),
    ];
    assert_counted(&broker, "classic", &causes);
    let metrics = Http::of(&broker).scrape();
    assert_eq!(metrics.sum("hayase_group_expired_members_total"), Some(2.0));
    assert_eq!(
        (metrics.sum(stable), metrics.sum("hayase_groups")),
        (None, Some(1.0))
    );
}

#[test]
fn so_does_a_consumer_group() {
    let broker = start(&[
        HTTP,
        ("group.consumer.assignment.interval.ms", "0"),
        ("group.consumer.session.timeout.ms", "900000"),
    ]);
    let (mut client, mut a) = (broker.client(), Consumer::new("a", "ev.*"));
    a.await_partitions(&mut client, 4);
    client.create_topic("evening", 2);
    a.await_partitions(&mut client, 6);
    let resubscribe = a.0.with_subscribed_topic_regex(Some(text("eve.*")));
    client.call(1, &resubscribe);
    client.call(1, &resubscribe.with_member_epoch(-1));
    let expected = "rebalances to epoch 2, because M joined
rebalances to epoch 3, because its topics, or their assignable partitions, have changed
rebalances to epoch 4, because M changed its subscription
rebalances to epoch 5, because M left";
    assert_eq!(story(&broker, "g"), expected);
    assert_counted(
        &broker,
        "consumer",
        &[
            ("joined", 1),
            ("topics", 1),
            ("subscription", 1),
            ("left", 1),
        ],
    );
}

#[test]
fn silent_members_of_consumer_groups_and_share_groups_expire() {
    let broker = start(&[
        HTTP,
        ("group.consumer.heartbeat.interval.ms", "10"),
        ("group.consumer.session.timeout.ms", "50"),
        ("group.share.heartbeat.interval.ms", "10"),
        ("group.share.session.timeout.ms", "50"),
    ]);
    let mut client = broker.client();
    let share = message!(ShareGroupHeartbeatRequest; group_id: group_id("queue"), member_id: text("a"),
        subscribed_topic_names: Some(vec![topic_name("none")]));
    wait_until("a member", || client.call(1, &share).error_code == 0);
    Consumer::new("a", TOPIC).await_partitions(&mut client, 4);
    Http::of(&broker).wait_for_sum("hayase_group_expired_members_total", 2.0);
    let expected = "rebalances to epoch 2, because M joined
expires M, which sent no heartbeat within its session timeout of 50 ms
rebalances to epoch 3, because M sent no heartbeat within its session timeout of 50 ms";
    for (group, group_type) in [("g", "consumer"), ("queue", "share")] {
        assert_eq!(story(&broker, group), expected);
        assert_counted(&broker, group_type, &[("joined", 1), ("expired", 1)]);
    }
}

#[test]
fn a_group_that_keeps_rebalancing_neither_floods_the_log_nor_hides_another() {
    let broker = start(&[HTTP]);
    let (mut client, mut quiet) = (broker.client(), Consumer::new("a", TOPIC));
    quiet.await_partitions(&mut client, 4);
    let join = Consumer::new("b", TOPIC).0.with_group_id(group_id("noisy"));
    let began = std::time::Instant::now();
    for _ in 0..40 {
        wait_until("a join", || client.call(1, &join).error_code == 0);
        client.call(1, &join.clone().with_member_epoch(-1));
    }
    let periods = 1 + began.elapsed().as_secs() as usize / 10;
    client.call(1, &quiet.0.with_member_epoch(-1));
    let lines = story(&broker, "noisy").lines().count();
    assert!((30..=30 * periods).contains(&lines), "{lines}");
    assert!(story(&broker, "g").ends_with("because M left"));
    assert_counted(&broker, "consumer", &[("joined", 41), ("left", 41)]);
}
