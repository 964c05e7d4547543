//! The metrics of the journal, compaction and the scrub.

use std::fs::OpenOptions;
use std::os::unix::fs::FileExt;

use super::*;

#[test]
fn small_writes_go_through_the_journal_and_large_ones_are_synced_singly() {
    let broker = Broker::start_with(&[HTTP]);
    let (http, mut client, small) = (Http::of(&broker), broker.client(), batch(&["a"]));
    client.create_topic("t", 1);
    assert_eq!(http.scrape().sum("hayase_journal_used_ratio"), Some(0.0));
    wait_until("the journal's first file", || {
        client.append("t", 0, small.clone());
        http.scrape().sum("hayase_journal_appends_total") > Some(0.0)
    });
    let before = http.scrape();
    (0..10).for_each(|_| _ = client.append("t", 0, small.clone()));
    (0..3).for_each(|_| _ = client.append("t", 0, batch(&[vec![7; 300_000]])));
    let after = http.scrape();
    let growth = |series| after.sum(series).unwrap() - before.sum(series).unwrap();
    for (series, expected) in [
        ("hayase_journal_appends_total", 10),
        ("hayase_journal_bytes_total", 10 * small.len()),
        ("hayase_journal_overflows_total", 0),
        (r#"hayase_sync_duration_seconds_count{file="journal"}"#, 10),
        (r#"hayase_sync_duration_seconds_count{file="log"}"#, 3),
    ] {
        assert_eq!(growth(series), expected as f64, "{series}");
    }
    assert!(growth(r#"hayase_sync_duration_seconds_sum{file="journal"}"#) > 0.0);
    assert_eq!(after.sum("hayase_journal_used_ratio"), Some(1.0 / 16.0));
}

/// Writes one key `count` times, in batches of which two fit a segment. Gives the size of one.
fn fill(client: &mut Client, topic: &str, count: usize) -> f64 {
    let settings = [
        ("cleanup.policy", "compact"),
        ("segment.bytes", "1048576"),
        ("min.compaction.lag.ms", "9000000"),
    ];
    client.create_topic_with(topic, 1, &settings);
    let large = keyed_batch(&[("key", Some(&"x".repeat(500_000)))]);
    (0..count).for_each(|_| _ = client.append(topic, 0, large.clone()));
    large.len() as f64
}

#[test]
fn compaction_shows_what_it_has_done_and_what_is_left() {
    let broker = Broker::start_with(&[
        HTTP,
        ("log.cleaner.backoff.ms", "20"),
        ("log.scrub.bytes.per.second", "0"),
    ]);
    let (http, mut client) = (Http::of(&broker), broker.client());
    let size = fill(&mut client, "t", 5);
    http.wait_for_sum("hayase_compaction_dirty_bytes", 4.0 * size);
    client.set_topic_config("t", "min.compaction.lag.ms", None);
    http.wait_for_sum("hayase_compactions_total", 1.0);
    let metrics = http.scrape();
    for (series, expected) in [
        ("hayase_compaction_input_bytes_total", 4.0 * size),
        ("hayase_compaction_output_bytes_total", size),
        ("hayase_compaction_dirty_bytes", 0.0),
        ("hayase_compaction_errors_total", 0.0),
        ("hayase_scrub_completed_time_seconds", 0.0),
    ] {
        assert_eq!(metrics.sum(series), Some(expected), "{series}");
    }

    fill(&mut client, "damaged", 3);
    let path = broker.data_dir().join(format!("damaged-0/{:020}.log", 0));
    wait_until("the segment to be written", || {
        path.metadata().unwrap().len() as f64 == 2.0 * size
    });
    OpenOptions::new()
        .write(true)
        .open(path)
        .unwrap()
        .write_all_at(b"?", 1000)
        .unwrap();
    client.set_topic_config("damaged", "min.compaction.lag.ms", None);
    wait_until("an error", || {
        http.scrape().sum("hayase_compaction_errors_total") > Some(0.0)
    });
}

#[test]
fn each_pass_of_the_scrub_verifies_all_bytes() {
    let mut broker = Broker::start_with(&[HTTP]);
    let (mut client, records) = (broker.client(), batch(&["a"; 100]));
    client.create_topic("t", 3);
    (0..3).for_each(|partition| _ = client.append("t", partition, records.clone()));
    broker.set("log.scrub.interval.ms", 200);
    let restarted = now_ms() as f64 / 1e3;
    broker.restart();
    let http = Http::of(&broker);
    let metrics = wait_for("a scrape between two passes", || {
        let metrics = http.scrape();
        let passes = metrics
            .sum("hayase_scrub_passes_total")
            .filter(|it| *it > 0.0)?;
        let expected = passes * 3.0 * records.len() as f64;
        (metrics.sum("hayase_scrub_bytes_total") == Some(expected)).then_some(metrics)
    });
    let completed = metrics.sum("hayase_scrub_completed_time_seconds").unwrap();
    assert!((restarted..=now_ms() as f64 / 1e3).contains(&completed));
}
