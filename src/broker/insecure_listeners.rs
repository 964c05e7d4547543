//! The start-up warnings about listeners without authentication.

use std::net::SocketAddr;

use crate::security::{Listener, Listeners};

/// `addresses` are those of the client listeners, in order. A single-node broker has no `quorum`.
pub fn insecure_listener_warnings(
    listeners: &Listeners,
    addresses: &[SocketAddr],
    quorum: Option<SocketAddr>,
) -> Vec<String> {
    let mut warnings = Vec::new();
    let is_remote = |address: &SocketAddr| !address.ip().to_canonical().is_loopback();
    for (listener, address) in listeners.clients.iter().zip(addresses) {
        if is_remote(address) && !listener.settings.authenticates() {
            warnings.push(format!(
                "listener {} on {address} has no authentication, and other machines may reach it; \
                 use SASL, or SSL with ssl.client.auth=required",
                listener.settings.name
            ));
        }
    }
    let Some(address) = quorum else {
        return warnings;
    };
    let identifies = |listener: &Listener| listener.settings.identifies();
    let has_security = listeners.clients.iter().any(|it| identifies(it));
    if !identifies(&listeners.quorum) && (has_security || is_remote(&address)) {
        warnings.push(format!(
            "the quorum's listener {} on {address} has no authentication: whoever reaches it \
             controls the cluster and can read its credentials",
            listeners.quorum.settings.name
        ));
    }
    if !identifies(&listeners.inter_broker) && has_security {
        warnings.push(format!(
            "the inter-broker listener {} has no authentication: whoever reaches it can act as a \
             follower",
            listeners.inter_broker.settings.name
        ));
    }
    warnings
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::{Sources, load};

    #[test]
    fn only_an_unauthenticated_listener_beyond_loopback_gets_a_warning() {
        let warning_counts = |protocol: &str, address: &str| {
            let flags = vec![("listeners".to_owned(), format!("{protocol}://:1"))];
            let (config, _) = load(Sources {
                flags,
                ..Sources::default()
            })
            .unwrap();
            let (listeners, address) = (config.open_listeners().unwrap(), address.parse().unwrap());
            [None, Some(address)]
                .map(|quorum| insecure_listener_warnings(&listeners, &[address], quorum).len())
        };
        assert_eq!(warning_counts("PLAINTEXT", "[::1]:1"), [0, 0]);
        assert_eq!(warning_counts("PLAINTEXT", "0.0.0.0:1"), [1, 2]);
        assert_eq!(warning_counts("SASL_PLAINTEXT", "0.0.0.0:1"), [0, 1]);
    }
}
