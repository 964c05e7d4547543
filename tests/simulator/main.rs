//! A whole cluster in one thread, under faults that a seed decides. `docs/simulator.md` explains it.

mod broker;
mod clocks;
mod consumer;
mod coordinators;
mod damage;
mod directories;
mod executor;
mod faults;
mod message;
mod node;
mod oracle;
mod plan;
mod producer;
mod product_log;
mod progress;
mod quorum;
mod records;
mod sim;
mod tiering;
mod world;

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};

use hayase::safety_rule::SafetyRule;
use oracle::{Invariant, Violation};
use plan::{Load, Scenario};
use progress::{Progress, Step};
use world::{Report, World};

fn run(seed: u64, scenario: Scenario, without: Option<SafetyRule>, traced: bool) -> Report {
    SafetyRule::take_out(without);
    let _log = traced.then(product_log::capture);
    let mut world = World::new(seed, scenario, traced);
    let verdict = catch_unwind(AssertUnwindSafe(|| world.run())).unwrap_or_else(|_| {
        Err(Violation {
            invariant: Invariant::NoPanic,
            detail: "see its message above".into(),
        })
    });
    world.into_report(verdict)
}

/// `HAYASE_SEEDS` is a seed, or a range such as `0..100000`.
fn chosen_seeds() -> Option<Range<u64>> {
    let text = std::env::var("HAYASE_SEEDS").ok()?;
    let number = |text: &str| text.parse().expect("HAYASE_SEEDS is N or N..M");
    let seeds: Range<u64> = match text.split_once("..") {
        Some((start, end)) => number(start)..number(end),
        None => number(&text)..number(&text) + 1,
    };
    assert!(!seeds.is_empty(), "HAYASE_SEEDS={text} names no seed");
    Some(seeds)
}

/// Gives the runs' progress and their number, unless they were fewer than usual.
fn run_seeds(scenario: Scenario, usual_count: u64, test: &str) -> Option<(Progress, u64)> {
    let seeds = chosen_seeds().unwrap_or(0..usual_count);
    let count = seeds.end - seeds.start;
    let (mut progress, mut failed) = (Progress::default(), Vec::new());
    for seed in seeds.clone() {
        let report = run(seed, scenario, None, count == 1);
        report.trace.iter().for_each(|line| println!("{line}"));
        progress += report.progress;
        if let Err(Violation { invariant, detail }) = report.verdict {
            println!("seed {seed} breaks {invariant:?}: {detail}");
            failed.push(seed);
        }
    }
    println!("seeds {seeds:?}:\n{progress}");
    assert!(
        failed.is_empty(),
        "{} of {count} seeds failed. For a trace: HAYASE_SEEDS={} cargo test --test simulator {test}",
        failed.len(),
        failed[0]
    );
    (count >= usual_count).then_some((progress, count))
}

#[test]
fn the_invariants_hold_under_faults() {
    if let Some((progress, count)) = run_seeds(Scenario::of(Load::Records), 300, "invariants") {
        for &step in Step::OF_RECORDS {
            let least = match step {
                Step::Acknowledged | Step::Consumed => 20 * count,
                Step::Election | Step::IsrShrunk | Step::IsrGrown => count,
                Step::Truncation => count / 4,
                _ => count / 50,
            };
            assert!(progress.count(step) >= least, "too little of {step:?}");
        }
    }
}

#[test]
fn one_of_several_directories_can_fail() {
    let scenario = Scenario {
        has_directories: true,
        ..Scenario::of(Load::Records)
    };
    if let Some((progress, count)) = run_seeds(scenario, 150, "directories") {
        for &step in Step::OF_DIRECTORIES {
            assert!(progress.count(step) >= count / 5, "too little of {step:?}");
        }
    }
}

#[test]
fn replicas_move_between_shards_under_faults() {
    for (load, has_directories, usual_count) in [
        (Load::Records, false, 16),
        (Load::Records, true, 4),
        (Load::Coordinators, false, 2),
        (Load::Queue, false, 1),
    ] {
        let scenario = Scenario {
            has_directories,
            has_shard_moves: true,
            ..Scenario::of(load)
        };
        println!("{load:?}, with several directories: {has_directories}");
        if let Some((progress, count)) = run_seeds(scenario, usual_count, "between_shards") {
            assert!(progress.count(Step::MovedToShard) >= count);
            for &step in Step::OF_SHARDS {
                assert!(progress.count(step) >= count / 16, "too little of {step:?}");
            }
        }
    }
}

#[test]
fn automatic_rebalancing_and_drains_lose_nothing() {
    let scenario = Scenario {
        is_rebalancing: true,
        ..Scenario::of(Load::Records)
    };
    if let Some((progress, count)) = run_seeds(scenario, 20, "rebalancing") {
        for &step in Step::OF_REBALANCING {
            assert!(progress.count(step) >= count / 5, "too little of {step:?}");
        }
    }
}

#[test]
fn the_coordinators_keep_their_promises_under_faults() {
    if let Some((progress, count)) = run_seeds(Scenario::of(Load::Coordinators), 60, "promises") {
        for &step in Step::OF_COORDINATORS {
            assert!(progress.count(step) >= count / 4, "too little of {step:?}");
        }
    }
}

#[test]
fn a_share_group_gets_every_record_until_it_is_settled() {
    if let Some((progress, count)) = run_seeds(Scenario::of(Load::Queue), 40, "share_group") {
        for &step in Step::OF_QUEUES {
            assert!(progress.count(step) >= count, "too little of {step:?}");
        }
    }
}

fn run_tiered(load: Load, usual_count: u64, test: &str, rare: &[Step]) {
    let scenario = Scenario {
        is_tiered: true,
        ..Scenario::of(load)
    };
    if let Some((progress, count)) = run_seeds(scenario, usual_count, test) {
        for &step in Step::OF_TIERING.iter().filter(|it| !rare.contains(it)) {
            assert!(progress.count(step) >= count / 2, "too little of {step:?}");
        }
    }
}

#[test]
fn tiered_records_outlast_the_faults_of_the_store() {
    let rare = [Step::RemoteAbortRead];
    run_tiered(Load::Records, 20, "tiered_records", &rare);
}

#[test]
fn tiered_transactions_stay_atomic() {
    let rare = [Step::RemoteStartMoved, Step::RestartFromRemote];
    run_tiered(Load::Coordinators, 4, "tiered_transactions", &rare);
}

#[test]
fn a_seed_replays_exactly() {
    let seeds = (0..10).map(|seed| (seed, Load::Records));
    for (seed, load) in seeds.chain((0..3).map(|seed| (seed, Load::Coordinators))) {
        let scenario = Scenario {
            is_tiered: (seed, load) == (9, Load::Records),
            ..Scenario::of(load)
        };
        // Some warnings are logged at most once in a real second.
        let traced = move || {
            let mut report = run(seed, scenario, None, true);
            report.trace.retain(|line| !line.starts_with("       log "));
            report
        };
        let first = traced();
        assert!(first.trace.len() > 200);
        // Another thread has other keys for its hash maps, and other unseeded generators.
        let again = std::thread::spawn(traced);
        assert!(again.join().unwrap() == first, "seed {seed}");
        assert_eq!(run(seed, scenario, None, false).progress, first.progress);
    }
}

/// The last seed that showed the need for a rule. It saves the search, for as long as it still does.
fn known_seed(rule: SafetyRule) -> Option<u64> {
    Some(match rule {
        SafetyRule::RefetchAboveHighWatermark => 3108,
        SafetyRule::JournalAfterFsync => 492,
        SafetyRule::SyncedOffsets => 186,
        SafetyRule::EpochCheckOnOpen => 176,
        SafetyRule::MarkerFencing => 159,
        SafetyRule::NoRetentionByStaleLeader => 77,
        SafetyRule::RejectedFirstBatch => 73,
        SafetyRule::TransactionVerification => 58,
        SafetyRule::ReportBeforeReplacing => 54,
        SafetyRule::ShareLeaderFencing => 48,
        SafetyRule::CoordinatorsWaitForReplicas => 44,
        SafetyRule::RejectionsByPartition => 40,
        SafetyRule::FlushBeforeReuse => 37,
        SafetyRule::VerifiedCatchUp => 32,
        SafetyRule::JournalMarkers => 31,
        SafetyRule::RecordedHomes => 30,
        SafetyRule::SweepOnlyObsolete => 25,
        SafetyRule::RemoteProducerState => 10,
        _ => return None,
    })
}

/// Some seed must break one of `broken` without the rule, and pass with it.
fn assert_noticed(load: Load, rule: SafetyRule, broken: &[Invariant]) {
    let scenario = Scenario {
        focus: Some(rule),
        has_directories: matches!(
            rule,
            SafetyRule::RecordedHomes | SafetyRule::PeerBeforeRebuilding
        ),
        is_tiered: matches!(
            rule,
            SafetyRule::UploadBeforeDelete
                | SafetyRule::UploadOnlyStable
                | SafetyRule::VerifiedUploads
                | SafetyRule::SweepOnlyObsolete
                | SafetyRule::RemoteProducerState
        ),
        has_shard_moves: rule == SafetyRule::RequestsWaitForMove,
        ..Scenario::of(load)
    };
    let run = |seed, without, traced| run(seed, scenario, without, traced).verdict;
    let harms = |violation: Violation| broken.contains(&violation.invariant);
    let breaks = |&seed: &u64| run(seed, Some(rule), false).is_err_and(harms);
    let known = known_seed(rule);
    let seed = (known.into_iter().chain(0..5_000).find(breaks)).expect("no seed notices");
    let verdict = run(seed, Some(rule), true);
    println!("{rule:?}, seed {seed}: {verdict:?}");
    assert!(verdict.is_err_and(harms), "it does not replay");
    assert_eq!(run(seed, None, false), Ok(()));
}

/// One test for each [`SafetyRule`].
macro_rules! without_rule {
    ($($test:ident: $rule:ident, $load:ident => $($broken:ident)|+;)*) => {
        mod notices {
            use super::*;

            $(#[test]
            fn $test() {
                assert_noticed(Load::$load, SafetyRule::$rule, &[$(Invariant::$broken),+]);
            })*

            /// Does not compile if a rule has no test.
            const _: fn(SafetyRule) = |rule| match rule {
                $(SafetyRule::$rule)|* => {}
            };
        }
    };
}

without_rule! {
    followers_that_do_not_truncate_by_epoch: TruncationByEpoch, Records => Durability | Agreement;
    a_high_watermark_that_ignores_the_maximal_isr: MaximalIsr, Records => Durability | Agreement;
    a_controller_that_trusts_a_broker_after_a_crash: CleanShutdown, Records => Durability | Agreement;

    lost_segments_that_pass_for_retention: RecordedLogStart, Records => Retention;
    a_lost_folder_that_passes_for_an_empty_log: LostFolderReport, Records => Durability;
    lost_records_that_pass_for_a_torn_write: SyncedOffsets, Records => Durability;
    a_log_that_opens_with_a_false_epoch: EpochCheckOnOpen, Records => Durability | Agreement | Liveness;
    damage_that_is_copied_to_a_follower: VerifiedCatchUp, Records => Durability | Agreement | Storage | Retention;
    the_last_good_copy_being_replaced: LeaderCheckBeforeReplacing, Records => Liveness;
    an_emptied_replica_that_joins_the_isr: ReportBeforeReplacing, Records => Durability;
    expiry_by_a_wrong_clock: TrustedTime, Records => Retention;
    followers_that_apply_retention: RetentionByLeader, Records => Retention;
    a_stale_leader_that_applies_retention: NoRetentionByStaleLeader, Records => Retention;
    a_follower_that_misses_tombstones: MissedDeletes, Records => Compaction;
    uncommitted_records_in_a_compaction_gap: RefetchAboveHighWatermark, Records => Durability | Agreement;

    an_outdated_copy_in_a_directory_that_returns: RecordedHomes, Records => Durability | Agreement;
    the_last_copy_being_rebuilt_from_nothing: PeerBeforeRebuilding, Records => Durability | Agreement;

    requests_that_reach_a_replica_in_the_middle_of_its_move: RequestsWaitForMove, Records => Availability;

    a_journaled_write_that_overtakes_an_fsync: JournalAfterFsync, Records => Durability | Storage;
    a_journal_that_is_reused_too_early: FlushBeforeReuse, Records => Durability | Storage;
    a_replay_of_records_from_before_a_truncation: JournalMarkers, Records => Durability | Agreement | Storage;

    a_duplicate_by_sequence_numbers_alone: RetryChecksum, Records => Idempotence;
    a_duplicate_that_is_not_verified: RetryVerification, Records => Idempotence;
    a_producer_that_stalls_on_an_old_retry: OldRetries, Records => Liveness;
    a_batch_that_overtakes_a_rejected_one: RejectedFirstBatch, Records => Order;
    a_batch_that_overtakes_one_at_another_broker: FirstBatchElsewhere, Records => Order;
    a_rejection_that_affects_another_partition: RejectionsByPartition, Records => Order | Liveness;
    producers_that_are_locked_out_at_the_limit: ProducerEviction, Records => Liveness;

    the_hanging_transaction_of_a_leader_that_does_not_verify: TransactionVerification, Coordinators => NoHanging;
    a_late_marker_that_ends_the_next_transaction: MarkerFencing, Coordinators => Atomicity;
    coordinators_that_answer_before_their_writes_are_committed: CoordinatorsWaitForReplicas, Coordinators => Offsets;
    two_owners_under_a_coordinator_that_forgets_the_members: StoredMembership, Coordinators => Ownership;

    acknowledgements_that_are_answered_before_they_are_stored: StoredAcknowledgements, Queue => Queue;
    a_replaced_leader_that_goes_on_delivering: ShareLeaderFencing, Queue => Queue;

    a_segment_that_is_deleted_before_its_upload: UploadBeforeDelete, Records => Retention;
    the_upload_of_an_open_transaction: UploadOnlyStable, Coordinators => Atomicity | Tiering;
    an_upload_that_is_not_read_back: VerifiedUploads, Records => Tiering;
    the_removal_of_an_upload_that_is_then_recorded: SweepOnlyObsolete, Records => Tiering;
    a_new_replica_that_does_not_know_the_producers: RemoteProducerState, Records => Order;
}
