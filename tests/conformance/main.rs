//! Runs one script of raw requests against Apache Kafka and against Hayase, and compares the replies.
//!
//!     HAYASE_TEST_KAFKA=127.0.0.1:9092 cargo test --test conformance
//!
//! Kafka must be one node as `ci/kafka serve` starts it, with the settings in `script::start_broker`. It
//! may have been used before. Set `HAYASE_TEST_TRANSCRIPTS` to a directory to keep what both said.

mod differences;
mod script;
#[path = "../support/mod.rs"]
mod support;

use std::collections::BTreeSet;
use std::path::Path;
use std::{env, fs, thread};

use differences::ALLOWED;
use script::Transcript;

#[test]
fn replies_agree_with_kafka() {
    let address = env::var("HAYASE_TEST_KAFKA").expect("HAYASE_TEST_KAFKA is Kafka's IP:PORT");
    let address = address
        .parse()
        .expect("HAYASE_TEST_KAFKA is Kafka's IP:PORT");
    let broker = script::start_broker();
    let (kafka, ours) = thread::scope(|scope| {
        let kafka = scope.spawn(|| script::run(address));
        let ours = script::run(broker.address());
        (kafka.join().unwrap(), ours)
    });
    if let Some(directory) = env::var_os("HAYASE_TEST_TRANSCRIPTS") {
        save(&kafka, &Path::new(&directory).join("kafka.txt"));
        save(&ours, &Path::new(&directory).join("hayase.txt"));
    }

    let mut faults = Vec::new();
    for (who, transcript) in [("Kafka", &kafka), ("Hayase", &ours)] {
        let stopped = transcript.stopped.iter();
        faults.extend(stopped.map(|scene| format!("{scene} could not finish against {who}")));
    }
    let mut unused: BTreeSet<_> = ALLOWED.iter().flat_map(|entry| entry.lines).collect();
    let keys: BTreeSet<_> = kafka.facts.keys().chain(ours.facts.keys()).collect();
    for key in &keys {
        let [theirs, ours] = [&kafka, &ours].map(|t| t.facts.get(*key).map_or("absent", |v| v));
        if theirs == ours {
            continue;
        }
        let line = format!("{key}: {theirs} -> {ours}");
        let patterns = ALLOWED.iter().flat_map(|entry| entry.lines);
        let mut allowing = patterns
            .filter(|pattern| matches(pattern, &line))
            .peekable();
        if allowing.peek().is_none() {
            faults.push(line.clone());
        }
        allowing.for_each(|pattern| _ = unused.remove(pattern));
    }
    for entry in ALLOWED {
        let stale = entry
            .lines
            .iter()
            .filter(|pattern| unused.contains(pattern));
        faults.extend(stale.map(|line| format!("no longer differs: {line} ({})", entry.why)));
    }
    println!(
        "compared {} fields in the replies to {} requests",
        keys.len(),
        kafka.requests
    );
    assert!(faults.is_empty(), "Kafka -> Hayase:\n{}", faults.join("\n"));
}

fn save(transcript: &Transcript, path: &Path) {
    let lines = transcript
        .facts
        .iter()
        .map(|(key, value)| format!("{key}: {value}\n"));
    fs::write(path, lines.collect::<String>()).unwrap();
}

/// `*` in the pattern stands for any text.
fn matches(pattern: &str, line: &str) -> bool {
    match pattern.split_once('*') {
        None => pattern == line,
        Some((head, tail)) => line.strip_prefix(head).is_some_and(|rest| {
            (0..=rest.len()).any(|skip| rest.get(skip..).is_some_and(|rest| matches(tail, rest)))
        }),
    }
}
