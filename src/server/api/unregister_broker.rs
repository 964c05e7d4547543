//! UnregisterBroker: removes a decommissioned broker's registration.

use kafka_protocol::messages::{UnregisterBrokerRequest, UnregisterBrokerResponse};

use super::{RequestContext, admin};
use crate::metadata::Command;
use crate::protocol::NodeId;
use crate::security::acl::Operation;

pub(super) async fn handle(
    cx: &RequestContext,
    request: UnregisterBrokerRequest,
) -> UnregisterBrokerResponse {
    let result = match cx.authorize_cluster(Operation::Alter) {
        Ok(()) => admin::submit(cx, Command::Unregister(NodeId(request.broker_id.0))).await,
        Err(code) => Err(admin::denied(code)),
    };
    let (error_code, message) = admin::error_fields(&result);
    UnregisterBrokerResponse::default()
        .with_error_code(error_code)
        .with_error_message(message)
}
