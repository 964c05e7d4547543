//! Keeps other web sites from using the console through their visitors' browsers.

use hyper::HeaderMap;
use hyper::header::{HOST, ORIGIN};
use hyper::http::uri::Authority;
use rustls::client::verify_server_name;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::server::ParsedCertificate;

use super::error::ApiError;

pub struct Guard {
    /// The console's own, if it serves TLS.
    pub certificate: Option<CertificateDer<'static>>,
}

impl Guard {
    pub fn scheme(&self) -> &'static str {
        self.certificate.as_ref().map_or("http", |_| "https")
    }

    /// Against DNS rebinding: a site whose name resolves to this machine still sends that name.
    /// The port may be any, so that a forwarded one works.
    pub fn check_host(&self, headers: &HeaderMap) -> Result<(), ApiError> {
        let authority = host(headers).parse::<Authority>();
        match authority.is_ok_and(|it| self.is_own_name(it.host().trim_matches(['[', ']']))) {
            true => Ok(()),
            false => Err(ApiError::forbidden(
                "the Host must be localhost, a loopback address, or a name in the console's certificate",
            )),
        }
    }

    fn is_own_name(&self, name: &str) -> bool {
        let is_certified = |certificate| {
            let certificate = ParsedCertificate::try_from(certificate).ok()?;
            verify_server_name(&certificate, &ServerName::try_from(name).ok()?).ok()
        };
        name.eq_ignore_ascii_case("localhost")
            || name
                .parse()
                .is_ok_and(|ip: std::net::IpAddr| ip.is_loopback())
            || self.certificate.as_ref().and_then(is_certified).is_some()
    }

    /// Against request forgery. A browser names the requesting page in `Origin` with each POST, and
    /// its relation to the console in `Sec-Fetch-Site`. Other programs send neither.
    pub fn check_origin(&self, headers: &HeaderMap) -> Result<(), ApiError> {
        let own = format!("{}://{}", self.scheme(), host(headers));
        let site = headers.get("sec-fetch-site");
        let is_own = headers.get(ORIGIN).is_none_or(|origin| *origin == own)
            && site.is_none_or(|site| site == "same-origin" || site == "none");
        match is_own {
            true => Ok(()),
            false => Err(ApiError::forbidden("the request comes from another site")),
        }
    }
}

fn host(headers: &HeaderMap) -> &str {
    let host = headers.get(HOST).and_then(|host| host.to_str().ok());
    host.unwrap_or_default()
}
