//! A whole cluster in one thread, under faults that a seed decides. `docs/simulator.md` explains it.

mod clients;
mod coordinators;
mod env;
mod faults;
mod message;
mod node;
mod oracle;
mod partition;
mod plan;
mod progress;
mod quorum;
mod records;
mod uplink;
mod world;

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};

use hayase::safety_rule::SafetyRule;
use oracle::{Invariant, Violation};
use plan::{Load, Omission};
use progress::{Progress, Step};
use world::{Report, World};

/// A committed record is lost or contradicted.
const LOSS: &[Invariant] = &[Invariant::Durability, Invariant::Agreement];

fn run(seed: u64, load: Load, omission: Option<Omission>, traced: bool) -> Report {
    SafetyRule::take_out(match omission {
        Some(Omission::TruncationByEpoch) => Some(SafetyRule::TruncationByEpoch),
        Some(Omission::MaximalIsr) => Some(SafetyRule::MaximalIsr),
        Some(Omission::CleanShutdown) => Some(SafetyRule::CleanShutdown),
        _ => None,
    });
    let mut world = World::new(seed, load, omission, traced);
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
fn run_seeds(load: Load, usual_count: u64, test: &str) -> Option<(Progress, u64)> {
    let seeds = chosen_seeds().unwrap_or(0..usual_count);
    let count = seeds.end - seeds.start;
    let (mut progress, mut failed) = (Progress::default(), Vec::new());
    for seed in seeds.clone() {
        let report = run(seed, load, None, count == 1);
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
    if let Some((progress, count)) = run_seeds(Load::Records, 300, "invariants") {
        for step in Step::OF_RECORDS {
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
fn the_coordinators_keep_their_promises_under_faults() {
    if let Some((progress, count)) = run_seeds(Load::Coordinators, 60, "promises") {
        for step in Step::OF_COORDINATORS {
            assert!(progress.count(step) >= count / 4, "too little of {step:?}");
        }
    }
}

#[test]
fn a_seed_replays_exactly() {
    let seeds = (0..10).map(|seed| (seed, Load::Records));
    for (seed, load) in seeds.chain((0..3).map(|seed| (seed, Load::Coordinators))) {
        let first = run(seed, load, None, true);
        assert!(first.trace.len() > 200);
        // Another thread has other keys for its hash maps, and other unseeded generators.
        let again = std::thread::spawn(move || run(seed, load, None, true));
        assert!(again.join().unwrap() == first, "seed {seed}");
        assert_eq!(run(seed, load, None, false).progress, first.progress);
    }
}

/// Some seed must break one of `broken` without the rule, and pass with it.
fn assert_noticed(load: Load, omission: Omission, broken: &[Invariant]) {
    let harms = |violation: Violation| broken.contains(&violation.invariant);
    let breaks = |&seed: &u64| {
        run(seed, load, Some(omission), false)
            .verdict
            .is_err_and(harms)
    };
    let seed = (0..2_000).find(breaks).expect("no seed notices");
    let report = run(seed, load, Some(omission), true);
    println!("seed {seed}: {:?}", report.verdict);
    assert!(report.verdict.is_err_and(harms), "it does not replay");
    assert_eq!(run(seed, load, None, false).verdict, Ok(()));
}

#[test]
fn it_notices_followers_that_do_not_truncate_by_epoch() {
    assert_noticed(Load::Records, Omission::TruncationByEpoch, LOSS);
}

#[test]
fn it_notices_a_high_watermark_that_ignores_the_maximal_isr() {
    assert_noticed(Load::Records, Omission::MaximalIsr, LOSS);
}

#[test]
fn it_notices_a_controller_that_trusts_a_broker_after_a_crash() {
    assert_noticed(Load::Records, Omission::CleanShutdown, LOSS);
}

#[test]
fn it_notices_the_hanging_transaction_of_a_leader_that_does_not_verify() {
    assert_noticed(
        Load::Coordinators,
        Omission::Verification,
        &[Invariant::NoHanging],
    );
}

#[test]
fn it_notices_a_late_marker_that_ends_the_next_transaction() {
    assert_noticed(
        Load::Coordinators,
        Omission::MarkerFencing,
        &[Invariant::Atomicity],
    );
}

#[test]
fn it_notices_coordinators_that_answer_before_their_writes_are_committed() {
    assert_noticed(
        Load::Coordinators,
        Omission::WaitingForReplicas,
        &[Invariant::Offsets],
    );
}

#[test]
fn it_notices_two_owners_under_a_coordinator_that_forgets_the_members() {
    assert_noticed(
        Load::Coordinators,
        Omission::StoredMembership,
        &[Invariant::Ownership],
    );
}
