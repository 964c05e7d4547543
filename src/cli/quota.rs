//! `hayase quota`: the limits on users, client ids and addresses.

use serde_json::{Map, Value, json};

use super::Failure;
use super::options::{AdminArgs, parse_setting_pair};
use super::output::{Output, Stop, json, table};
use crate::client::{Admin, Quota, QuotaEntity};
use crate::tools::names::nearest;
use crate::tools::values::format_setting;

pub(super) const EXAMPLES: &str = "\
Examples:
  hayase quota set --user alice producer_byte_rate=1MiB consumer_byte_rate=2MiB
  hayase quota set --default-user --client-id backfill request_percentage=20
  hayase quota set --default-ip connection_creation_rate=50
  hayase quota list
  hayase quota unset --user alice producer_byte_rate";

const NAMES: [&str; 5] = [
    "producer_byte_rate",
    "consumer_byte_rate",
    "request_percentage",
    "controller_mutation_rate",
    "connection_creation_rate",
];
/// The entity types, as the protocol names them.
const TYPES: [&str; 3] = ["user", "client-id", "ip"];

#[derive(clap::Subcommand)]
pub(super) enum Action {
    /// List the quotas, or those that name a user, a client id or an address
    #[command(after_help = "Example:\n  hayase quota list --user alice")]
    List(EntityArgs),
    /// Set quotas, which each broker applies by itself
    #[command(after_help = "Example:\n  hayase quota set --user alice producer_byte_rate=1MiB")]
    Set {
        #[command(flatten)]
        entity: EntityArgs,
        /// producer_byte_rate, consumer_byte_rate, request_percentage, controller_mutation_rate or
        /// connection_creation_rate
        #[arg(required = true, value_name = "NAME=VALUE", value_parser = parse_quota)]
        quotas: Vec<(String, f64)>,
    },
    /// Remove quotas
    #[command(after_help = "Example:\n  hayase quota unset --user alice producer_byte_rate")]
    Unset {
        #[command(flatten)]
        entity: EntityArgs,
        /// The quotas' names
        #[arg(required = true, value_parser = parse_name)]
        names: Vec<String>,
    },
}

#[derive(clap::Args)]
pub(super) struct EntityArgs {
    /// A user's name, without `User:`
    #[arg(long, value_name = "NAME", conflicts_with = "default_user")]
    user: Option<String>,
    /// Each user that has no quota of its own
    #[arg(long)]
    default_user: bool,
    /// A client id
    #[arg(long, value_name = "ID", conflicts_with = "default_client_id")]
    client_id: Option<String>,
    /// Each client id that has no quota of its own
    #[arg(long)]
    default_client_id: bool,
    /// An address
    #[arg(long, value_name = "ADDRESS", conflicts_with = "default_ip")]
    ip: Option<String>,
    /// Each address that has no quota of its own
    #[arg(long)]
    default_ip: bool,
}

impl EntityArgs {
    fn entity(self) -> QuotaEntity {
        let given = [
            (self.user, self.default_user),
            (self.client_id, self.default_client_id),
            (self.ip, self.default_ip),
        ];
        let named = (TYPES.into_iter().zip(given))
            .filter(|(_, (name, is_default))| name.is_some() || *is_default);
        named
            .map(|(kind, (name, _))| (kind.to_owned(), name))
            .collect()
    }
}

fn parse_name(name: &str) -> Result<String, String> {
    match nearest(name, NAMES) {
        _ if NAMES.contains(&name) => Ok(name.to_owned()),
        Some(meant) => Err(format!("there is no such quota; did you mean {meant}?")),
        None => Err(format!("expected one of {}", NAMES.join(", "))),
    }
}

fn parse_quota(text: &str) -> Result<(String, f64), String> {
    let (name, value) = parse_setting_pair(text)?;
    let name = parse_name(&name)?;
    let number = value.trim().trim_end_matches('%').parse::<f64>().ok();
    let number = number.filter(|it| it.is_finite() && *it > 0.0);
    Ok((name, number.ok_or("expected a number above 0")?))
}

pub(super) fn run(args: AdminArgs<Action>) -> Result<(), Failure> {
    args.run(|action, admin, out, as_json| match action {
        Action::List(filter) => print(&admin.quotas(&filter.entity())?, out, as_json),
        Action::Set { entity, quotas } => {
            let changes = quotas.into_iter().map(|(name, value)| (name, Some(value)));
            change(admin, entity.entity(), changes.collect(), out, as_json)
        }
        Action::Unset { entity, names } => {
            let changes = names.into_iter().map(|name| (name, None));
            change(admin, entity.entity(), changes.collect(), out, as_json)
        }
    })
}

/// Prints the quotas that the entity has afterwards.
fn change(
    admin: &mut Admin,
    entity: QuotaEntity,
    changes: Vec<(String, Option<f64>)>,
    out: &mut Output,
    as_json: bool,
) -> Result<(), Stop> {
    if entity.is_empty() {
        let options = "--user, --client-id, --ip or one of their --default forms";
        return Err(Stop::Usage(format!(
            "say whose quota it is, with {options}"
        )));
    }
    // Read first, since a broker may learn of the change after it has been confirmed.
    let before = admin
        .quotas(&entity)?
        .into_iter()
        .find(|it| it.entity == entity);
    let mut values = before.map(|it| it.values).unwrap_or_default();
    for (name, value) in &changes {
        match value {
            Some(value) => _ = values.insert(name.clone(), *value),
            None if values.remove(name).is_some() => {}
            None => {
                return Err(Stop::Failed(format!(
                    "no {name} is set there; see `hayase quota list`"
                )));
            }
        }
    }
    admin.alter_quotas(&entity, &changes)?;
    print(&[Quota { entity, values }], out, as_json)
}

fn print(quotas: &[Quota], out: &mut Output, as_json: bool) -> Result<(), Stop> {
    if as_json {
        let entries = quotas.iter().map(|quota| {
            let number = |it: f64| {
                if it.fract() == 0.0 {
                    json!(it as i64)
                } else {
                    json!(it)
                }
            };
            let values = quota
                .values
                .iter()
                .map(|(name, it)| (name.clone(), number(*it)));
            json!({ "entity": quota.entity, "quotas": Map::<_, Value>::from_iter(values) })
        });
        return Ok(json(out, &Vec::from_iter(entries))?);
    }
    let rows = quotas.iter().flat_map(|quota| {
        quota.values.iter().map(|(name, value)| {
            let [user, client_id, ip] = TYPES.map(|kind| match quota.entity.get(kind) {
                Some(name) => name.as_deref().unwrap_or("(default)").to_owned(),
                None => "-".to_owned(),
            });
            [
                user,
                client_id,
                ip,
                name.clone(),
                format_setting(name, &value.to_string()),
            ]
        })
    });
    Ok(table(
        out,
        ["USER", "CLIENT-ID", "IP", "QUOTA", "VALUE"],
        rows,
    )?)
}
