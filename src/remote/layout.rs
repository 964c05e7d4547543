//! Where a partition's objects are: under `TOPIC/TOPIC_ID/PARTITION/`, with a folder for each upload.
//! Also the JSON objects' framing, and the object that describes the partition.

use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::store::{RemoteError, Store};
use crate::config::Overrides;
use crate::metadata::{RemoteSegment, SegmentName};
use crate::protocol::crc::crc32c;
use crate::protocol::{Offset, PartitionId, TopicId};

pub(super) const DESCRIPTION: &str = "partition.json";

pub(super) fn topic_folder(name: &str, id: TopicId) -> String {
    format!("{name}/{id}")
}

pub async fn remove_topic(store: &impl Store, name: &str, id: TopicId) -> Result<(), RemoteError> {
    store.remove_folder(&topic_folder(name, id)).await
}

/// Two lines of JSON: the value, and the CRC-32C of the first line.
fn encode_json(value: &impl Serialize) -> Bytes {
    let line = serde_json::to_string(value).expect("its maps have text for keys");
    format!("{line}\n{}\n", crc32c(line.as_bytes())).into()
}

fn decode_json<T: DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    let (line, crc) = str::from_utf8(bytes).ok()?.split_once('\n')?;
    (crc.trim_end().parse() == Ok(crc32c(line.as_bytes())))
        .then(|| serde_json::from_str(line).ok())?
}

/// Reads it back, too.
pub(super) async fn put_json(
    store: &impl Store,
    key: &str,
    value: &impl Serialize,
) -> Result<(), RemoteError> {
    let bytes = encode_json(value);
    store.put(key, bytes.clone()).await?;
    match store.get(key).await? == bytes {
        true => Ok(()),
        false => Err(RemoteError::Corrupt(key.to_owned())),
    }
}

pub(super) async fn get_json<T: DeserializeOwned>(
    store: &impl Store,
    key: &str,
) -> Result<T, RemoteError> {
    decode_json(&store.get(key).await?).ok_or_else(|| RemoteError::Corrupt(key.to_owned()))
}

/// What a restore needs beside the segments. It is the only object that is ever replaced.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PartitionDescription {
    /// How many the topic has.
    pub partitions: usize,
    pub settings: Overrides,
    pub generation: u32,
    pub log_start: Offset,
}

#[derive(Clone)]
pub struct PartitionFolder {
    pub(super) topic: String,
    pub(super) index: i32,
}

impl PartitionFolder {
    pub fn new(name: &str, id: PartitionId) -> Self {
        Self {
            topic: topic_folder(name, id.topic),
            index: id.index,
        }
    }

    fn path(&self) -> String {
        format!("{}/{}", self.topic, self.index)
    }

    pub(super) fn of_upload(&self, name: SegmentName) -> String {
        format!("{}/{name}", self.path())
    }

    /// Where the segment's objects are now.
    pub fn of_segment(&self, segment: &RemoteSegment) -> String {
        let topic = segment.source.as_ref().unwrap_or(&self.topic);
        format!("{topic}/{}/{}", self.index, segment.name)
    }

    /// Every upload that has left an object, finished or not, by its first offset.
    pub async fn uploads(&self, store: &impl Store) -> Result<Vec<SegmentName>, RemoteError> {
        let folders = store.list_folders(&self.path()).await?;
        let mut names = Vec::from_iter(folders.iter().filter_map(|it| SegmentName::parse(it)));
        names.sort_unstable_by_key(|it| (it.from, it.random));
        Ok(names)
    }

    pub async fn remove(&self, store: &impl Store, name: SegmentName) -> Result<(), RemoteError> {
        store.remove_folder(&self.of_upload(name)).await
    }

    /// Writes the description unless the store has it.
    pub async fn describe(
        &self,
        store: &impl Store,
        description: &PartitionDescription,
    ) -> Result<(), RemoteError> {
        let key = format!("{}/{DESCRIPTION}", self.path());
        if self.description(store).await.as_ref() == Ok(description) {
            return Ok(());
        }
        put_json(store, &key, description).await
    }

    pub(super) async fn description(
        &self,
        store: &impl Store,
    ) -> Result<PartitionDescription, RemoteError> {
        get_json(store, &format!("{}/{DESCRIPTION}", self.path())).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::remote::Manifest;

    fn assert_kept<T: Serialize + DeserializeOwned>(line: &str) {
        let stored = format!("{line}\n{}\n", crc32c(line.as_bytes()));
        assert_eq!(
            encode_json(&decode_json::<T>(stored.as_bytes()).unwrap()),
            stored
        );
        assert!(decode_json::<T>(stored.replacen('3', "4", 1).as_bytes()).is_none());
    }

    /// If this fails, existing buckets no longer open. Fix the code, never the text.
    #[test]
    fn the_objects_keep_their_json() {
        assert_kept::<PartitionDescription>(
            r#"{"partitions":3,"settings":{"retention.ms":"-1"},"generation":1,"log_start":7}"#,
        );
        assert_kept::<Manifest>(concat!(
            r#"{"segment":{"name":{"from":3,"generation":1,"random":9},"end":8,"size_bytes":70,"#,
            r#""newest_ms":5,"epochs":[[2,3]],"has_snapshot":true},"leader_epoch":2,"log":"3.log","#,
            r#""chunks":[{"offsets":{"start":3,"end":8},"bytes":{"start":0,"end":70},"newest_ms":5,"#,
            r#""crc":6}],"files":{"3.index":0}}"#,
        ));
    }
}
