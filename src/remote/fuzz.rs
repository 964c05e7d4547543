//! Fuzzes the JSON objects of a remote store, and the catalogue that a restore makes of them.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use bytes::Bytes;
use futures_lite::future::block_on;
use uuid::Uuid;

use super::layout::{DESCRIPTION, PartitionFolder};
use super::manifest::MANIFEST;
use super::{Manifest, RemoteError, Store, read_topic};
use crate::protocol::crc::crc32c;
use crate::protocol::{PartitionId, TopicId};

/// A store for a restore, which only gets whole objects and lists folders.
struct Objects(BTreeMap<String, Bytes>);

impl Store for Objects {
    async fn get(&self, key: &str) -> Result<Bytes, RemoteError> {
        (self.0.get(key).cloned()).ok_or_else(|| RemoteError::NotFound(key.into()))
    }

    async fn list_folders(&self, folder: &str) -> Result<Vec<String>, RemoteError> {
        let names = self.0.keys().filter_map(|key| {
            let (name, _) = key
                .strip_prefix(folder)?
                .strip_prefix('/')?
                .split_once('/')?;
            Some(name.to_owned())
        });
        Ok(Vec::from_iter(BTreeSet::from_iter(names)))
    }

    async fn get_pieces<E: From<RemoteError>>(
        &self,
        key: &str,
        _: Range<u64>,
        _: impl AsyncFnMut(Vec<Bytes>) -> Result<(), E>,
    ) -> Result<(), E> {
        panic!("a restore has downloaded {key}")
    }

    async fn put(&self, key: &str, _: Bytes) -> Result<(), RemoteError> {
        panic!("a restore has written {key}")
    }

    async fn put_pieces<E: From<RemoteError>>(
        &self,
        key: &str,
        _: usize,
        _: impl AsyncFnMut() -> Result<Option<Bytes>, E>,
    ) -> Result<(), E> {
        panic!("a restore has written {key}")
    }

    async fn copy(&self, _: &str, to: &str) -> Result<(), RemoteError> {
        panic!("a restore has written {to}")
    }

    async fn remove_folder(&self, folder: &str) -> Result<(), RemoteError> {
        panic!("a restore has removed {folder}")
    }
}

/// Each line is a manifest, or else the partition's description. All get the right checksum.
pub fn restore(input: &[u8]) -> bool {
    let (topic, index) = (TopicId(Uuid::from_u128(7)), 0);
    let folder = PartitionFolder::new("t", PartitionId { topic, index });
    let object = |line: &str| {
        let key = match serde_json::from_str::<Manifest>(line) {
            Ok(manifest) => format!("{}/{MANIFEST}", folder.of_upload(manifest.segment.name)),
            Err(_) => format!("{}/{index}/{DESCRIPTION}", folder.topic),
        };
        let text = format!("{line}\n{}\n", crc32c(line.as_bytes()));
        (key, text.into())
    };
    let store = Objects(String::from_utf8_lossy(input).lines().map(object).collect());
    let Ok(restored) = block_on(read_topic(&store, "t")) else {
        return false;
    };
    let log = &restored.logs[0];
    let mut neighbours = log.segments.windows(2);
    assert!(neighbours.all(|pair| pair[0].end == pair[1].name.from));
    assert!(
        log.segments
            .first()
            .is_none_or(|it| it.name.from <= log.start)
    );
    !log.segments.is_empty()
}

pub fn seeds() -> Vec<Vec<u8>> {
    let manifest = |(from, end, leader_epoch): (i64, i64, i32)| {
        let name = serde_json::json!({"from": from, "generation": 1, "random": leader_epoch});
        serde_json::json!({
            "segment": {"name": name, "end": end, "size_bytes": 70, "newest_ms": 5,
                "epochs": [[leader_epoch, from]], "has_snapshot": true},
            "leader_epoch": leader_epoch, "log": "0.log", "chunks": [], "files": {},
        })
    };
    let mut lines = Vec::from([(0, 4, 1), (4, 9, 1), (4, 7, 2), (7, 12, 2)].map(manifest));
    lines.push(
        serde_json::json!({"partitions": 2, "settings": {}, "generation": 1, "log_start": 2}),
    );
    let text = String::from_iter(lines.iter().map(|line| format!("{line}\n")));
    vec![text.into()]
}
