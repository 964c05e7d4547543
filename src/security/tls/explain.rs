//! Error messages for TLS failures, with advice for the operator.

use rustls::{AlertDescription as Alert, CertificateError as Bad, Error};

/// What went wrong, and where to look.
pub fn explain(error: &Error) -> String {
    let advice = match error {
        Error::InvalidMessage(_) | Error::InappropriateMessage { .. } => {
            "the other side may not be speaking TLS; compare security.protocol with the listener"
        }
        Error::NoCertificatesPresented | Error::AlertReceived(Alert::CertificateRequired) => {
            "the listener requires a client certificate; see ssl.keystore.location"
        }
        Error::InvalidCertificate(Bad::UnknownIssuer | Bad::BadSignature) => {
            "no authority (CA:TRUE) in ssl.truststore.location has signed it"
        }
        Error::InvalidCertificate(Bad::NotValidForName | Bad::NotValidForNameContext { .. }) => {
            "the host must be among its subject alternative names, unless \
             ssl.endpoint.identification.algorithm is empty"
        }
        Error::InvalidCertificate(Bad::InvalidPurpose | Bad::InvalidPurposeContext { .. }) => {
            "a node's certificate needs both serverAuth and clientAuth, and a client's clientAuth"
        }
        Error::AlertReceived(
            Alert::UnknownCA
            | Alert::BadCertificate
            | Alert::CertificateUnknown
            | Alert::CertificateExpired
            | Alert::UnsupportedCertificate
            | Alert::DecryptError,
        ) => "the other side does not accept our certificate",
        Error::PeerIncompatible(_)
        | Error::AlertReceived(Alert::ProtocolVersion | Alert::HandshakeFailure) => {
            "compare ssl.enabled.protocols and ssl.cipher.suites on both sides"
        }
        _ => return format!("TLS failed: {error}"),
    };
    format!("TLS failed: {error}: {advice}")
}
