//! Finding the coordinator, and being a member, at every version.

use super::*;

#[test]
fn the_first_look_up_creates_the_offsets_topic_and_clients_cannot_write_to_it() {
    let broker = Broker::start_with(&[("offsets.topic.num.partitions", "3")]);
    let mut client = broker.client();
    assert!(list(&mut client, 5, ListGroupsRequest::default()).is_empty());
    let port = i32::from(broker.address().port());
    for version in 0..=3 {
        let found = client.call(
            version,
            &FindCoordinatorRequest::default().with_key(text("g")),
        );
        assert_eq!(
            (found.error_code, found.host.as_str(), found.port),
            (0, "127.0.0.1", port)
        );
    }
    for version in 4..=6 {
        let keys = vec![text("a"), text("b")];
        let request = FindCoordinatorRequest::default().with_coordinator_keys(keys);
        let found = client.call(version, &request).coordinators;
        let found: Vec<_> = found
            .iter()
            .map(|c| (c.key.as_str(), c.error_code, c.port))
            .collect();
        assert_eq!(found, [("a", 0, port), ("b", 0, port)]);
    }
    let topic = client.topic_metadata(OFFSETS_TOPIC);
    assert_eq!((topic.is_internal, topic.partitions.len()), (true, 3));
    let produced = client.produce(OFFSETS_TOPIC, 0, keyed_batch(&[("k", Some("v"))]));
    assert_eq!(error_of(produced.error_code), Some(InvalidTopicException));
}

#[test]
fn a_member_joins_syncs_and_leaves_at_every_version() {
    let broker = start(&[]);
    for version in 0..=9 {
        let mut member = Member::new(&broker, &format!("v{version}"));
        let mut joined = member.join(version);
        if version >= 4 {
            assert_eq!(error_of(joined.error_code), Some(MemberIdRequired));
            assert_eq!(joined.protocol_name, (version < 7).then(|| text("")));
            joined = member.join(version);
        }
        assert_eq!((joined.error_code, joined.generation_id), (0, 1));
        assert_eq!(joined.protocol_name, Some(text("range")));
        assert_eq!(
            (&joined.leader, &joined.members[0].metadata),
            (&member.id, &subscription())
        );
        assert!(member.id.starts_with(&format!("{}-", Client::ID)));

        assert_eq!(member.sync(version.min(5)), "mine");
        assert_eq!(member.heartbeat(version.min(4)), None);
        let group = member.describe(version.min(6));
        assert_eq!(
            (&*group.group_state, &*group.protocol_data),
            ("Stable", "range")
        );
        let me = &group.members[0];
        assert_eq!(
            (&*me.client_id, &*me.client_host),
            (Client::ID, "/127.0.0.1")
        );
        assert_eq!(
            (&me.member_metadata, &me.member_assignment),
            (&subscription(), &"mine".into())
        );

        assert_eq!(member.delete_group(version.min(2)), Some(NonEmptyGroup));
        assert_eq!(member.leave(version.min(5)), None);
        assert_eq!(member.leave(version.min(5)), Some(UnknownMemberId));
        assert_eq!(member.state(), "Empty");
        assert_eq!(member.delete_group(version.min(2)), None);
        assert_eq!(member.delete_group(version.min(2)), Some(GroupIdNotFound));
        let group = member.describe(version.min(6));
        let error = (version >= 6).then_some(GroupIdNotFound);
        assert_eq!(
            (&*group.group_state, error_of(group.error_code)),
            ("Dead", error)
        );

        member.session_timeout_ms = 5_999;
        let refused = member.join(version);
        assert_eq!(error_of(refused.error_code), Some(InvalidSessionTimeout));
        assert_eq!(refused.protocol_name, (version < 7).then(|| text("")));
    }
}

#[test]
fn a_second_member_brings_a_rebalance_that_fences_the_old_generation() {
    let broker = start(&[]);
    let mut first = Member::new(&broker, "g").settle();
    let mut second = Member::new(&broker, "g");
    let joining = second.send_join(3);
    first.await_rebalance();
    assert_eq!(first.commit(0, 10), None, "it commits what it gives up");
    assert_eq!(first.join(3).members.len(), 2);
    assert_eq!(second.receive_join(3, joining).members, []);

    assert_eq!(
        (first.heartbeat(4), first.commit(0, 11)),
        (None, Some(RebalanceInProgress))
    );
    assert_eq!(first.describe(5).members[0].member_metadata, "");
    let request = second.sync_request(&[]);
    let syncing = second.client.send(5, &request);
    let request = first.sync_request(&[(&second.id, "theirs")]);
    assert_eq!(first.client.call(5, &request).assignment, "");
    assert_eq!(
        second
            .client
            .receive::<SyncGroupRequest>(5, syncing)
            .assignment,
        "theirs"
    );

    for protocol in [None, Some(text("other"))] {
        let request = first.sync_request(&[]).with_protocol_name(protocol);
        let error = error_of(first.client.call(5, &request).error_code);
        assert_eq!(error, Some(InconsistentGroupProtocol));
    }
    first.generation -= 1;
    assert_eq!(first.heartbeat(4), Some(IllegalGeneration));
    assert_eq!(first.commit(0, 12), Some(IllegalGeneration));
    assert_eq!(first.offsets(), [(0, 10)]);
}

#[test]
fn a_silent_member_is_put_out_with_no_request_to_prompt_it() {
    let broker = start(&[("group.min.session.timeout.ms", "1")]);
    let mut silent = Member::new(&broker, "g");
    silent.session_timeout_ms = 300;
    assert_eq!(silent.join(3).error_code, 0);
    assert_eq!(Member::new(&broker, "g").join(3).members.len(), 1);
    assert_eq!(silent.heartbeat(4), Some(UnknownMemberId));
}

#[test]
fn groups_are_listed_from_every_shard_and_filtered() {
    let broker = start(&[]);
    Member::new(&broker, "live").settle();
    let idle = ["a", "b", "c", "d"];
    for group in idle {
        assert_eq!(Member::new(&broker, group).commit(0, 1), None);
    }
    let (mut client, all) = (broker.client(), ListGroupsRequest::default);
    for version in 0..=5 {
        assert_eq!(
            list(&mut client, version, all()),
            ["a", "b", "c", "d", "live"]
        );
    }
    let in_state = |state| all().with_states_filter(vec![text(state)]);
    assert_eq!(list(&mut client, 4, in_state("EMPTY")), idle);
    let of_type = |kind| in_state("Stable").with_types_filter(vec![text(kind)]);
    assert_eq!(list(&mut client, 5, of_type("Classic")), ["live"]);
    assert!(list(&mut client, 5, of_type("consumer")).is_empty());
}

#[test]
fn the_longest_ids_do_not_break_a_group() {
    let broker = start(&[]);
    let longest = "x".repeat(i16::MAX as usize);
    let mut member = Member::new(&broker, &longest);
    member.instance_id = Some(text(&longest));
    let mut member = member.settle();
    assert_eq!(
        (member.commit(0, 1), member.describe(4).members.len()),
        (None, 1)
    );
    assert_eq!(
        error_of(Member::new(&broker, "").join(3).error_code),
        Some(InvalidGroupId)
    );
}

#[test]
fn delete_groups_says_why_it_refuses_from_version_3() {
    let broker = start(&[]);
    let _member = Member::new(&broker, "busy").settle();
    let mut client = broker.client();
    client.commit("idle", TOPIC, 0, 1);
    let groups = ["busy", "absent", "idle"].map(group_id);
    let reply = client.call(
        3,
        &message!(DeleteGroupsRequest; groups_names: groups.into()),
    );
    let results = reply.results.iter();
    let results = results.map(|it| (error_of(it.error_code), it.error_message.is_some()));
    assert_eq!(
        Vec::from_iter(results),
        [
            (Some(NonEmptyGroup), true),
            (Some(GroupIdNotFound), true),
            (None, false)
        ]
    );
}
