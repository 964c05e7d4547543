//! Requests that change settings or delete records.

use hayase::protocol::ErrorCode;
use kafka_protocol::messages::delete_records_request::{
    DeleteRecordsPartition, DeleteRecordsTopic,
};
use kafka_protocol::messages::incremental_alter_configs_request::{
    AlterConfigsResource, AlterableConfig,
};
use kafka_protocol::messages::{DeleteRecordsRequest, IncrementalAlterConfigsRequest};

use super::{Client, error_of, text, topic_name};

const TOPIC: i8 = 2;
const BROKER: i8 = 4;

impl Client {
    /// `None` removes the setting.
    #[track_caller]
    pub fn set_topic_config(&mut self, topic: &str, key: &str, value: Option<&str>) {
        self.set_config(TOPIC, topic, key, value);
    }

    #[track_caller]
    pub fn set_broker_config(&mut self, node: i32, key: &str, value: Option<&str>) {
        self.set_config(BROKER, &node.to_string(), key, value);
    }

    #[track_caller]
    pub fn set_config(&mut self, kind: i8, name: &str, key: &str, value: Option<&str>) {
        self.try_set_config(kind, name, key, value).unwrap();
    }

    /// The error has the code and the message.
    #[track_caller]
    pub fn try_set_config(
        &mut self,
        kind: i8,
        name: &str,
        key: &str,
        value: Option<&str>,
    ) -> Result<(), String> {
        let config = AlterableConfig::default()
            .with_name(text(key))
            .with_config_operation(value.is_none().into())
            .with_value(value.map(text));
        let resource = AlterConfigsResource::default()
            .with_resource_type(kind)
            .with_resource_name(text(name))
            .with_configs(vec![config]);
        let request = IncrementalAlterConfigsRequest::default().with_resources(vec![resource]);
        let answer = self.call(1, &request).responses.remove(0);
        let message = answer.error_message.unwrap_or_default();
        error_of(answer.error_code).map_or(Ok(()), |code| Err(format!("{code:?}: {message}")))
    }

    /// Moves partition 0's log start, and gives the low watermark.
    #[track_caller]
    pub fn delete_records(&mut self, topic: &str, offset: i64) -> Result<i64, ErrorCode> {
        let topic = DeleteRecordsTopic::default()
            .with_name(topic_name(topic))
            .with_partitions(vec![DeleteRecordsPartition::default().with_offset(offset)]);
        let request = DeleteRecordsRequest::default()
            .with_topics(vec![topic])
            .with_timeout_ms(30_000);
        let answer = &self.call(2, &request).topics[0].partitions[0];
        error_of(answer.error_code).map_or(Ok(answer.low_watermark), Err)
    }
}
