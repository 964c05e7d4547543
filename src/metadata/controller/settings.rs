//! Changes the settings of topics, groups and brokers.

use super::access::{MAX_NAME_BYTES, check_limit};
use super::draft::Draft;
use crate::config::{BrokerConfig, ConfigScope, Edit, Layers, Overrides, TopicConfig};
use crate::metadata::{ClusterImage, ConfigChange, Refusal, Resource, record};
use crate::protocol::{ErrorCode, NodeId};

/// With these, the largest snapshot stays within one message between nodes.
const MAX_GROUPS_WITH_SETTINGS: usize = 20_000;
const MAX_GROUP_SETTINGS_BYTES: usize = 2048;

impl Draft {
    pub(super) fn alter_config(&mut self, change: &ConfigChange) -> Result<(), Refusal> {
        let start = |now: &Overrides| match change.replace {
            true => Overrides::new(),
            false => now.clone(),
        };
        let node = match &change.resource {
            Resource::Topic(name) => {
                let topic = self.image.topic(name).cloned();
                let topic = topic.ok_or_else(Refusal::unknown_topic)?;
                let overrides = self.edit_topic(start(&topic.overrides), &change.edits)?;
                if overrides != topic.overrides {
                    self.change_tiering(&topic, &overrides)?;
                    let (topic, values) = (topic.id.0.into_bytes(), Vec::from_iter(overrides));
                    self.push(record::TopicSettings { topic, values });
                }
                return Ok(());
            }
            Resource::Group(group) => {
                let overrides = start(self.image.group_settings(group));
                return self.edit_group(group, overrides, &change.edits);
            }
            Resource::Broker(node) => Some(*node),
            Resource::Cluster => None,
        };
        let overrides = change.broker_settings_after(node, &self.image)?;
        if overrides != *self.image.broker_settings(node) {
            let (node, values) = (node.map(|node| node.0), Vec::from_iter(overrides));
            self.push(record::BrokerSettings { node, values });
        }
        Ok(())
    }

    fn edit_group(
        &mut self,
        group: &str,
        mut overrides: Overrides,
        edits: &[(String, Edit)],
    ) -> Result<(), Refusal> {
        let (layers, now) = (self.image.layers(), self.image.group_settings(group));
        for (key, edit) in edits {
            ConfigScope::Group.edit(&mut overrides, key, edit, &layers)?;
        }
        if overrides == *now {
            return Ok(());
        }
        layers.check_group(&overrides)?;
        let size_bytes: usize = overrides.values().map(String::len).sum();
        if group.len() > MAX_NAME_BYTES || size_bytes > MAX_GROUP_SETTINGS_BYTES {
            let problem = format!(
                "A group with settings has a name of at most {MAX_NAME_BYTES} bytes, and values \
                 of at most {MAX_GROUP_SETTINGS_BYTES} in all."
            );
            return Err(Refusal::new(ErrorCode::InvalidRequest, problem));
        }
        if now.is_empty() {
            let count = self.image.group_settings.size();
            check_limit(count, MAX_GROUPS_WITH_SETTINGS, "groups with settings")?;
        }
        let (group, values) = (group.to_owned(), Vec::from_iter(overrides));
        self.push(record::GroupSettings { group, values });
        Ok(())
    }

    pub(super) fn edit_topic(
        &self,
        mut overrides: Overrides,
        edits: &[(String, Edit)],
    ) -> Result<Overrides, Refusal> {
        let layers = self.image.layers();
        for (key, edit) in edits {
            ConfigScope::Topic.edit(&mut overrides, key, edit, &layers)?;
        }
        if !overrides.is_empty() {
            self.topic_config(&overrides).check()?;
        }
        Ok(overrides)
    }
}

impl ConfigChange {
    /// The dynamic configs of one broker, or of all, after this change.
    fn broker_settings_after(
        &self,
        node: Option<NodeId>,
        image: &ClusterImage,
    ) -> Result<Overrides, Refusal> {
        let mut overrides = image.broker_settings(node).clone();
        overrides.retain(|_, _| !self.replace);
        let (mut layers, mut scope) = (image.layers(), ConfigScope::Broker);
        layers.broker = Layers::NONE.broker;
        if node.is_none() {
            (layers.cluster, scope) = (Layers::NONE.cluster, ConfigScope::Cluster);
        }
        for (key, edit) in &self.edits {
            // For a broker config, Kafka returns this code instead of INVALID_CONFIG.
            let edited = scope.edit(&mut overrides, key, edit, &layers);
            edited.map_err(|error| Refusal::new(ErrorCode::InvalidRequest, error.to_string()))?;
        }
        layers.broker = &overrides;
        TopicConfig::resolve(&layers).check()?;
        Ok(overrides)
    }

    /// This node's settings, if this change to them or to the cluster's defaults were made.
    pub fn config_after(&self, image: &ClusterImage) -> Result<BrokerConfig, Refusal> {
        let node = (self.resource != Resource::Cluster).then_some(image.local().node_id);
        let (edited, mut layers) = (self.broker_settings_after(node, image)?, image.layers());
        match node {
            Some(_) => layers.broker = &edited,
            None => layers.cluster = &edited,
        }
        Ok(image.local().with_dynamic(&layers))
    }
}
