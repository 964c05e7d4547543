//! A URL of the issuer: HTTP, HTTPS or a file.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD as BASE64, Engine};
use ureq::http::Uri;
use ureq::unversioned::resolver::DefaultResolver;
use ureq::unversioned::transport::{Connector, TcpConnector};

use super::https::HttpsConnector;
use crate::security::tls::{self, TlsSettings};
use crate::security::{Secret, SecurityError, SettingLookup, files};

const DEFAULT_TIMEOUT_MS: u64 = 5000;
const MAX_BODY_BYTES: u64 = 1 << 20;
/// librdkafka's name for the issuer's authorities.
const AUTHORITIES: &str = "https.ca.location";

/// The options of an OAuthBearerLoginModule.
pub type JaasOptions = BTreeMap<String, Secret>;

#[derive(Clone)]
pub(super) enum Endpoint {
    File(PathBuf),
    Http(ureq::Agent, Uri),
}

#[derive(Debug, thiserror::Error)]
pub(super) enum FetchError {
    /// The issuer has refused the request, and would do so again.
    #[error("{0}")]
    Refused(String),
    #[error("{0}")]
    Unavailable(String),
}

impl Endpoint {
    /// The URL in the setting `key`. As in Kafka, the JAAS options may name a trust store for it.
    pub fn read(
        key: &str,
        get: SettingLookup<'_>,
        jaas: &JaasOptions,
    ) -> Result<Self, SecurityError> {
        let url = get(key).unwrap_or_default();
        if let Some(path) = url.strip_prefix("file:") {
            return Ok(Self::File(path.strip_prefix("//").unwrap_or(path).into()));
        }
        let uri = url.parse::<Uri>().ok();
        let uri = uri.filter(|it| matches!(it.scheme_str(), Some("http" | "https")));
        let problem = "expected a URL that starts with https://, http:// or file:";
        let uri = uri.ok_or_else(|| SecurityError::new(key, problem))?;
        let timeout = |key| {
            let given = get(key).and_then(|it| it.parse().ok());
            Duration::from_millis(given.unwrap_or(DEFAULT_TIMEOUT_MS).min(u32::MAX.into()))
        };
        let total =
            timeout("sasl.login.connect.timeout.ms") + timeout("sasl.login.read.timeout.ms");
        let config = (ureq::Agent::config_builder())
            .timeout_global(Some(total))
            .http_status_as_error(false)
            .max_idle_connections(0)
            .max_redirects(0)
            .proxy(None)
            .build();
        if uri.scheme_str() == Some("http") {
            return Ok(Self::Http(config.into(), uri));
        }
        let option = |key: &str| match key {
            "ssl.ca.location" => get(AUTHORITIES),
            _ => jaas.get(key).map(|it| it.expose()),
        };
        let tls = HttpsConnector(TlsSettings::read(&option)?.open()?.connector()?);
        let connector = ().chain(TcpConnector::default()).chain(tls);
        Ok(Self::Http(
            ureq::Agent::with_parts(config, connector, DefaultResolver::default()),
            uri,
        ))
    }

    /// Reads the file or gets the URL. With `post`, posts its form with its user and password.
    pub fn fetch(&self, post: Option<(&str, &[(&str, &str)])>) -> Result<String, FetchError> {
        let (agent, uri) = match self {
            Self::Http(agent, uri) => (agent, uri),
            Self::File(path) => {
                let unreadable = |it| FetchError::Refused(format!("cannot read {path:?}: {it}"));
                return Ok(files::text(&files::read(path).map_err(unreadable)?));
            }
        };
        let host = uri.host().unwrap_or_default();
        let unavailable = |error: ureq::Error| {
            let cause = match &error {
                ureq::Error::Io(error) => error.get_ref().and_then(|it| it.downcast_ref()),
                _ => None,
            };
            match cause {
                Some(it @ rustls::Error::InvalidCertificate(_)) => {
                    FetchError::Refused(format!("{host}: {}", tls::explain(it)))
                }
                _ => FetchError::Unavailable(format!("{host}: {error}")),
            }
        };
        let response = match post {
            None => agent.get(uri).header("Accept", "application/json").call(),
            Some((login, form)) => (agent.post(uri).header("Accept", "application/json"))
                .header("Authorization", format!("Basic {}", BASE64.encode(login)))
                .send_form(form.iter().copied()),
        };
        let (head, body) = response.map_err(unavailable)?.into_parts();
        let body = body.into_with_config().limit(MAX_BODY_BYTES).read_to_vec();
        let body = files::text(&body.map_err(unavailable)?);
        if head.status.is_success() {
            return Ok(body);
        }
        // Only the code of the error, since a description may repeat a secret.
        let error = serde_json::from_str::<serde_json::Value>(&body).unwrap_or_default();
        let code = error["error"].as_str().map(|it| format!(" ({it:?})"));
        let answer = format!(
            "{host} answered {}{}",
            head.status,
            code.unwrap_or_default()
        );
        Err(match head.status.as_u16() {
            408 | 429 | 500.. => FetchError::Unavailable(answer),
            _ => FetchError::Refused(answer),
        })
    }
}
