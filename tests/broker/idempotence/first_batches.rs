//! A producer's later batches do not overtake a first one that was rejected.

use hayase::protocol::ErrorCode::*;
use kafka_protocol::messages::DeleteTopicsRequest;

use super::*;

fn delete_topic(client: &mut Client) {
    let request = message!(DeleteTopicsRequest; topic_names: vec![topic_name("t")]);
    assert_eq!(client.call(5, &request).responses[0].error_code, 0);
}

#[test]
fn the_order_holds_with_one_replica_on_every_connection_and_shard() {
    let broker = Broker::start();
    let mut clients = [broker.client(), broker.client()];
    for partition in 0..2 {
        let early = write(&mut clients[0], partition, 7, 0);
        assert_eq!(early, Err(UnknownTopicOrPartition));
    }
    clients[0].create_topic("t", 2);
    for partition in 0..2 {
        let steps = [(0, 1), (1, 1), (1, 0), (0, 1)];
        let answers = steps.map(|(at, sequence)| write(&mut clients[at], partition, 7, sequence));
        assert_eq!(answers, [OUT_OF_ORDER, OUT_OF_ORDER, Ok(0), Ok(1)]);
    }
}

#[test]
fn the_order_holds_for_thousands_of_producers() {
    const PRODUCERS: i64 = 5000;
    let broker = Broker::start();
    let (mut client, record) = (broker.client(), batch(&["v"]));
    let from_all =
        |sequence| Vec::from_iter((0..PRODUCERS).map(|id| numbered(&record, id, sequence)));
    send_all(&mut client, 0, &from_all(0));
    client.create_topic("t", 1);
    let overtaking = send_all(&mut client, 0, &from_all(1));
    assert!(overtaking.iter().all(|answer| *answer == OUT_OF_ORDER));
    let in_order = send_all(&mut client, 0, &[from_all(0), from_all(1)].concat());
    assert!(in_order.into_iter().eq((0..2 * PRODUCERS).map(Ok)));
}

#[test]
fn a_first_batch_that_is_corrupt_or_too_large_is_waited_for() {
    let broker = Broker::start();
    let mut client = broker.client();
    let sizes = [
        ("segment.bytes", "1048576"),
        ("max.message.bytes", "2000000"),
    ];
    client.create_topic_with("t", 1, &sizes);
    let sized = |id, size_bytes| numbered(&batch(&[vec![0; size_bytes]]), id, 0);
    let mut corrupt = sized(0, 10).to_vec();
    *corrupt.last_mut().unwrap() ^= 1;
    for (id, first, code) in [
        (0, corrupt.into(), CorruptMessage),
        (1, sized(1, 2_000_000), MessageTooLarge),
        (2, sized(2, 1_500_000), RecordListTooLarge),
    ] {
        let batches = [first, numbered(&batch(&["v"]), id, 1), sized(id, 10)];
        let expected = [Err(code), OUT_OF_ORDER, Ok(id)];
        assert_eq!(send_all(&mut client, 0, &batches), expected);
    }
}

#[test]
fn the_order_holds_when_a_follower_takes_over() {
    let mut cluster = Cluster::start(3);
    cluster.create_topic_on("t", &[&[2, 3, 1]], &[]);
    cluster.wait_for_whole_isrs();
    let mut client = cluster.client(3);
    for id in [7, 8] {
        assert_eq!(write(&mut client, 0, id, 0), Err(NotLeaderOrFollower));
    }
    assert_eq!(write(&mut cluster.client(2), 0, 8, 0), Ok(0));
    cluster.stop(2);
    assert_eq!(cluster.leader("t", 0), 3);
    let steps = [(8, 1), (7, 1), (7, 0), (7, 1)];
    let answers = steps.map(|(id, sequence)| write(&mut client, 0, id, sequence));
    assert_eq!(answers, [Ok(1), OUT_OF_ORDER, Ok(2), Ok(3)]);
}

#[test]
fn the_order_holds_when_another_broker_rejects_the_first_batch() {
    let cluster = Cluster::start(3);
    cluster.create_topic_on("t", &[&[1, 2, 3]], &[]);
    cluster.wait_for_whole_isrs();
    let (mut leader, record) = (cluster.client(1), batch(&["v"]));
    let from_all = |sequence| Vec::from_iter((0..1000).map(|id| numbered(&record, id, sequence)));
    let misled = send_all(&mut cluster.client(2), 0, &from_all(0));
    assert_eq!(misled, [Err(NotLeaderOrFollower); 1000]);
    assert_eq!(send_all(&mut leader, 0, &from_all(1)), [RETRY; 1000]);
    let in_order = send_all(&mut leader, 0, &[from_all(0), from_all(1)].concat());
    assert!(in_order.into_iter().eq((0..2000).map(Ok)));
}

#[test]
fn the_order_holds_while_the_first_batch_hangs_at_the_old_leader() {
    let mut cluster = Cluster::start(3);
    cluster.create_topic_on("t", &[&[2, 3, 1]], &[]);
    cluster.wait_for_whole_isrs();
    let mut hung = cluster.client(2);
    cluster.pause(2);
    hung.send(12, &produce_request("t", 0, numbered(&batch(&["v"]), 7, 0)));
    wait_until("a new leader", || cluster.leader("t", 0) != 2);
    let mut leader = cluster.leader_client("t", 0);
    let answers = [1, 2, 0, 1, 2].map(|sequence| write(&mut leader, 0, 7, sequence));
    assert_eq!(answers, [RETRY, RETRY, Ok(0), Ok(1), Ok(2)]);
    assert_eq!(write_through_hold(&mut leader, 0, 8, 40), Ok(3));
    cluster.resume(2);
}

#[test]
fn a_rejection_is_held_against_no_other_partition_and_no_later_topic() {
    let cluster = Cluster::start(3);
    let mut client = cluster.client(1);
    let create = |client: &mut Client, leader| {
        cluster.create_topic_on("t", &[&[leader, 3], &[1, 3]], &[]);
        wait_until("node 1 to have the topic", || {
            client.topic_metadata("t").error_code == 0
        });
    };
    let delete = |client: &mut Client| {
        delete_topic(client);
        let is_gone = |id| cluster.client(id).topic_metadata("t").error_code != 0;
        wait_until("the deletion", || (1..=3).all(is_gone));
    };
    // Node 1 rejects what node 2 then stores, both before and after the topic exists.
    assert_eq!(write(&mut client, 0, 7, 0), Err(UnknownTopicOrPartition));
    create(&mut client, 2);
    assert_eq!(write(&mut client, 0, 7, 0), Err(NotLeaderOrFollower));
    assert_eq!(write(&mut cluster.client(2), 0, 7, 0), Ok(0));
    delete(&mut client);
    assert_eq!(write(&mut client, 1, 7, 0), Err(UnknownTopicOrPartition));
    create(&mut client, 1);
    assert_eq!(write_through_hold(&mut client, 0, 7, 1), Ok(0));
    assert_eq!(write(&mut client, 1, 7, 1), OUT_OF_ORDER);
}

#[test]
fn the_order_holds_for_a_producer_that_goes_on_in_a_topic_that_was_created_again() {
    let broker = Broker::start();
    let mut client = broker.client();
    client.create_topic("t", 1);
    assert_eq!(write(&mut client, 0, 7, 0), Ok(0));
    delete_topic(&mut client);
    assert_eq!(write(&mut client, 0, 7, 1), Err(UnknownTopicOrPartition));
    client.create_topic("t", 1);
    let answers = [2, 1, 2].map(|sequence| write(&mut client, 0, 7, sequence));
    assert_eq!(answers, [RETRY, Ok(0), Ok(1)]);
}
