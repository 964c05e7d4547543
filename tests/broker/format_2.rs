//! Opens a data directory of format 2, whose broker was killed with records only in its journal.
//!
//! If this fails, directories in use no longer open. Mend the code, never the files.

use std::fs;
use std::path::{Path, PathBuf};

use crate::format_1::copy;
use crate::support::*;

const KEPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/formats/2");
const SEGMENT: &str = "words-0/00000000000000000000.log";
const LAST_WORDS: [&str; 3] = ["only", "in the", "journal"];

fn journal_files(dir: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(dir).unwrap().map(Result::unwrap);
    let journals = entries.filter(|it| it.file_name().to_string_lossy().starts_with("journal."));
    journals.map(|it| it.path()).collect()
}

/// Run it with `HAYASE_TEST_FORMAT_DIR` set to a directory that does not exist.
#[test]
#[ignore = "writes the directory of a new format"]
fn write_a_directory() {
    let target = std::env::var_os("HAYASE_TEST_FORMAT_DIR").expect("HAYASE_TEST_FORMAT_DIR");
    let target = Path::new(&target);
    assert!(
        !target.exists(),
        "a released directory is never written again"
    );
    let mut broker = Broker::builder().cores(1).start();
    let mut client = broker.client();
    client.create_topic_with("words", 1, &[("retention.ms", "-1")]);
    client.append("words", 0, batch(&["synced"]));
    let synced = fs::read(broker.data_dir().join(SEGMENT)).unwrap();
    wait_until("a journal file", || {
        let is_whole = |path: &PathBuf| fs::metadata(path).unwrap().len() == 8 << 20;
        journal_files(broker.data_dir()).iter().any(is_whole)
    });
    std::thread::sleep(std::time::Duration::from_secs(1));
    for word in LAST_WORDS {
        client.append("words", 0, batch(&[word]));
    }
    broker.kill();
    copy(broker.data_dir(), target);
    // As after a power cut.
    fs::write(target.join(SEGMENT), synced).unwrap();
    for path in journal_files(target) {
        let bytes = fs::read(&path).unwrap();
        match bytes.iter().rposition(|byte| *byte != 0) {
            Some(last) => fs::write(path, &bytes[..(last + 1).next_multiple_of(4096)]).unwrap(),
            None => fs::remove_file(path).unwrap(),
        }
    }
}

#[test]
fn the_journal_is_replayed_and_a_clean_stop_leaves_none() {
    let mut broker = Broker::builder().build();
    copy(Path::new(KEPT), broker.data_dir());
    broker.start_again();
    let mut client = broker.client();
    assert_eq!(client.read_values("words", 0)[1..], LAST_WORDS);
    assert_eq!(client.append("words", 0, batch(&["new"])), 4);
    broker.stop();
    assert_eq!(journal_files(broker.data_dir()), [] as [PathBuf; 0]);
}

#[test]
fn repair_replays_the_journal_and_then_finds_nothing_lost() {
    let mut broker = Broker::builder().build();
    copy(Path::new(KEPT), broker.data_dir());
    let repair = |flags: &[&str]| {
        let mut command = hayase();
        command
            .args(["repair", "--data-dir"])
            .arg(broker.data_dir());
        command.args(flags).output().unwrap()
    };
    let shown = repair(&[]).stderr;
    assert!(String::from_utf8_lossy(&shown).contains("only in its journal"));
    assert!(repair(&["--execute"]).status.success());
    assert_eq!(journal_files(broker.data_dir()), [] as [PathBuf; 0]);
    broker.start_again();
    assert_eq!(broker.client().read_values("words", 0)[1..], LAST_WORDS);
}
