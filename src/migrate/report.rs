//! What a migration tells the operator before it changes anything.

use super::kraft::KraftImage;

#[derive(Debug, Default)]
pub struct Report {
    pub summary: Summary,
    /// What is not carried over, or changes on the way.
    pub notes: Vec<String>,
    /// What `--execute` does, in order.
    pub actions: Vec<String>,
}

/// The node, and the cluster as that node's copy of the metadata has it.
#[derive(Debug, Default)]
pub struct Summary {
    pub cluster_id: String,
    pub node: i32,
    pub is_controller: bool,
    /// Counts, each with its noun in the singular.
    pub in_cluster: Vec<(usize, &'static str)>,
    pub on_node: Vec<(usize, &'static str)>,
}

pub(super) fn count_metadata(image: &KraftImage) -> Vec<(usize, &'static str)> {
    let partitions = image.topics.values().map(|topic| topic.partitions.len());
    vec![
        (image.brokers.len(), "broker"),
        (image.topics.len(), "topic"),
        (partitions.sum(), "partition"),
        (image.configs.values().map(|it| it.len()).sum(), "setting"),
        (image.credentials.len(), "SCRAM credential"),
        (image.acls.len(), "ACL"),
        (image.quotas.len(), "quota"),
    ]
}
