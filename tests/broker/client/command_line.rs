//! `hayase topic`, `group`, `produce`, `consume` and `completions`, run as a user runs them.

use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};

use hayase::client::TopicPartition;
use serde_json::{Value, json};

use super::{create, start, write_numbers};
use crate::support::{Running, Shell, batch, hayase, wait_for, wait_until};

#[test]
fn a_topic_from_creation_to_deletion() {
    let (_broker, address) = start();
    let shell = Shell(address);
    assert_eq!(
        shell.ok("topic create orders -p 2 -c retention.ms=90000000"),
        "Created topic orders.\n"
    );
    shell.fails("topic create orders", 1, "already exists");
    assert_eq!(
        shell.json("topic create orders --if-not-exists")["created"],
        false
    );
    assert_eq!(
        shell.ok("topic list"),
        "TOPIC   PARTITIONS  REPLICAS  SIZE\norders  2           1         0 B\n"
    );
    shell.run("produce orders -p 1", b"a\nb\n", 0);
    let described = shell.json("topic describe orders");
    assert_eq!(described["config"], json!({ "retention.ms": "90000000" }));
    assert_eq!(described["partitions"][1]["end_offset"], 2);
    assert!(
        shell
            .ok("topic describe orders --all")
            .contains("cleanup.policy")
    );

    shell.ok("topic alter orders -p 3 -c segment.ms=70000 --unset retention.ms");
    let described = shell.json("topic describe orders");
    assert_eq!(described["config"], json!({ "segment.ms": "70000" }));
    assert_eq!(described["partitions"].as_array().unwrap().len(), 3);
    shell.fails("topic alter orders -p 1", 1, "invalid partitions");
    shell.fails("topic alter orders -c retention.ms=soon", 1, "retention.ms");

    shell.fails(
        "topic delete missing orders",
        1,
        "topic missing: unknown topic",
    );
    assert_eq!(shell.json("topic list"), json!([]));
    shell.fails("topic describe orders", 1, "unknown topic");
}

#[test]
fn lines_go_in_and_come_out_from_any_position() {
    let (_broker, address) = start();
    let shell = Shell(address);
    shell.run("produce words -z zstd", b"one\n\nthree\r\nlast", 0);
    for (options, expected) in [
        ("-e", "one\n\nthree\nlast\n"),
        ("-n 1", "one\n"),
        ("-n 0", ""),
        ("-e -p 0 --from 3", "last\n"),
        ("-n 1 --from 1h", "one\n"),
        ("-e --from 2999-01-01T00:00:00Z", ""),
        ("-e --from end", ""),
    ] {
        assert_eq!(
            shell.ok(&format!("consume words {options}")),
            expected,
            "{options}"
        );
    }
    shell.fails("consume words --from 5", 1, "offset out of range");
    shell.fails("consume words -e --from 5", 1, "offset out of range");
    shell.fails("consume words --from 15M", 2, "m for minutes, or months");
    shell.fails("consume words --timeout 15M", 2, "m for minutes, or months");
    shell.fails("consume words -p 1", 1, "no such partition");
    shell.fails("consume missing", 1, "unknown topic");
}

#[test]
fn a_file_from_windows_gives_the_same_records_and_json_keeps_a_carriage_return() {
    let (_broker, address) = start();
    let shell = Shell(address);
    let lines = "\u{feff}alice:zürich\r\nbob:\r\nin:si\rde\r\r\n";
    shell.run("produce t -K : --empty-is-null", lines.as_bytes(), 0);
    let records = shell.ok("consume t -e --json");
    shell.run("produce copy --json", records.as_bytes(), 0);
    assert_eq!(
        shell.ok("consume copy -e --format %k=%v,%V"),
        "alice=zürich,7\nbob=,-1\nin=si\rde\r,6\n"
    );
}

#[test]
fn produce_fits_its_batches_to_the_topic() {
    let (_broker, address) = start();
    let shell = Shell(address);
    shell.ok("topic create small -p 1 -c max.message.bytes=2000");
    let lines = String::from_iter((0..5000).map(|number| format!("line {number}\n")));
    shell.run("produce small --linger 1s", lines.as_bytes(), 0);
    assert_eq!(shell.ok("consume small -e"), lines);
}

#[test]
fn keys_headers_nulls_and_binary_values() {
    let (_broker, address) = start();
    let shell = Shell(address);
    shell.run(
        "produce t -K :: -H from=a=b --empty-is-null",
        b"k::v::w\ngone::\nraw::\xff\n",
        0,
    );
    assert_eq!(shell.ok("consume t -n 2 -K ="), "k=v::w\ngone=\n");
    let records: Vec<Value> = shell
        .ok("consume t -e --json")
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect();
    assert_eq!(
        records[0]["headers"],
        json!([{ "name": "from", "value": "a=b" }])
    );
    assert_eq!(
        (&records[1]["key"], records[1].get("value")),
        (&json!("gone"), Some(&Value::Null))
    );
    assert_eq!(
        (&records[2]["value_base64"], &records[2]["offset"]),
        (&json!("/w=="), &json!(2))
    );

    let errors = shell.run("produce t -K :", b"a:1\nplain\nb:2\n", 1);
    assert_eq!(
        errors,
        "error: line 2 has no key separator (lines acknowledged: 1)\n"
    );
    let errors = shell.run("produce t", &vec![b'x'; 2 << 20], 1);
    assert!(
        errors.contains("line 1: t-0: message too large"),
        "{errors}"
    );
}

#[test]
fn a_group_resumes_shows_its_lag_and_is_reset_only_on_request() {
    let (_broker, address) = start();
    write_numbers(&address, "t", 1, 0..5);
    let shell = Shell(address);
    assert_eq!(shell.ok("consume t -g g -n 2"), "0\n1\n");
    assert_eq!(
        shell.json("group list"),
        json!([{ "id": "g", "state": "Empty", "members": 0, "type": "consumer", "protocol": "classic", "lag": 3, "known_lag": 3 }])
    );
    let described = shell.ok("group describe g");
    assert!(
        described
            .ends_with("COMMITTED  END  LAG  OWNER\nt      0          2          5    3    -\n"),
        "{described}"
    );
    assert_eq!(shell.ok("consume t -g g -e"), "2\n3\n4\n");

    assert!(
        shell
            .ok("group reset g --to 1")
            .contains("t      0          5        1\n\nNothing was changed")
    );
    assert_eq!(shell.json("group describe g")["lag"], 0);
    assert_eq!(
        shell.json("group reset g --to 99")["partitions"][0]["new_offset"],
        5
    );
    shell.ok("group reset g --to 4 --execute");
    assert_eq!(shell.ok("consume t -g g -e"), "4\n");
    shell.fails("group reset other --to start", 1, "name a topic");

    assert_eq!(shell.ok("group delete g"), "Deleted group g.\n");
    shell.fails("group describe g", 1, "not found");
}

#[test]
fn a_reset_says_when_it_misses_its_target_and_refuses_what_looks_like_a_slip() {
    let (broker, address) = start();
    write_numbers(&address, "t", 1, 0..5);
    broker.client().delete_records("t", 2).unwrap();
    let shell = Shell(address);
    shell.fails(
        "group reset g -t t --to 3 --execute",
        1,
        "group g: group id not found",
    );
    assert_eq!(shell.json("group list"), json!([]));
    shell.ok("group reset g -t t --to 3 --execute --create");
    for (to, warning) in [
        (
            "99",
            "offset 99 is past the end, so the new offset is the end of the log, 5",
        ),
        (
            "1",
            "offset 1 is before the start, so the new offset is the start of the log, 2",
        ),
        ("2999-01-01T00:00:00Z", "the end of the log, 5"),
        ("@1798785827", "the start of the log, 2"),
    ] {
        shell.warns(&format!("group reset g --to {to}"), warning);
    }
    for (to, hint) in [
        ("1798785827035", "@1798785827035"),
        ("1798785827", "@1798785827000"),
    ] {
        shell.fails(&format!("group reset g --to {to} --execute"), 1, hint);
    }
    let exact = shell.command("group reset g --to 5").output().unwrap();
    assert_eq!(exact.stderr, b"");
    assert_eq!(shell.json("group describe g")["lag"], 2);
}

#[test]
fn exit_at_end_prints_and_commits_nothing_that_came_after_its_start() {
    let (broker, address) = start();
    create(&address, "t", 2);
    let (shell, mut client) = (Shell(address), broker.client());
    // More than a pipe and a few fetches hold, so the command is still reading when more arrives.
    let large = "x".repeat(600_000);
    for _ in 0..8 {
        client.append("t", 0, batch(&[&large]));
    }
    let mut there = 8;
    for options in ["", " --isolation-level read_committed", " -g g"] {
        let mut command = shell.command(&format!("consume t -e{options}"));
        let mut consume = Running(command.spawn().unwrap());
        let mut lines = BufReader::new(consume.0.stdout.take().unwrap()).lines();
        lines.next().unwrap().unwrap();
        for partition in [0, 1] {
            client.append("t", partition, batch(&["late"]));
        }
        assert_eq!(1 + lines.count(), there, "{options}");
        assert!(consume.wait_for_exit().success());
        there += 2;
    }
    assert_eq!(shell.ok("consume t -e -g g"), "late\nlate\n");
}

#[test]
fn a_topic_piped_into_itself_is_copied_once() {
    let (broker, address) = start();
    create(&address, "t", 1);
    let shell = Shell(address);
    let mut produce = Running(shell.command("produce t --linger 0s").spawn().unwrap());
    let mut pipe = produce.0.stdin.take().unwrap();
    pipe.write_all(b"0\n").unwrap();
    wait_until("the record", || broker.client().end_offset("t", 0) == 1);
    assert!(
        shell
            .command("consume t -e")
            .stdout(pipe)
            .status()
            .unwrap()
            .success()
    );
    assert!(produce.wait_for_exit().success());
    assert_eq!(broker.client().read_values("t", 0), ["0", "0"]);
}

#[test]
fn produce_says_when_it_creates_a_topic_and_no_other_command_creates_one() {
    let (_broker, address) = start();
    let shell = Shell(address);
    for line in [
        "consume t -e",
        "consume t -g g",
        "topic describe t",
        "topic alter t -p 2",
    ] {
        shell.fails(line, 1, "unknown topic");
    }
    shell.run("produce t", b"", 0);
    assert_eq!(shell.json("topic list"), json!([]));
    let remarks = |line| {
        let mut produce = shell.command(line).spawn().unwrap();
        produce.stdin.take().unwrap().write_all(b"a\nb\n").unwrap();
        String::from_utf8(produce.wait_with_output().unwrap().stderr).unwrap()
    };
    let note = "note: topic t did not exist, and was created with the broker's defaults\n";
    assert_eq!([remarks("produce t"), remarks("produce t")], [note, ""]);
    let errors = remarks("produce u -p 7");
    assert!(
        errors.contains("was created") && errors.contains("no such partition"),
        "{errors}"
    );
}

#[test]
fn an_offset_beyond_the_end_gets_a_warning() {
    let (broker, address) = start();
    write_numbers(&address, "t", 1, 0..5);
    let shell = Shell(address);
    shell.ok("consume t -g g -e");
    let warnings = || shell.command("group describe g").output().unwrap().stderr;
    assert_eq!(warnings(), b"");
    broker.client().commit("g", "t", 0, 9);
    let warning = String::from_utf8(warnings()).unwrap();
    assert!(warning.contains("t-0 ends at 5, before the committed offset 9"));
}

#[test]
fn a_live_member_is_shown_protected_and_leaves_on_a_signal() {
    let (_broker, address) = start();
    write_numbers(&address, "t", 1, 0..1);
    let shell = Shell(address);
    let mut member = Running(shell.command("consume t -g g").spawn().unwrap());
    let mut lines = BufReader::new(member.0.stdout.take().unwrap()).lines();
    assert_eq!(lines.next().unwrap().unwrap(), "0");
    let described = shell.json("group describe g");
    assert_eq!(
        (&described["state"], &described["assignor"]),
        (&json!("Stable"), &json!("range"))
    );
    assert_eq!(
        described["partitions"][0]["owner"].as_str().unwrap(),
        described["members"][0]["id"]
    );
    shell.fails("group reset g --to start --execute", 1, "active member");
    shell.fails("group delete g", 1, "non empty group");

    // Twice, as `timeout` does. It may have gone before the second.
    let pid = member.0.id().to_string();
    Command::new("kill")
        .args(["-INT", &pid, &pid])
        .status()
        .unwrap();
    assert!(wait_for("it exits", || member.0.try_wait().unwrap()).success());
    let described = shell.json("group describe g");
    assert_eq!(
        (
            &described["state"],
            &described["partitions"][0]["committed_offset"]
        ),
        (&json!("Empty"), &json!(1))
    );
}

#[test]
fn names_from_the_broker_cannot_drive_the_terminal() {
    let (_broker, address) = start();
    let name = "evil\u{1b}[2J\u{9b}";
    create(&address, "t", 1)
        .commit_offsets(name, &[(TopicPartition::new("t", 0), 0)])
        .unwrap();
    let shell = Shell(address);
    assert_eq!(shell.json("group list")[0]["id"], name);
    let outputs = [
        shell.ok("group list"),
        shell.ok("group list --json"),
        shell.ok(&format!("group describe {name}")),
        shell.ok(&format!("group delete {name}")),
        shell.run(&format!("group delete {name}"), b"", 1),
    ];
    for output in outputs {
        assert!(
            output.contains("evil\\u") && !output.contains(['\u{1b}', '\u{9b}']),
            "{output:?}"
        );
    }
}

#[test]
fn a_closed_pipe_ends_a_command_quietly_and_commits_nothing() {
    let (_broker, address) = start();
    write_numbers(&address, "t", 1, 0..5);
    let shell = Shell(address);
    let mut commands = Vec::from(
        [
            "consume t",
            "consume t -g g --json",
            "topic list",
            "topic describe t",
            "group list",
        ]
        .map(|line| shell.command(line)),
    );
    commands.push(hayase());
    commands
        .last_mut()
        .unwrap()
        .args(["completions", "bash"])
        .stderr(Stdio::piped());
    for mut command in commands {
        let (_, closed) = std::io::pipe().unwrap();
        let mut child = Running(command.stdout(closed).spawn().unwrap());
        wait_until("it exits", || child.0.try_wait().unwrap().is_some());
        assert_eq!(
            std::io::read_to_string(child.0.stderr.take().unwrap()).unwrap(),
            "",
            "{command:?}"
        );
        assert!(child.0.wait().unwrap().success(), "{command:?}");
    }
    assert_eq!(shell.ok("consume t -g g -n 1"), "0\n");
}

#[test]
fn misuse_exits_with_2_and_an_absent_broker_with_1() {
    let (mut broker, address) = start();
    broker.stop();
    let shell = Shell(address);
    for line in ["topic list", "group list", "produce t", "consume t"] {
        shell.fails(line, 1, &format!("cannot reach a broker: {}", shell.0));
    }
    for line in [
        "topic alter t",
        "topic create t -p 0",
        "produce t -z brotli",
        "produce t -H x",
        "consume t --from soon",
        "consume t -g g --from 5",
        "consume t -g g -p 0",
        "group reset g",
    ] {
        shell.fails(line, 2, "error:");
    }
}

#[test]
fn help_has_examples_and_completions_know_the_options() {
    let print = |arguments: [&str; 2]| {
        String::from_utf8(hayase().args(arguments).output().unwrap().stdout).unwrap()
    };
    for command in ["topic", "group", "produce", "consume", "completions"] {
        assert!(
            print([command, "--help"]).contains("Examples:"),
            "{command}"
        );
    }
    for shell in ["bash", "zsh", "fish"] {
        assert!(
            print(["completions", shell]).contains("exit-at-end"),
            "{shell}"
        );
    }
}
