//! A whole cluster in one thread, under faults that a seed decides. `docs/simulator.md` explains it.

mod clients;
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

use oracle::{Invariant, Violation};
use plan::Omission;
use progress::{Progress, Step};
use world::{Report, World};

const USUAL_SEEDS: Range<u64> = 0..300;

fn run(seed: u64, omission: Option<Omission>, traced: bool) -> Report {
    let mut world = World::new(seed, omission, traced);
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

#[test]
fn the_invariants_hold_under_faults() {
    let seeds = chosen_seeds().unwrap_or(USUAL_SEEDS);
    let count = seeds.end - seeds.start;
    let (mut progress, mut failed) = (Progress::default(), Vec::new());
    for seed in seeds.clone() {
        let report = run(seed, None, count == 1);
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
        "{} of {count} seeds failed. For a trace: HAYASE_SEEDS={} cargo test --test simulator invariants",
        failed.len(),
        failed[0]
    );
    if count >= USUAL_SEEDS.end {
        for step in Step::ALL {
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
fn a_seed_replays_exactly() {
    for seed in 0..10 {
        let first = run(seed, None, true);
        assert!(first.trace.len() > 200);
        // Another thread has other keys for its hash maps, and other unseeded generators.
        let again = std::thread::spawn(move || run(seed, None, true));
        assert!(again.join().unwrap() == first, "seed {seed}");
        assert_eq!(run(seed, None, false).progress, first.progress);
    }
}

/// Some seed must lose or contradict a committed record without the rule, and pass with it.
fn assert_noticed(omission: Omission) {
    let harms = |violation: Violation| {
        use Invariant::{Agreement, Durability};
        matches!(violation.invariant, Durability | Agreement)
    };
    let breaks = |&seed: &u64| run(seed, Some(omission), false).verdict.is_err_and(harms);
    let seed = (0..2_000).find(breaks).expect("no seed notices");
    let report = run(seed, Some(omission), true);
    println!("seed {seed}: {:?}", report.verdict);
    assert!(report.verdict.is_err_and(harms), "it does not replay");
    assert_eq!(run(seed, None, false).verdict, Ok(()));
}

#[test]
fn it_notices_followers_that_do_not_truncate_by_epoch() {
    assert_noticed(Omission::TruncationByEpoch);
}

#[test]
fn it_notices_a_high_watermark_that_ignores_the_maximal_isr() {
    assert_noticed(Omission::MaximalIsr);
}

#[test]
fn it_notices_a_controller_that_trusts_a_broker_after_a_crash() {
    assert_noticed(Omission::CleanShutdown);
}
