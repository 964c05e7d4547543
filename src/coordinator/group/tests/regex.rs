//! Subscriptions by regular expression.

use super::consumer_group::ConsumerClient;
use super::*;
use crate::protocol::ErrorCode::*;
use crate::protocol::pattern::Pattern;

#[test]
fn regular_expressions_are_read_as_re2_reads_them() {
    let cases = [
        (r"\Qa.b\E-\d+", "a.b-12", "axb-12"),
        (r"[\w-.]+", "a-b.c", "a b"),
        (r"[a&&b~~]", "a", "c"),
        (r"[^[a]x", "bx", "ax"),
        (r"[]a]", "a", "b"),
        (r"[[:upper:]_]+", "A_B", "a_b"),
        (r"(?i)orders|^x$", "ORDERS", "my-orders"),
    ];
    for (text, matching, other) in cases {
        let pattern = Pattern::new(text).unwrap();
        assert!(
            pattern.matches(matching) && !pattern.matches(other),
            "{text}"
        );
    }
    let nested = format!("{}{}", "(".repeat(10_000), ")".repeat(10_000));
    for text in [
        "[a",
        "a)|(b",
        "a\\",
        r"(a)\1",
        "(?=a)",
        r"\pL",
        "(a{1000}){1000}",
        &nested,
    ] {
        assert!(Pattern::new(text).is_err(), "{text:.20}");
    }
}

#[test]
fn a_regular_expression_follows_topics_that_come_grow_and_go() {
    let mut rig = Rig::new();
    let mut a = ConsumerClient {
        topics: vec![],
        regex: "log-.|oth",
        ..ConsumerClient::new("a")
    };
    let changes: [(fn(&mut Rig), _); 6] = [
        (|_| {}, 0),
        (|rig| rig.create("log-1", 2), 2),
        (|rig| rig.create("log-12", 5), 2),
        (|rig| rig.grow("log-1", 1), 3),
        (
            |rig| {
                rig.create("log-2", 1);
                rig.reload()
            },
            4,
        ),
        (
            |rig| {
                rig.env.topics.remove("log-1");
                rig.coordinator.topics_changed()
            },
            1,
        ),
    ];
    for (change, partitions) in changes {
        change(&mut rig);
        [a] = rig.converge([a]);
        assert_eq!(a.owned.len(), partitions);
    }
    rig.create("log-2", 1);
    let [mut a] = rig.converge([a]);
    assert_eq!(a.owned, [(rig.env.topics["log-2"].0, 0)].into());
    a.regex = "(";
    assert_eq!(
        rig.consumer_heartbeat(&mut a),
        Err(InvalidRegularExpression)
    );
}

#[test]
fn the_log_does_not_depend_on_the_order_of_hash_maps() {
    for assignor in [Some("uniform"), Some("range")] {
        let [forward, reversed] = [false, true].map(|reverses_topics| {
            let mut rig = Rig::new();
            rig.env.reverses_topics = reverses_topics;
            for (name, partitions) in ["t1", "t2", "t3", "t4"].into_iter().zip(1..) {
                rig.create(name, partitions);
            }
            let members = [("a", ".*"), ("b", "t.*"), ("c", "t[12]")];
            rig.converge(members.map(|(id, regex)| ConsumerClient {
                regex,
                assignor,
                ..ConsumerClient::new(id)
            }));
            rig.log
        });
        assert_eq!(forward, reversed);
    }
}
