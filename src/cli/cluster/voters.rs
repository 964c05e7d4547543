//! `hayase cluster quorum`, `add-voter` and `remove-voter`: the members of the metadata quorum.

use std::io::Write;

use serde_json::json;

use crate::cli::output::{Output, PlanReport, Stop, ids, json, or_dash, table};
use crate::client::{Admin, QuorumInfo, QuorumMember};
use crate::protocol::TopicId;

#[derive(clap::Args)]
pub(in crate::cli) struct Voter {
    /// Its node.id
    id: i32,
    /// Its directory id, if `hayase cluster quorum` lists the node more than once
    #[arg(long, value_name = "ID", allow_hyphen_values = true)]
    directory_id: Option<String>,
    /// Carry the plan out
    #[arg(long)]
    execute: bool,
}

#[derive(clap::Args)]
pub(in crate::cli) struct NewVoter {
    #[command(flatten)]
    voter: Voter,
    /// Its controller listener, which only Apache Kafka must be told
    #[arg(long, value_name = "NAME://HOST:PORT", value_parser = parse_listener)]
    listener: Option<(String, String, u16)>,
}

fn parse_listener(text: &str) -> Result<(String, String, u16), &'static str> {
    let parse = || {
        let (name, address) = text.split_once("://")?;
        let (host, port) = address.rsplit_once(':')?;
        Some((
            name.to_owned(),
            host.trim_matches(['[', ']']).to_owned(),
            port.parse().ok()?,
        ))
    };
    parse().ok_or("expected NAME://HOST:PORT")
}

fn quorum(admin: &mut Admin) -> Result<QuorumInfo, Stop> {
    (admin.quorum()?).ok_or_else(|| Stop::Failed("the cluster has no controller".to_owned()))
}

/// Kafka's tools print every id in the same way.
fn directory_id(member: &QuorumMember) -> Option<String> {
    (!member.directory.is_nil()).then(|| TopicId(member.directory).to_string())
}

pub(super) fn describe(admin: &mut Admin, out: &mut Output, as_json: bool) -> Result<(), Stop> {
    let quorum = quorum(admin)?;
    let role = |member: &QuorumMember| match member.is_voter {
        true if member.id == quorum.leader => "controller",
        true => "voter",
        false => "observer",
    };
    let members = quorum.members.iter();
    if as_json {
        let members = members.map(|it| json!({ "id": it.id, "directory_id": directory_id(it), "role": role(it), "lag": it.lag }));
        let report = json!({ "controller": quorum.leader, "term": quorum.term, "members": Vec::from_iter(members) });
        return Ok(json(out, &report)?);
    }
    writeln!(out, "Controller {}, term {}\n", quorum.leader, quorum.term)?;
    let rows = members.map(|it| {
        [
            it.id.to_string(),
            or_dash(directory_id(it)),
            role(it).to_owned(),
            or_dash(it.lag),
        ]
    });
    Ok(table(out, ["NODE", "DIRECTORY-ID", "ROLE", "LAG"], rows)?)
}

impl NewVoter {
    pub(super) fn add(
        self,
        admin: &mut Admin,
        out: &mut Output,
        as_json: bool,
    ) -> Result<(), Stop> {
        self.voter
            .change(false, admin, out, as_json, |admin, member| {
                admin.add_voter(member, self.listener.as_ref())
            })
    }
}

impl Voter {
    pub(super) fn remove(
        self,
        admin: &mut Admin,
        out: &mut Output,
        as_json: bool,
    ) -> Result<(), Stop> {
        self.change(true, admin, out, as_json, Admin::remove_voter)
    }

    fn change(
        &self,
        is_voter: bool,
        admin: &mut Admin,
        out: &mut Output,
        as_json: bool,
        apply: impl FnOnce(&mut Admin, &QuorumMember) -> Result<(), crate::client::Error>,
    ) -> Result<(), Stop> {
        let (id, quorum) = (self.id, quorum(admin)?);
        let matching = quorum.members.iter().filter(|it| {
            (it.id, it.is_voter) == (id, is_voter)
                && (self.directory_id.is_none() || self.directory_id == directory_id(it))
        });
        let refuse = |why: &str| {
            Err(Stop::Failed(format!(
                "node {id} {why}; see `hayase cluster quorum`"
            )))
        };
        let member = match Vec::from_iter(matching)[..] {
            [only] if only.directory.is_nil() => {
                return refuse("has no directory id, as with controller.quorum.voters");
            }
            [only] => only,
            [] if is_voter => return refuse("is not a voter"),
            [] if quorum.voters.contains(&id) => return refuse("is a voter already"),
            [] => return refuse("does not follow the quorum: start it first"),
            _ => return refuse("has several directory ids: choose one with --directory-id"),
        };
        let mut voters = quorum.voters.clone();
        voters.retain(|it| *it != id);
        voters.extend((!is_voter).then_some(id));
        voters.sort_unstable();
        let report = PlanReport {
            execute: self.execute,
            flags: "--execute",
            json: as_json.then(|| json!({ "voters": quorum.voters, "new_voters": voters })),
            done: format!("{} voter {id}.", if is_voter { "Removed" } else { "Added" }),
        };
        let row = [ids(&quorum.voters), ids(&voters)];
        report.run(
            out,
            |out| table(out, ["VOTERS", "NEW-VOTERS"], [row]),
            || Ok(apply(admin, member)?),
        )
    }
}
