//! DescribeConfigs, for topics, this broker and the cluster's defaults.

use std::collections::HashSet;

use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::describe_configs_response::{
    DescribeConfigsResourceResult, DescribeConfigsResult, DescribeConfigsSynonym,
};
use kafka_protocol::messages::{DescribeConfigsRequest, DescribeConfigsResponse};
use kafka_protocol::protocol::StrBytes;

use super::RequestContext;
use super::admin::{self, string};
use crate::config::{ConfigDescription, ValueType};
use crate::metadata::{ClusterImage, Refusal, Resource};
use crate::runtime;
use crate::security::acl::Operation;

pub(super) async fn handle(
    cx: &RequestContext,
    request: DescribeConfigsRequest,
) -> DescribeConfigsResponse {
    let image = cx.shard.image();
    let mut answered = HashSet::new();
    let mut results = Vec::new();
    for asked in &request.resources {
        let (kind, name) = (asked.resource_type, &asked.resource_name);
        let resource = admin::resource(cx, Operation::DescribeConfigs, kind, name);
        // A few request bytes produce kilobytes of response, so duplicates are skipped.
        if resource
            .as_ref()
            .is_ok_and(|resource| !answered.insert(resource.clone()))
        {
            continue;
        }
        let settings = resource.and_then(|resource| describe(&image, &resource));
        let (error_code, message) = admin::error_fields(&settings);
        let wanted = settings
            .into_iter()
            .flatten()
            .filter(|setting| is_wanted(asked, setting));
        results.push(
            DescribeConfigsResult::default()
                .with_error_code(error_code)
                .with_error_message(message)
                .with_resource_type(asked.resource_type)
                .with_resource_name(asked.resource_name.clone())
                .with_configs(wanted.map(|setting| to_wire(setting, &request)).collect()),
        );
        runtime::yield_if_needed().await;
    }
    DescribeConfigsResponse::default().with_results(results)
}

fn describe(image: &ClusterImage, resource: &Resource) -> Result<Vec<ConfigDescription>, Refusal> {
    Ok(match resource {
        Resource::Topic(name) => {
            let topic = admin::find_topic(image, name)?;
            image.describe_topic(name, &topic.overrides, topic.replication_factor())
        }
        Resource::Broker(_) => (image.local().resolved).conceal(image.layers().describe_broker()),
        Resource::Cluster => image.layers().describe_cluster(),
    })
}

/// An empty list asks for every key, as a null one does.
fn is_wanted(asked: &DescribeConfigsResource, setting: &ConfigDescription) -> bool {
    let keys = asked.configuration_keys.as_deref().unwrap_or_default();
    keys.is_empty() || keys.iter().any(|key| key.as_str() == setting.name)
}

fn to_wire(
    setting: ConfigDescription,
    request: &DescribeConfigsRequest,
) -> DescribeConfigsResourceResult {
    let is_secret = setting.kind == ValueType::Password;
    let synonyms = setting
        .synonyms
        .into_iter()
        .filter(|_| request.include_synonyms)
        .map(|given| {
            DescribeConfigsSynonym::default()
                .with_name(StrBytes::from_static_str(given.name))
                .with_value((!is_secret).then(|| string(given.value)))
                .with_source(given.source as i8)
        });
    let config_type = match setting.kind {
        ValueType::Bool => 1,
        ValueType::Text | ValueType::OneOf(_) => 2,
        ValueType::Int(_) => 3,
        ValueType::Short(_) => 4,
        ValueType::Long(_) => 5,
        ValueType::Ratio | ValueType::Rate => 6,
        ValueType::Directory
        | ValueType::List
        | ValueType::ListOf(_)
        | ValueType::Endpoints
        | ValueType::Voters
        | ValueType::Replicas => 7,
        ValueType::Password => 9,
    };
    DescribeConfigsResourceResult::default()
        .with_name(StrBytes::from_static_str(setting.name))
        .with_value(setting.value.map(string))
        .with_read_only(setting.read_only)
        .with_is_sensitive(is_secret)
        .with_config_source(setting.source as i8)
        .with_synonyms(synonyms.collect())
        .with_config_type(config_type)
        .with_documentation(
            request
                .include_documentation
                .then(|| StrBytes::from_static_str(setting.doc)),
        )
}
