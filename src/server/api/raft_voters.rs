//! AddRaftVoter and RemoveRaftVoter, for a cluster without `controller.quorum.voters`.

use kafka_protocol::protocol::StrBytes;
use uuid::Uuid;

use super::RequestContext;
use super::admin::{self, invalid_request};
use crate::metadata::Refusal;
use crate::protocol::{ErrorCode, NodeId};
use crate::quorum::{RaftId, VoterChange};
use crate::runtime;
use crate::security::acl::Operation;

/// The request's listeners are not used: a node has told its address when it joined.
pub(super) mod add {
    use kafka_protocol::messages::{AddRaftVoterRequest, AddRaftVoterResponse};

    use super::*;

    pub async fn handle(cx: &RequestContext, request: AddRaftVoterRequest) -> AddRaftVoterResponse {
        let voter = (request.voter_id, request.voter_directory_id);
        let (error_code, message) = change(cx, request.cluster_id, voter, VoterChange::Add).await;
        (AddRaftVoterResponse::default().with_error_code(error_code)).with_error_message(message)
    }
}

pub(super) mod remove {
    use kafka_protocol::messages::{RemoveRaftVoterRequest, RemoveRaftVoterResponse};

    use super::*;

    pub async fn handle(
        cx: &RequestContext,
        request: RemoveRaftVoterRequest,
    ) -> RemoveRaftVoterResponse {
        let voter = (request.voter_id, request.voter_directory_id);
        let (error_code, message) =
            change(cx, request.cluster_id, voter, VoterChange::Remove).await;
        (RemoveRaftVoterResponse::default().with_error_code(error_code)).with_error_message(message)
    }
}

/// Returns the error code and its message.
async fn change(
    cx: &RequestContext,
    cluster_id: Option<StrBytes>,
    (node, directory): (i32, Uuid),
    change: fn(RaftId) -> VoterChange,
) -> (i16, Option<StrBytes>) {
    let changed = async {
        (cx.authorize_cluster(Operation::Alter)).map_err(admin::denied)?;
        if cluster_id.is_some_and(|id| id.as_str() != cx.shard.image().public_cluster_id()) {
            let problem = "The request is for another cluster.";
            return Err(Refusal::new(ErrorCode::InconsistentClusterId, problem));
        }
        if node < 0 || directory.is_nil() {
            return Err(invalid_request(
                "A voter needs a node id and a directory id.",
            ));
        }
        let node = NodeId(node);
        let asked = cx
            .shard
            .node
            .control
            .change_voter(change(RaftId { node, directory }));
        (runtime::bridge(asked).await).map_err(|it| Refusal::new(it.code(), it.to_string()))?
    };
    admin::error_fields(&changed.await)
}
