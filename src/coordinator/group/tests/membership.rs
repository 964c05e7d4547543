//! The classic protocol's rules, one scenario each.

use ErrorCode::*;

use super::*;

fn pair() -> (Rig, [ClassicClient; 2]) {
    let mut rig = Rig::new();
    let members = rig.form([ClassicClient::unjoined(), ClassicClient::unjoined()]);
    (rig, members)
}

fn send_join(rig: &mut Rig, join: ClassicJoin) -> Pending<JoinGroupResponse> {
    rig.send(|reply| GroupRequest::Join(join, reply))
}

fn pending_member(rig: &mut Rig) -> ClassicClient {
    let response = answered(&mut send_join(
        rig,
        ClassicClient::unjoined().join(4, &["range"]),
    ))
    .unwrap();
    assert_eq!(response.error_code, MemberIdRequired.code());
    assert!(response.member_id.starts_with("client-"));
    ClassicClient::unjoined().joined(&response)
}

/// Lets time pass while `members` keep their sessions.
fn heartbeat_for(rig: &mut Rig, ms: i64, members: &[&ClassicClient]) {
    for _ in 0..ms / 1000 {
        for who in members {
            assert!(matches!(
                rig.heartbeat(who),
                Ok(()) | Err(RebalanceInProgress)
            ));
        }
        rig.advance(1000);
    }
}

#[test]
fn newcomers_prolong_the_first_wait_up_to_the_rebalance_timeout() {
    let mut rig = Rig::new();
    let mut first = rig.join(&ClassicClient::unjoined());
    for _ in 0..REBALANCE_MS / DELAY_MS {
        assert!(is_parked(&first));
        rig.join(&ClassicClient::unjoined());
        rig.advance(DELAY_MS);
    }
    let response = answered(&mut first).unwrap();
    assert_eq!((response.generation_id, response.members.len()), (1, 11));
    assert_eq!(response.leader, response.member_id);
}

#[test]
fn an_unused_member_id_holds_up_a_rebalance_until_it_expires_or_leaves() {
    for leaves in [false, true] {
        let (mut rig, [a, b]) = pair();
        let pending = pending_member(&mut rig);
        let (mut join, _other) = (rig.join(&a), rig.join(&b));
        rig.advance(SESSION_MS - 1);
        assert!(is_parked(&join));
        match leaves {
            true => assert_eq!(answered(&mut rig.leave(&pending)), Ok(vec![Ok(())])),
            false => rig.advance(1),
        }
        assert_eq!(answered(&mut join).unwrap().members.len(), 2);
        assert_eq!(answered(&mut rig.join(&pending)), Err(UnknownMemberId));
    }
}

#[test]
fn a_refused_join_leaves_no_group_behind() {
    let mut rig = Rig::new();
    let mut refused = |change: fn(&mut JoinGroupRequest)| {
        let mut join = ClassicClient::unjoined().join(3, &["range"]);
        change(&mut join.request);
        answered(&mut send_join(&mut rig, join)).unwrap_err()
    };
    assert_eq!(
        refused(|r| r.session_timeout_ms = 5_999),
        InvalidSessionTimeout
    );
    assert_eq!(
        refused(|r| r.session_timeout_ms = 1_800_001),
        InvalidSessionTimeout
    );
    assert_eq!(refused(|r| r.protocols.clear()), InconsistentGroupProtocol);
    assert_eq!(
        refused(|r| r.protocol_type = "".into()),
        InconsistentGroupProtocol
    );
    assert_eq!(
        refused(|r| r.member_id = "stranger".into()),
        UnknownMemberId
    );
    assert_eq!(rig.state(), "Dead");
}

#[test]
fn the_protocol_is_the_favourite_among_those_that_all_offer() {
    let mut rig = Rig::new();
    let offers: [&[&str]; 3] = [&["a", "a", "b", "c"], &["c", "b"], &["d", "c", "b"]];
    let mut joins =
        offers.map(|offer| send_join(&mut rig, ClassicClient::unjoined().join(3, offer)));
    let mut outsider = send_join(&mut rig, ClassicClient::unjoined().join(3, &["a", "d"]));
    assert_eq!(answered(&mut outsider), Err(InconsistentGroupProtocol));
    rig.advance(2 * DELAY_MS);
    assert_eq!(
        answered(&mut joins[0]).unwrap().protocol_name,
        Some("c".into())
    );
}

#[test]
fn a_member_that_does_not_rejoin_is_removed_at_the_rebalance_timeout() {
    let (mut rig, [a, b]) = pair();
    let mut join = rig.join(&a);
    heartbeat_for(&mut rig, REBALANCE_MS - 1000, &[&b]);
    assert!(is_parked(&join), "a parked member needs no heartbeats");
    rig.advance(1000);
    assert_eq!(answered(&mut join).unwrap().members.len(), 1);
    assert_eq!(rig.heartbeat(&b), Err(UnknownMemberId));
}

#[test]
fn version_0_takes_the_session_timeout_for_the_rebalance() {
    let mut rig = Rig::new();
    let mut old_join = |who: &ClassicClient, wait_ms| {
        let mut join = who.join(0, &["range"]);
        join.request.rebalance_timeout_ms = -1;
        let pending = send_join(&mut rig, join);
        rig.advance(wait_ms);
        pending
    };
    answered(&mut old_join(&ClassicClient::unjoined(), DELAY_MS)).unwrap();
    assert!(is_parked(&old_join(
        &ClassicClient::unjoined(),
        SESSION_MS - 1
    )));
}

#[test]
fn leaving_in_a_rebalance_completes_it() {
    let (mut rig, [a, b]) = pair();
    let mut join = rig.join(&a);
    rig.leave(&b);
    assert_eq!(answered(&mut join).unwrap().generation_id, 2);
}

#[test]
fn a_follower_that_joins_again_unchanged_causes_no_rebalance() {
    let (mut rig, [_, b]) = pair();
    assert_eq!(answered(&mut rig.join(&b)).unwrap().generation_id, 1);
    assert_eq!(rig.state(), "Stable");
    send_join(&mut rig, b.join(3, &["sticky", "range"]));
    assert_eq!(rig.state(), "PreparingRebalance");
}

#[test]
fn each_phase_gives_heartbeats_and_commits_their_codes() {
    let (mut rig, [a, b]) = pair();
    let mut join = rig.join(&a);
    assert_eq!(rig.heartbeat(&b), Err(RebalanceInProgress));
    assert_eq!(answered(&mut rig.sync(&b, &[])), Err(RebalanceInProgress));
    assert_eq!(rig.commit_and_store(b.commit("t", 0, 1, "")), Ok(()));

    rig.join(&b);
    let next = a.joined(&answered(&mut join).unwrap());
    assert_eq!(rig.heartbeat(&next), Ok(()));
    assert_eq!(
        rig.commit_and_store(next.commit("t", 0, 2, "")),
        Err(RebalanceInProgress)
    );
    assert_eq!(rig.heartbeat(&a), Err(IllegalGeneration));
    assert_eq!(
        rig.commit_and_store(a.commit("t", 0, 2, "")),
        Err(IllegalGeneration)
    );
    assert_eq!(answered(&mut rig.sync(&a, &[])), Err(IllegalGeneration));
}

/// A pair that has joined for generation 2 and has not yet synced.
fn completing() -> (Rig, [ClassicClient; 2]) {
    let (mut rig, members) = pair();
    let joins = members.map(|who| (rig.join(&who), who));
    let members = joins.map(|(mut join, who)| who.joined(&answered(&mut join).unwrap()));
    (rig, members)
}

#[test]
fn nobody_gets_an_assignment_before_it_is_stored() {
    let (mut rig, [a, b]) = completing();
    let mut follower = rig.sync(&b, &[]);
    let mut leader = rig.sync(&a, &[(a.id.clone(), "all".into())]);
    assert!(is_parked(&follower) && is_parked(&leader));
    rig.store();
    assert_eq!(answered(&mut leader).unwrap().assignment, "all");
    assert_eq!(answered(&mut follower).unwrap().assignment, "");
}

#[test]
fn an_assignment_that_cannot_be_stored_starts_another_rebalance() {
    let too_large = Bytes::from(vec![0; MAX_BATCH_BYTES]);
    for (share, error) in [
        (Bytes::new(), NotCoordinator),
        (too_large, UnknownServerError),
    ] {
        let (mut rig, [a, b]) = completing();
        let syncs = [rig.sync(&b, &[]), rig.sync(&a, &[(a.id.clone(), share)])];
        rig.end_writes(Err(KafkaStorageError));
        assert_eq!(
            syncs.map(|mut sync| answered(&mut sync)),
            [Err(error), Err(error)]
        );
        assert_eq!(rig.state(), "PreparingRebalance");
    }
}

#[test]
fn a_leader_that_heartbeats_and_never_assigns_is_removed() {
    let (mut rig, [a, b]) = completing();
    let mut follower = rig.sync(&b, &[]);
    heartbeat_for(&mut rig, REBALANCE_MS, &[&a]);
    assert_eq!(answered(&mut follower), Err(RebalanceInProgress));
    assert_eq!(rig.heartbeat(&a), Err(UnknownMemberId));
}

#[test]
fn sessions_go_by_the_monotonic_clock_and_start_afresh_on_loading() {
    let (mut rig, [a, b]) = pair();
    rig.env.wall_ahead_ms += 100 * SESSION_MS;
    rig.advance(SESSION_MS - 1);
    assert_eq!(rig.state(), "Stable");
    let before = rig.coordinator.describe(&GROUP);
    rig.reload();
    assert_eq!(rig.coordinator.describe(&GROUP), before);
    rig.advance(SESSION_MS - 1);
    assert_eq!(rig.heartbeat(&a), Ok(()));
    rig.advance(1);
    assert_eq!(rig.heartbeat(&b), Err(UnknownMemberId));
    assert_eq!(rig.heartbeat(&a), Err(RebalanceInProgress));
}

#[test]
fn a_restarted_static_leader_keeps_its_assignment_and_fences_its_old_self() {
    for version in [5, 9] {
        let mut rig = Rig::new();
        let [old, other] = rig.form([ClassicClient::instance("one"), ClassicClient::unjoined()]);
        let restart = || ClassicClient::instance("one").join(version, &["range"]);

        let mut failed = send_join(&mut rig, restart());
        rig.end_writes(Err(NotEnoughReplicas));
        assert_eq!(answered(&mut failed), Err(CoordinatorNotAvailable));
        assert_eq!(rig.heartbeat(&old), Ok(()));

        let mut join = send_join(&mut rig, restart());
        rig.store();
        let response = answered(&mut join).unwrap();
        let new = old.joined(&response);
        let expected = match version {
            9 => (&new.id, true, 2),
            _ => (&old.id, false, 0),
        };
        assert_eq!(
            (
                &response.leader,
                response.skip_assignment,
                response.members.len()
            ),
            expected
        );
        for _ in 0..2 {
            let share = answered(&mut rig.sync(&new, &[])).unwrap().assignment;
            assert_eq!(share, old.id.as_bytes());
            assert_eq!(rig.heartbeat(&other), Ok(()));
            assert_eq!(rig.heartbeat(&old), Err(FencedInstanceId));
            assert_eq!(
                rig.commit_and_store(old.commit("t", 0, 1, "")),
                Err(FencedInstanceId)
            );
            rig.reload();
        }
        assert!(
            is_parked(&rig.join(&new)),
            "it still leads, so its join starts a rebalance"
        );
    }
}

#[test]
fn a_static_member_outlasts_a_rebalance_and_can_be_removed_by_its_instance_id() {
    let mut rig = Rig::new();
    let [absent, other] = rig.form([ClassicClient::instance("one"), ClassicClient::unjoined()]);
    let mut join = send_join(&mut rig, other.join(3, &["range", "sticky"]));
    heartbeat_for(&mut rig, REBALANCE_MS, &[&absent]);
    let response = answered(&mut join).unwrap();
    assert_eq!((response.leader, response.members.len()), (other.id, 2));
    assert_eq!(
        answered(&mut rig.leave(&ClassicClient::instance("one"))),
        Ok(vec![Ok(())])
    );
    assert_eq!(
        answered(&mut rig.leave(&ClassicClient::instance("one"))),
        Ok(vec![Err(UnknownMemberId)])
    );
    assert_eq!(rig.member_count(), 1);
}

#[test]
fn a_full_group_refuses_newcomers_and_shrinks_to_a_lowered_limit() {
    let mut rig = Rig::new();
    rig.settings.max_members = 2;
    rig.reload();
    let [_, b] = rig.form([ClassicClient::instance("one"), ClassicClient::unjoined()]);
    assert_eq!(
        answered(&mut rig.join(&ClassicClient::unjoined())),
        Err(GroupMaxSizeReached)
    );
    let mut restarted = rig.join(&ClassicClient::instance("one"));
    rig.store();
    let a = ClassicClient::instance("one").joined(&answered(&mut restarted).unwrap());

    rig.settings.max_members = 1;
    rig.reload();
    let mut first = rig.join(&b);
    assert_eq!(answered(&mut rig.join(&a)), Err(GroupMaxSizeReached));
    assert_eq!(answered(&mut first).unwrap().members.len(), 1);
}

#[test]
fn the_last_to_leave_is_answered_once_a_restart_cannot_bring_it_back() {
    let (mut rig, [a, b]) = pair();
    assert_eq!(answered(&mut rig.leave(&a)), Ok(vec![Ok(())]));
    let mut last = rig.leave(&b);
    assert!(is_parked(&last));
    rig.store();
    assert_eq!(answered(&mut last), Ok(vec![Ok(())]));
    rig.reload();
    assert_eq!(rig.state(), "Empty");
    assert_eq!(rig.form([ClassicClient::unjoined()])[0].generation, 3);
}
