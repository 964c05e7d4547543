//! UnregisterBroker: the cluster forgets a broker that is gone for good.

use kafka_protocol::messages::{UnregisterBrokerRequest, UnregisterBrokerResponse};

use super::{Context, admin};
use crate::metadata::Command;
use crate::protocol::NodeId;

pub(super) async fn handle(
    cx: &Context,
    request: UnregisterBrokerRequest,
) -> UnregisterBrokerResponse {
    let result = admin::submit(cx, Command::Unregister(NodeId(request.broker_id.0))).await;
    let (error_code, message) = admin::error_fields(&result);
    UnregisterBrokerResponse::default()
        .with_error_code(error_code)
        .with_error_message(message)
}
