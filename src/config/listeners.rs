//! The syntax of `listeners` and `advertised.listeners`.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};

use super::list::items;

/// A named address, as in `PLAINTEXT://localhost:9092`.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Endpoint {
    /// The listener's name, in upper case.
    pub name: String,
    /// A name or an address, without brackets. In a listener, empty means every interface.
    pub host: String,
    pub port: u16,
}

impl Endpoint {
    /// Whether the host stands for every interface, so that no client could connect to it.
    pub fn is_wildcard(&self) -> bool {
        let address = self.host.parse::<IpAddr>();
        self.host.is_empty() || address.is_ok_and(|address| address.to_canonical().is_unspecified())
    }

    /// Whether only this machine can reach the host. No name but `localhost` is recognized.
    pub(super) fn is_loopback(&self) -> bool {
        let address = self.host.parse::<IpAddr>();
        self.host.eq_ignore_ascii_case("localhost")
            || address.is_ok_and(|address| address.to_canonical().is_loopback())
    }

    pub(super) fn parse(text: &str) -> Option<Self> {
        let (name, address) = text.split_once("://")?;
        let (host, port) = address.rsplit_once(':')?;
        let is_word = |text: &str| {
            text.chars()
                .all(|c| c.is_ascii_alphanumeric() || matches!(c, '.' | '_' | '-'))
        };
        let host = match host
            .strip_prefix('[')
            .and_then(|host| host.strip_suffix(']'))
        {
            Some(inner) => inner
                .split('%')
                .next()?
                .parse::<Ipv6Addr>()
                .is_ok()
                .then_some(inner)?,
            None => is_word(host).then_some(host)?,
        };
        (!name.is_empty() && is_word(name) && host.len() <= 255).then_some(Self {
            name: name.to_ascii_uppercase(),
            host: host.to_owned(),
            port: port.parse().ok()?,
        })
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, host, port } = self;
        if host.contains(':') {
            write!(f, "{name}://[{host}]:{port}")
        } else {
            write!(f, "{name}://{host}:{port}")
        }
    }
}

pub(super) fn parse(list: &str) -> Result<Vec<Endpoint>, String> {
    let mut endpoints: Vec<Endpoint> = Vec::new();
    for item in items(list) {
        let endpoint = Endpoint::parse(item).ok_or_else(|| {
            format!(
                "{item:?} is not of the form NAME://HOST:PORT, as PLAINTEXT://localhost:9092 is"
            )
        })?;
        if endpoints.iter().any(|other| other.name == endpoint.name) {
            return Err(format!("two listeners are named {}", endpoint.name));
        }
        endpoints.push(endpoint);
    }
    Ok(endpoints)
}
