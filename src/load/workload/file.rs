//! Finding a workload by name or path, and telling the two file formats apart.

use std::path::Path;

use super::{Workload, WorkloadFile, open_messaging};
use crate::load::Error;

macro_rules! built_in {
    ($($name:literal),*) => {
        [$(($name, include_str!(concat!("../../../bench/workloads/", $name, ".yaml")))),*]
    };
}

const BUILT_IN: [(&str, &str); 30] = built_in![
    "bulk",
    "small",
    "unbatched",
    "keyed",
    "latency",
    "durable",
    "durable-1",
    "durable-100",
    "compressed",
    "compressed-zstd",
    "fan-out",
    "backlog",
    "backlog-none",
    "retention",
    "retention-paced",
    "retention-none",
    "replicated",
    "keyed-replicated",
    "latency-replicated",
    "partitions-10000",
    "sustained",
    "transactions",
    "queue",
    "queue-200",
    "java-defaults",
    "skewed",
    "large-records",
    "one-partition",
    "connections",
    "topics"
];

/// Separated by commas.
pub fn built_in_names() -> String {
    BUILT_IN.map(|(name, _)| name).join(", ")
}

pub(super) fn load(name_or_path: &str) -> Result<Workload, Error> {
    let path = Path::new(name_or_path);
    let bytes = match BUILT_IN.iter().find(|(name, _)| *name == name_or_path) {
        Some((_, text)) => text.as_bytes().to_vec(),
        None => std::fs::read(path).map_err(|cause| {
            let names = built_in_names(); Error(format!(
                "cannot read the workload file {name_or_path}: {cause}. The built-in workloads are {names}"
            ))
        })?,
    };
    parse(path, &bytes).map_err(|fault| Error(format!("{name_or_path}: {fault}")))
}

fn parse(path: &Path, bytes: &[u8]) -> Result<Workload, String> {
    let (text, ..) = encoding_rs::UTF_8.decode(bytes);
    let explain = |error: serde_norway::Error| error.to_string();
    let keys = match serde_norway::from_str(&text).map_err(explain)? {
        serde_norway::Value::Mapping(keys) => keys,
        _ => return Err("a workload file holds lines such as `record-size: 1KiB`".to_owned()),
    };
    if keys.contains_key("driverClass") {
        return Err("this is a driver file: give it as --driver, beside a workload".to_owned());
    }
    let mut workload =
        Workload::with_defaults(&path.file_stem().unwrap_or_default().to_string_lossy());
    if keys.contains_key("partitionsPerTopic") || keys.contains_key("messageSize") {
        let file: open_messaging::File = serde_norway::from_str(&text).map_err(explain)?;
        file.apply_to(&mut workload, path)?;
        return Ok(workload);
    }
    if let Some((key, _)) = keys.iter().find(|(_, value)| value.is_null()) {
        return Err(format!("{} has no value", key.as_str().unwrap_or("a key")));
    }
    let mut written: WorkloadFile = serde_norway::from_str(&text).map_err(explain)?;
    workload.name = written.name.take().unwrap_or(workload.name);
    written.payload_file = written
        .payload_file
        .map(|file| path.with_file_name("").join(file));
    workload.apply(written.into());
    Ok(workload)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::super::{Consume, Overrides, Size};
    use super::*;
    use crate::client::Acks;

    fn parsed(text: &str) -> Result<Workload, String> {
        parse(Path::new("mine.yaml"), text.as_bytes())
    }

    #[test]
    fn every_file_in_the_folder_is_built_in_and_valid() {
        let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/bench/workloads");
        assert_eq!(std::fs::read_dir(folder).unwrap().count(), BUILT_IN.len());
        for (name, _) in BUILT_IN {
            let workload = Workload::load(name, None, Overrides::default()).unwrap();
            assert_eq!((workload.name.as_str(), workload.check()), (name, Ok(())));
        }
    }

    #[test]
    fn a_file_reads_the_same_however_windows_saved_it() {
        let text =
            "\u{feff}record-size: 2KiB\r\nacks: 1\r\ntopic-config:\r\n  flush.messages: 1\r\n";
        let utf16: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for bytes in [text.as_bytes(), &utf16] {
            let workload = parse(Path::new("mine.yaml"), bytes).unwrap();
            assert_eq!(
                (workload.record_size, workload.acks.0),
                (Size(2048).into(), Acks::Leader)
            );
            assert_eq!(workload.topic_config["flush.messages"], "1");
        }
    }

    #[test]
    fn a_switch_is_read_in_any_of_yamls_spellings() {
        for (text, is_on) in [("False", false), ("no", false), ("TRUE", true)] {
            let workload = parsed(&format!("idempotent: {text}")).unwrap();
            assert_eq!(workload.is_idempotent(), is_on, "{text}");
        }
    }

    #[test]
    fn a_mistake_is_named_with_its_line() {
        for (text, parts) in [
            ("rate: 1\nlinger: 5\n", ["linger", "line 2"]),
            ("rate: 1\npartitons: 5\n", ["partitons", "line 2"]),
            ("rate: 1\nrate: 2\n", ["duplicate", "rate"]),
            ("rate:\n", ["rate", "no value"]),
            ("", ["holds lines", "record-size"]),
        ] {
            let message = parsed(text).unwrap_err();
            assert!(parts.iter().all(|part| message.contains(part)), "{message}");
        }
    }

    #[test]
    fn an_open_messaging_file_maps_onto_our_settings() {
        let workload = parsed(
            "name: orders\ntopics: 3\npartitionsPerTopic: 7\nmessageSize: 300\n\
             keyDistributor: KEY_ROUND_ROBIN\nuseRandomizedPayloads: true\nrandomBytesRatio: 0.25\n\
             subscriptionsPerTopic: 2\nconsumerPerSubscription: 5\nproducersPerTopic: 4\n\
             producerRate: 900\nconsumerBacklogSizeGB: 2\ntestDurationMinutes: 3\nselector: x\n",
        )
        .unwrap();
        assert_eq!(
            (workload.topics, workload.partitions, workload.producers),
            (3, 7, 4)
        );
        assert_eq!(
            (workload.fan_out, workload.consumers, workload.consume),
            (2, 5, Consume::Group)
        );
        assert_eq!(
            (workload.record_size, workload.backlog),
            (Size(300).into(), Size(2 << 30))
        );
        assert_eq!(
            (workload.rate.0, workload.keys.0, workload.compressibility),
            (900, 10_000, 0.75)
        );
        assert_eq!(workload.duration.0, Duration::from_secs(180));
        assert_eq!(workload.notes, ["these keys have no effect here: selector"]);
    }
}
