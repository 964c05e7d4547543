//! Describes the changes of the admin requests that do not become a controller's command.

use std::collections::BTreeMap;

use kafka_protocol::messages::leave_group_request::MemberIdentity;
use kafka_protocol::messages::*;
use kafka_protocol::protocol::Request;

use super::commands::topic_name;
use super::commits;
use crate::log_text::{listed, quoted};
use crate::protocol::{ErrorCode, TopicId};
use crate::server::api::RequestContext;
use crate::server::peers::PEER_CLIENT_ID;

/// What Kafka's admin client gives as the reason when it removes members.
const REMOVED_BY_ADMIN: &str = "member was removed by an admin";

/// Each change that a request asks for, with the error code that it got.
pub type Changes = Vec<(String, i16)>;

pub trait AdminRequest: Request<Response: 'static> + Clone + 'static {
    /// False if the request is the routine work of a consumer or a broker.
    fn is_from_admin(&self, _: &RequestContext) -> bool {
        true
    }

    fn changes(&self, response: &Self::Response, cx: &RequestContext) -> Changes;
}

/// Whether a change may take effect despite this error.
pub(super) fn is_in_doubt(code: i16) -> bool {
    code == ErrorCode::RequestTimedOut.code()
}

/// One change for the partitions of a topic that got the same error code.
pub fn by_error_code(what: String, partitions: impl Iterator<Item = (String, i16)>) -> Changes {
    let mut lists = BTreeMap::<_, Vec<_>>::new();
    partitions.for_each(|(partition, code)| lists.entry(code).or_default().push(partition));
    let change = |(code, list)| (format!("{what}: partition {}", listed(list)), code);
    lists.into_iter().map(change).collect()
}

fn offsets_of(verb: &str, group: &str, topic: &str) -> String {
    format!(
        "{verb} the offsets of group {} in topic {topic}",
        quoted(group)
    )
}

impl AdminRequest for DeleteGroupsRequest {
    fn changes(&self, response: &DeleteGroupsResponse, _: &RequestContext) -> Changes {
        (response.results.iter())
            .map(|it| {
                (
                    format!("delete group {}", quoted(&it.group_id)),
                    it.error_code,
                )
            })
            .collect()
    }
}

impl AdminRequest for LeaveGroupRequest {
    fn is_from_admin(&self, _: &RequestContext) -> bool {
        let is_removed = |it: &MemberIdentity| {
            it.member_id.is_empty() || it.reason.as_deref() == Some(REMOVED_BY_ADMIN)
        };
        self.members.len() > 1 || self.members.iter().any(is_removed)
    }

    fn changes(&self, response: &LeaveGroupResponse, _: &RequestContext) -> Changes {
        let changes = response.members.iter().map(|it| {
            let member = quoted(it.group_instance_id.as_ref().unwrap_or(&it.member_id));
            let group = quoted(&self.group_id);
            (
                format!("remove member {member} from group {group}"),
                it.error_code,
            )
        });
        changes.collect()
    }
}

impl AdminRequest for OffsetCommitRequest {
    fn is_from_admin(&self, cx: &RequestContext) -> bool {
        self.generation_id_or_member_epoch < 0
            && self.member_id.is_empty()
            && commits::is_reset(cx.connection, &self.group_id)
    }

    fn changes(&self, response: &OffsetCommitResponse, cx: &RequestContext) -> Changes {
        // A request names its topics in one of the two ways, and the response in another order.
        let name = |name: &TopicName, id: uuid::Uuid| match id.is_nil() {
            true => quoted(name),
            false => topic_name(&cx.shard.image(), TopicId(id)),
        };
        let mut codes = BTreeMap::<_, BTreeMap<_, _>>::new();
        for topic in &response.topics {
            let answers = (topic.partitions.iter()).map(|it| (it.partition_index, it.error_code));
            codes
                .entry(name(&topic.name, topic.topic_id))
                .or_default()
                .extend(answers);
        }
        if codes
            .values()
            .flat_map(BTreeMap::values)
            .any(|code| *code == 0)
        {
            commits::count_reset(cx.connection, &self.group_id);
        }
        // A request may repeat a topic any number of times, and must not get a line for each.
        let mut offsets = BTreeMap::<_, BTreeMap<_, _>>::new();
        for topic in &self.topics {
            let asked =
                (topic.partitions.iter()).map(|it| (it.partition_index, it.committed_offset));
            (offsets
                .entry(name(&topic.name, topic.topic_id))
                .or_default())
            .extend(asked);
        }
        let changes = offsets.into_iter().flat_map(|(name, offsets)| {
            let codes = codes.get(&name);
            let partitions = offsets.into_iter().filter_map(|(index, offset)| {
                Some((format!("{index} to offset {offset}"), *codes?.get(&index)?))
            });
            by_error_code(offsets_of("set", &self.group_id, &name), partitions)
        });
        changes.collect()
    }
}

impl AdminRequest for OffsetDeleteRequest {
    fn changes(&self, response: &OffsetDeleteResponse, _: &RequestContext) -> Changes {
        let changes = response.topics.iter().flat_map(|topic| {
            let partitions =
                (topic.partitions.iter()).map(|it| (it.partition_index.to_string(), it.error_code));
            by_error_code(
                offsets_of("delete", &self.group_id, &quoted(&topic.name)),
                partitions,
            )
        });
        changes.collect()
    }
}

impl AdminRequest for AlterShareGroupOffsetsRequest {
    fn changes(&self, response: &AlterShareGroupOffsetsResponse, _: &RequestContext) -> Changes {
        let topics = self.topics.iter().zip(&response.responses);
        let changes = topics.flat_map(|(asked, answered)| {
            let partitions = asked.partitions.iter().zip(&answered.partitions);
            let partitions = partitions.map(|(asked, it)| {
                (
                    format!("{} to offset {}", it.partition_index, asked.start_offset),
                    it.error_code,
                )
            });
            by_error_code(
                offsets_of("set", &self.group_id, &quoted(&asked.topic_name)),
                partitions,
            )
        });
        changes.collect()
    }
}

impl AdminRequest for DeleteShareGroupOffsetsRequest {
    fn changes(&self, response: &DeleteShareGroupOffsetsResponse, _: &RequestContext) -> Changes {
        (response.responses.iter())
            .map(|it| {
                (
                    offsets_of("delete", &self.group_id, &quoted(&it.topic_name)),
                    it.error_code,
                )
            })
            .collect()
    }
}

impl AdminRequest for AlterReplicaLogDirsRequest {
    fn changes(&self, response: &AlterReplicaLogDirsResponse, _: &RequestContext) -> Changes {
        // The last directory counts for a partition that is named twice.
        let mut paths = BTreeMap::new();
        for dir in &self.dirs {
            for topic in &dir.topics {
                paths.extend(
                    topic
                        .partitions
                        .iter()
                        .map(|&index| ((&topic.name, index), &dir.path)),
                );
            }
        }
        let changes = response.results.iter().flat_map(|topic| {
            let partitions = topic.partitions.iter().filter_map(|it| {
                let path = quoted(paths.get(&(&topic.topic_name, it.partition_index))?);
                Some((format!("{} to {path}", it.partition_index), it.error_code))
            });
            let what = format!(
                "move this broker's replicas of topic {}",
                quoted(&topic.topic_name)
            );
            by_error_code(what, partitions)
        });
        changes.collect()
    }
}

impl AdminRequest for AddRaftVoterRequest {
    fn changes(&self, response: &AddRaftVoterResponse, _: &RequestContext) -> Changes {
        vec![(
            format!("add node {} to the voters", self.voter_id),
            response.error_code,
        )]
    }
}

impl AdminRequest for RemoveRaftVoterRequest {
    fn changes(&self, response: &RemoveRaftVoterResponse, _: &RequestContext) -> Changes {
        vec![(
            format!("remove node {} from the voters", self.voter_id),
            response.error_code,
        )]
    }
}

impl AdminRequest for WriteTxnMarkersRequest {
    fn is_from_admin(&self, cx: &RequestContext) -> bool {
        !(&*cx.client_id == PEER_CLIENT_ID && cx.may_act_as_node())
    }

    fn changes(&self, response: &WriteTxnMarkersResponse, _: &RequestContext) -> Changes {
        let mut changes = Changes::new();
        for (marker, answered) in self.markers.iter().zip(&response.markers) {
            let verb = if marker.transaction_result {
                "commit"
            } else {
                "abort"
            };
            for topic in &answered.topics {
                let (producer, name) = (marker.producer_id.0, quoted(&topic.name));
                let what = format!("{verb} the transaction of producer {producer} in topic {name}");
                let partitions = (topic.partitions.iter())
                    .map(|it| (it.partition_index.to_string(), it.error_code));
                changes.extend(by_error_code(what, partitions));
            }
        }
        changes
    }
}
