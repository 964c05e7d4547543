//! The `transaction.*` settings that the state machine acts on.

use crate::config::BrokerConfig;

#[derive(Clone, Copy, Debug)]
pub struct TransactionSettings {
    pub max_ids: usize,
    pub max_timeout_ms: i32,
    pub timeout_check_interval_ms: i64,
    pub id_expiration_ms: i64,
    pub expiration_check_interval_ms: i64,
}

impl From<&BrokerConfig> for TransactionSettings {
    fn from(config: &BrokerConfig) -> Self {
        Self {
            max_ids: config.max_transactional_ids_per_partition,
            max_timeout_ms: config.transaction_max_timeout_ms,
            timeout_check_interval_ms: config.transaction_timeout_check_interval_ms,
            id_expiration_ms: config.transactional_id_expiration_ms,
            expiration_check_interval_ms: config.transaction_expiration_check_interval_ms,
        }
    }
}
