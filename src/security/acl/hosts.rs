//! The hosts that an ACL is for.

use std::net::IpAddr;

use super::WILDCARD;

/// `*`, an IP address, or a range such as `10.0.0.0/8`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hosts {
    All,
    /// The addresses that share their first `bits` with `base`.
    Range {
        base: IpAddr,
        bits: u32,
    },
    /// Kafka stores any other text too, such as a host's name, and no client ever matches it.
    Nowhere,
}

impl Hosts {
    /// `None` for text that has a `/` but is not a valid CIDR range.
    pub fn parse(text: &str) -> Option<Self> {
        if text == WILDCARD {
            return Some(Self::All);
        }
        let Some((base, bits)) = text.split_once('/') else {
            return Some(text.parse::<IpAddr>().map_or(Self::Nowhere, |address| {
                let base = address.to_canonical();
                let bits = width(base);
                Self::Range { base, bits }
            }));
        };
        let (base, bits) = (base.parse().ok()?, bits.parse().ok()?);
        (bits <= width(base)).then_some(Self::Range { base, bits })
    }

    pub(super) fn contains(self, host: IpAddr) -> bool {
        let Self::Range { base, bits } = self else {
            return self == Self::All;
        };
        let shared_bits = match (base, host) {
            (IpAddr::V4(base), IpAddr::V4(host)) => {
                (base.to_bits() ^ host.to_bits()).leading_zeros()
            }
            (IpAddr::V6(base), IpAddr::V6(host)) => {
                (base.to_bits() ^ host.to_bits()).leading_zeros()
            }
            _ => return false,
        };
        shared_bits >= bits
    }
}

fn width(address: IpAddr) -> u32 {
    if address.is_ipv4() { 32 } else { 128 }
}
