//! Creates an internal topic when it is first needed.

use std::rc::Rc;
use std::sync::Arc;

use crate::config::BrokerConfig;
use crate::log_throttle::warn_throttled;
use crate::metadata::{Command, NewTopic, Outcome, Refusal, Topic};
use crate::protocol::ErrorCode;
use crate::server::shard::Shard;

/// The topic called `name`, which is created if it is missing.
pub async fn internal_topic(
    shard: &Rc<Shard>,
    name: &str,
    new: fn(&BrokerConfig) -> NewTopic,
) -> Result<Arc<Topic>, Refusal> {
    if let Some(topic) = shard.image().topic(name) {
        return Ok(topic.clone());
    }
    let command = Command::CreateTopics {
        topics: vec![new(shard.config())],
        validate_only: false,
    };
    let outcome = shard.submit(command).await;
    // Another request may have created it, in which case the command failed.
    if let Some(topic) = shard.image().topic(name) {
        return Ok(topic.clone());
    }
    let reason = match outcome {
        Ok(Outcome::Topics(mut results)) => results.pop().and_then(Result::err).map(|r| r.message),
        Ok(_) => None,
        Err(error) => Some(error.to_string()),
    };
    let message = format!("Cannot create {name}. {}", reason.unwrap_or_default());
    warn_throttled!("{message}");
    Err(Refusal::new(ErrorCode::CoordinatorNotAvailable, message))
}
