//! Checks a peer's certificate against the trust store: its chain, dates, purpose and host name.

use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::verify_server_name;
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{
    CertificateError, DigitallySignedStruct, DistinguishedName, Error, OtherError, RootCertStore,
    SignatureScheme,
};
use webpki::{EndEntityCert, KeyUsage};

use super::certificate::{AgainstOriginal, Certificate, Rewritten};

/// The contents of a trust store.
#[derive(Debug)]
pub(super) struct Trusted {
    /// A peer may present one of these itself, whoever has signed it.
    certificates: Vec<CertificateDer<'static>>,
    subjects: Vec<DistinguishedName>,
    authorities: RootCertStore,
}

impl Trusted {
    /// Skips what is no certificate. `None` if that leaves nothing.
    pub fn new(certificates: Vec<CertificateDer<'static>>) -> Option<Self> {
        let is_authority =
            |it: &&CertificateDer<'_>| Certificate::parse(it).is_ok_and(|it| it.is_authority());
        let (mut all, mut authorities) = (RootCertStore::empty(), RootCertStore::empty());
        all.add_parsable_certificates(certificates.iter().cloned());
        authorities.add_parsable_certificates(certificates.iter().filter(is_authority).cloned());
        (!all.is_empty()).then(|| Self {
            subjects: all.subjects(),
            certificates,
            authorities,
        })
    }
}

#[derive(Debug)]
pub(super) struct PeerVerifier {
    pub trusted: Arc<Trusted>,
    pub algorithms: WebPkiSupportedAlgorithms,
    /// Of a server.
    pub checks_host_name: bool,
    /// Of a client.
    pub requires_certificate: bool,
}

/// `host` is the name that a server's certificate is about to be checked for.
pub(super) fn rewritten(certificate: &[u8], host: Option<&str>) -> Result<Rewritten, Error> {
    let rewrite = || {
        let mut certificate = Certificate::parse(certificate)?;
        host.map_or(Ok(()), |host| certificate.spell_out_host(host))?;
        certificate.rewrite()
    };
    Ok(rewrite().map_err(|_| CertificateError::BadEncoding)?)
}

impl PeerVerifier {
    /// As for a server, whatever its name.
    pub fn verify_issuer(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
    ) -> Result<(), Error> {
        let forms = (certificate, &rewritten(certificate, None)?);
        Ok(self.verify_chain(
            forms,
            intermediates,
            KeyUsage::server_auth(),
            UnixTime::now(),
        )?)
    }

    fn verify_chain(
        &self,
        (original, rewritten): (&CertificateDer<'_>, &Rewritten),
        intermediates: &[CertificateDer<'_>],
        usage: KeyUsage,
        now: UnixTime,
    ) -> Result<(), CertificateError> {
        let all = self.algorithms.all.iter();
        let algorithms = Vec::from_iter(all.map(|it| AgainstOriginal(rewritten, *it)));
        let algorithms = Vec::from_iter(algorithms.iter().map(|it| it as _));
        let roots = &self.trusted.authorities.roots;
        let verified = EndEntityCert::try_from(&rewritten.der).and_then(|it| {
            (it.verify_for_usage(&algorithms, roots, intermediates, now, usage, None, None))
                .map(drop)
        });
        use webpki::Error as Webpki;
        Err(match verified {
            Ok(()) => return Ok(()),
            Err(Webpki::CertExpired { .. } | Webpki::InvalidCertValidity) => {
                CertificateError::Expired
            }
            Err(Webpki::CertNotValidYet { .. }) => CertificateError::NotValidYet,
            Err(Webpki::RequiredEkuNotFoundContext(_)) => CertificateError::InvalidPurpose,
            // webpki checks the dates and the purpose before it looks for an issuer.
            Err(Webpki::UnknownIssuer | Webpki::InvalidSignatureForPublicKey)
                if self.trusted.certificates.contains(original) =>
            {
                return Ok(());
            }
            Err(Webpki::UnknownIssuer) => CertificateError::UnknownIssuer,
            Err(Webpki::InvalidSignatureForPublicKey) => CertificateError::BadSignature,
            Err(other) => CertificateError::Other(OtherError(Arc::new(other))),
        })
    }
}

/// The methods that both of rustls's traits have.
macro_rules! handshake_signatures {
    () => {
        handshake_signatures!(verify_tls12_signature);
        handshake_signatures!(verify_tls13_signature);

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            self.algorithms.supported_schemes()
        }
    };
    ($verify:ident) => {
        fn $verify(
            &self,
            message: &[u8],
            certificate: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            let certificate = rewritten(certificate, None)?.der;
            $verify(message, &certificate, signature, &self.algorithms)
        }
    };
}

impl ServerCertVerifier for PeerVerifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let host = match name {
            ServerName::DnsName(host) if self.checks_host_name => Some(host.as_ref()),
            _ => None,
        };
        let (rewritten, usage) = (rewritten(certificate, host)?, KeyUsage::server_auth());
        self.verify_chain((certificate, &rewritten), intermediates, usage, now)?;
        if self.checks_host_name {
            verify_server_name(&ParsedCertificate::try_from(&rewritten.der)?, name)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    handshake_signatures!();
}

impl ClientCertVerifier for PeerVerifier {
    fn client_auth_mandatory(&self) -> bool {
        self.requires_certificate
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &self.trusted.subjects
    }

    fn verify_client_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        let (rewritten, usage) = (rewritten(certificate, None)?, KeyUsage::client_auth());
        self.verify_chain((certificate, &rewritten), intermediates, usage, now)?;
        Ok(ClientCertVerified::assertion())
    }

    handshake_signatures!();
}
