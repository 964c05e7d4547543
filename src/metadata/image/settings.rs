//! The dynamic configs of brokers and groups, and the values that follow from them.

use super::ClusterImage;
use crate::config::{ConfigDescription, GroupConfig, Layers, Overrides, ShareConfig};
use crate::metadata::topic::{
    MIN_ISR_KEY, configured_min_isr, default_min_isr, effective_overrides,
};
use crate::protocol::NodeId;

/// The default replication factor, unless the cluster is smaller.
const DEFAULT_REPLICATION_FACTOR: usize = 3;

impl ClusterImage {
    /// The dynamic configs of one broker or, with `None`, the defaults for all brokers.
    pub(in crate::metadata) fn broker_settings(&self, node: Option<NodeId>) -> &Overrides {
        self.broker_settings
            .get(&node)
            .unwrap_or(Layers::NONE.broker)
    }

    /// What a topic without overrides inherits on this node.
    pub fn layers(&self) -> Layers<'_> {
        Layers {
            broker: self.broker_settings(Some(self.local.node_id)),
            cluster: self.broker_settings(None),
            start_up: &self.local.start_up,
            ..Layers::NONE
        }
    }

    /// Every setting of a topic with this name, these overrides and this replication factor.
    pub fn describe_topic(
        &self,
        name: &str,
        overrides: &Overrides,
        factor: usize,
    ) -> Vec<ConfigDescription> {
        let layers = Layers {
            topic: &effective_overrides(name, overrides),
            ..self.layers()
        };
        let mut settings = layers.describe_topic();
        let min_isr = configured_min_isr(overrides).or(self.broker_min_isr);
        for setting in settings.iter_mut().filter(|it| it.name == MIN_ISR_KEY) {
            setting.value = Some(
                min_isr
                    .unwrap_or(default_min_isr(factor))
                    .to_string()
                    .into(),
            );
        }
        settings
    }

    /// Every setting of this broker.
    pub fn describe_broker(&self) -> Vec<ConfigDescription> {
        let (local, mut settings) = (self.local(), self.layers().describe_broker());
        let min_isr = |factor: Option<i16>| {
            let factor = factor.map_or(self.default_factor(), |it| it as usize);
            self.broker_min_isr.unwrap_or(default_min_isr(factor)) as usize
        };
        for setting in &mut settings {
            let number = match (&*setting.name, &setting.value) {
                (MIN_ISR_KEY, _) => min_isr(local.default_replication_factor),
                ("transaction.state.log.min.isr", None) => {
                    min_isr(local.transaction_log_replication_factor)
                }
                ("share.coordinator.state.topic.min.isr", None) => {
                    min_isr(local.share_state_replication_factor)
                }
                (name, None) if name.ends_with(".replication.factor") => self.default_factor(),
                _ => continue,
            };
            setting.value = Some(number.to_string().into());
        }
        local.resolved.conceal(settings)
    }

    /// How many brokers the cluster is meant to have at least.
    pub fn expected_brokers(&self) -> usize {
        match self.nodes().all(|node| node.is_broker) {
            true => self.voter_count(),
            false => self.brokers().count().max(1),
        }
    }

    pub(in crate::metadata) fn default_factor(&self) -> usize {
        DEFAULT_REPLICATION_FACTOR.min(self.expected_brokers())
    }

    pub fn group_settings(&self, group: &str) -> &Overrides {
        self.group_settings.get(group).unwrap_or(Layers::NONE.topic)
    }

    pub fn groups_with_settings(&self) -> impl Iterator<Item = &String> {
        self.group_settings.keys()
    }

    pub fn share_config(&self, group: &str) -> ShareConfig {
        ShareConfig::new(self.group_settings(group), &self.local)
    }

    /// What may have changed for this group since the broker started.
    pub fn group_config(&self, group: &str) -> GroupConfig {
        let mut config = GroupConfig::new(self.group_settings(group));
        let of_broker = i32::try_from(self.local.group_consumer_assignment_interval_ms).ok();
        config.assignment_interval_ms = config.assignment_interval_ms.or(of_broker);
        config
    }
}
