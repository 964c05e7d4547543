//! The syntax of `controller.quorum.voters` and `controller.quorum.bootstrap.servers`.

use super::list::items;
use super::listeners::Endpoint;
use crate::protocol::NodeId;

/// An entry of `controller.quorum.voters`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Voter {
    pub id: NodeId,
    pub host: String,
    pub port: u16,
}

pub(super) fn parse(list: &str) -> Result<Vec<Voter>, String> {
    let mut voters: Vec<Voter> = Vec::new();
    for item in items(list) {
        let parts = item.split_once('@').and_then(|(id, address)| {
            let id = id.parse().ok().filter(|&id| id >= 0)?;
            Some((NodeId(id), Endpoint::parse(&format!("VOTER://{address}"))?))
        });
        let Some((id, Endpoint { host, port, .. })) = parts else {
            return Err(format!(
                "{item:?} is not of the form ID@HOST:PORT, as 1@localhost:9093 is"
            ));
        };
        if voters.iter().any(|other| other.id == id) {
            return Err(format!("node {id} is listed twice"));
        }
        if (voters.iter()).any(|other| other.host == host && other.port == port) {
            return Err(format!("two voters have the address of {item}"));
        }
        if port == 0 || host.is_empty() {
            return Err(format!(
                "{item} needs a host and a port that other nodes can connect to"
            ));
        }
        voters.push(Voter { id, host, port });
    }
    Ok(voters)
}

pub(super) fn parse_addresses(list: &str) -> Result<Vec<Endpoint>, String> {
    let parse = |item: &str| {
        let endpoint = Endpoint::parse(&format!("CONTROLLER://{item}"));
        (endpoint.filter(|it| it.port != 0 && !it.host.is_empty()))
            .ok_or_else(|| format!("{item:?} is not of the form HOST:PORT, as localhost:9093 is"))
    };
    items(list).map(parse).collect()
}
