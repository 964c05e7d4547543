//! Bounds, sweeps, the search for a rate, and the commands that read results.

use std::collections::HashMap;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use super::{Bench, TINY, passing};
use crate::support::*;

#[test]
fn a_broken_bound_or_a_missed_rate_fails_the_run() {
    passing(&format!(
        "{TINY} --max-p99 10m --max-latency 10m --min-rate 1"
    ));
    for (bound, words) in [
        ("--max-p99 1us", "produce p99 is"),
        ("--max-p50 1us", "end to end p50 is"),
        ("--min-rate 1M", "records/s are below 1,000,000"),
    ] {
        Bench::start(&format!("{TINY} {bound}"))
            .finish()
            .assert_failed_with(words);
    }
    let run =
        Bench::start("unbatched --producers 1 --rate 100M --warmup 0s --duration 2s").finish();
    run.assert_failed_with("missed its rate of 100,000,000");
    assert_eq!((run.faults(), &run.json["error"]), ([0; 4], &Value::Null));
}

#[test]
fn a_sweep_runs_every_combination() {
    let sweeps = "--sweep topic-config.flush.messages=1,99 --sweep record-size=1KiB,2KiB";
    let run = passing(&format!("{TINY} {sweeps} --html report.html"));
    let of_run = |run: &Value| {
        json!([
            run["settings"]["topic_config"]["flush.messages"],
            run["records_acked"]
        ])
    };
    let runs = Value::from_iter(run.json["runs"].as_array().unwrap().iter().map(of_run));
    assert_eq!(
        runs,
        json!([["1", 100], ["1", 50], ["99", 100], ["99", 50]])
    );
    assert!(
        run.stdout.contains("record-size") && run.stdout.contains('█'),
        "{}",
        run.stdout
    );
    let html = std::fs::read_to_string(run.dir.path().join("report.html")).unwrap();
    assert!(html.contains("<svg") && html.contains("p99 topic-config.flush.messages=99"));
    let compared = output_of(&["compare"], &run.dir.path().join("result.json")).unwrap();
    assert!(
        compared.contains("latency (record-size=2048, topic-config.flush.messages=99)"),
        "{compared}"
    );
}

#[test]
fn the_rate_that_is_found_has_been_confirmed_by_a_longer_run() {
    let broker = Broker::start();
    let load = format!(
        "latency -b {} --partitions 1 --warmup 0s --find-rate",
        broker.address()
    );
    // So few bytes end each run at once, whatever the machine.
    let run = passing(&format!(
        "{load} --duration 20s --max-bytes 20KiB --max-p99 1m"
    ));
    let found = run.count("/highest_rates/0/records_per_sec");
    let runs = run.json["runs"].as_array().unwrap();
    let is_confirmation =
        |it: &&Value| it["settings"]["duration"] == "1m" && it["settings"]["rate"] == found;
    assert_eq!(
        runs.iter().find(is_confirmation).unwrap()["breaches"],
        json!([])
    );
    assert!(run.stdout.contains("The highest rate within the bounds is"));

    let run = Bench::start(&format!(
        "{load} --duration 20s --max-bytes 1KiB --max-p99 1us"
    ))
    .finish();
    run.assert_failed_with("No rate stayed within the bounds");
}

/// The standard output, or the standard error after a failure.
fn output_of(arguments: &[&str], path: &Path) -> Result<String, String> {
    let output = hayase()
        .arg("bench")
        .args(arguments)
        .arg(path)
        .output()
        .unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() {
        Ok(text(output.stdout))
    } else {
        Err(text(output.stderr))
    }
}

/// Six copies of a real result: three at `old`, and three later ones, whose p99 is 20 times higher.
fn results_of_two_commits() -> Vec<Value> {
    let real = passing(&format!("{TINY} --commit old")).json;
    assert_eq!(real["commit"], "old");
    let copy = |index: usize| {
        let (mut run, is_new) = (real.clone(), index >= 3);
        let name = if is_new { "<b>new" } else { "old" };
        (run["label"], run["commit"]) = (name.into(), name.into());
        run["started_at"] = format!("2030-01-0{}T00:00:00Z", index + 1).into();
        run["end_to_end_latency_us"]["p99"] =
            (if is_new { 200_000 } else { 10_000 } + index).into();
        run
    };
    (0..6).map(copy).collect()
}

#[test]
fn a_rise_in_latency_fails_a_comparison_and_shows_in_the_history() {
    let (runs, dir) = (results_of_two_commits(), tempfile::tempdir().unwrap());
    std::fs::create_dir(dir.path().join("below")).unwrap();
    let file = dir.path().join("below/all.json");
    std::fs::write(&file, json!({"runs": runs}).to_string()).unwrap();
    std::fs::write(dir.path().join("other.json"), "{}").unwrap();

    output_of(
        &["compare", "--fail-on-loss=10", "--fail-on-cost=10"],
        &file,
    )
    .unwrap();
    let refusal = output_of(&["compare", "--fail-on-latency=100"], &file).unwrap_err();
    assert!(
        refusal.contains("the end to end p99 of latency on <b>new is at least"),
        "{refusal}"
    );

    let json_of = |command, path| {
        serde_json::from_str::<Value>(&output_of(&[command, "--format=json"], path).unwrap())
            .unwrap()
    };
    let (compared, history) = (json_of("compare", &file), json_of("history", dir.path()));
    let p99 = &compared["rows"][1]["latencies"][1]["ms"]["p99"];
    assert!(
        (19.9..20.1).contains(&p99["interval"][0].as_f64().unwrap()),
        "{p99}"
    );
    let entries = history["entries"].as_array().unwrap();
    assert_eq!(
        Value::from_iter(entries.iter().map(|it| json!([it["commit"], it["runs"]]))),
        json!([["old", 3], ["<b>new", 3]])
    );
    assert!(history["remarks"].to_string().contains("other.json"));

    for (command, path, chart) in [
        ("compare", &*file, "class=\"bars\""),
        ("history", dir.path(), "<svg"),
    ] {
        let html = output_of(&[command, "--format=html"], path).unwrap();
        assert!(
            html.contains(chart) && html.contains("&lt;b&gt;new") && !html.contains("<b>new"),
            "{html}"
        );
    }
}

#[test]
fn the_github_action_writes_the_table_to_the_summary() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join(".github/actions/bench");
    let action: Value =
        serde_norway::from_slice(&std::fs::read(folder.join("action.yml")).unwrap()).unwrap();
    let dir = tempfile::tempdir().unwrap();
    let (binary, summary) = (env!("CARGO_BIN_EXE_hayase"), dir.path().join("summary"));
    let given = HashMap::from([
        ("base-binary", binary),
        ("head-binary", binary),
        ("base-args", "--partitions 1 --rate 20"),
        ("head-args", "--partitions 1\n--rate 20"),
        ("workloads", "latency"),
        ("rounds", "2"),
        ("duration", "2s"),
        ("fail-on-loss", "99"),
        ("fail-on-latency", "99999999"),
    ]);
    let (step, mut bash) = (
        &action["runs"]["steps"][0],
        without_settings(Command::new("bash")),
    );
    for (variable, expression) in step["env"].as_object().unwrap() {
        let input = expression
            .as_str()
            .unwrap()
            .trim_start_matches("${{ inputs.")
            .trim_end_matches(" }}");
        let default = action["inputs"][input]["default"].as_str().unwrap();
        bash.env(variable, given.get(input).unwrap_or(&default));
    }
    bash.envs([
        ("GITHUB_ACTION_PATH", &*folder),
        ("GITHUB_STEP_SUMMARY", &summary),
        ("CARGO_TARGET_DIR", dir.path()),
    ]);
    let output = bash
        .args(["-ec", step["run"].as_str().unwrap()])
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
    let summary = std::fs::read_to_string(summary).unwrap();
    assert!(
        summary.contains("| latency | new") && summary.contains("Passed"),
        "{summary}"
    );
}
