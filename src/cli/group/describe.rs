//! `hayase group list` and `describe`: members and lag.

use std::io::Write;

use serde_json::{Value, json};

use crate::cli::output::{Output, Stop, json, or_dash, print_note, table, table_of};
use crate::cli::progress::with_progress;
use crate::client::{Admin, Error, GroupInfo};
use crate::escape::escaped;
use crate::metadata::OFFSETS_TOPIC;
use crate::tools::lag::{self, GroupLag, PartitionLag};
use crate::tools::values::format_duration;

#[derive(clap::Args)]
pub(in crate::cli) struct LagArgs {
    /// Also show the age of the oldest unread record, which takes fetching it
    #[arg(long)]
    time_lag: bool,
}

impl LagArgs {
    fn measure(
        &self,
        admin: &mut Admin,
        find: impl FnOnce(&mut Admin) -> Result<Vec<GroupLag>, Error>,
    ) -> Result<Vec<GroupLag>, Error> {
        with_progress("Measuring lag", || {
            let mut groups = find(admin)?;
            if self.time_lag {
                let budget = admin.connection().request_timeout;
                lag::add_time_lag(admin, &mut groups, budget)?;
            }
            Ok(groups)
        })
    }

    fn with_time(&self, mut object: Value, lag_ms: Option<i64>) -> Value {
        if self.time_lag {
            object["lag_ms"] = json!(lag_ms);
        }
        object
    }

    fn time_heading(&self) -> Option<&'static str> {
        self.time_lag.then_some("TIME-LAG")
    }

    fn time_cell(&self, lag_ms: Option<i64>) -> Option<String> {
        (self.time_lag).then(|| or_unknown(lag_ms.map(|it| format_duration(it as u64))))
    }

    fn group_json(&self, group: &GroupLag, members: Value) -> Value {
        let object = json!({
            "id": group.info.id,
            "type": type_of(&group.info),
            "protocol": group.info.kind.name(),
            "state": group.info.state,
            "members": members,
            "lag": group.lag(),
            "known_lag": group.known_lag(),
        });
        self.with_time(object, group.lag_ms())
    }

    pub(super) fn list(
        &self,
        admin: &mut Admin,
        out: &mut Output,
        as_json: bool,
    ) -> Result<(), Stop> {
        let groups = self.measure(admin, lag::all_groups)?;
        if let Some(down) = admin.leaderless_partition(OFFSETS_TOPIC)? {
            print_note(format_args!(
                "warning: {down} has no leader, so groups may be missing"
            ));
        }
        let members = |group: &GroupLag| group.error.is_none().then_some(group.info.members.len());
        if as_json {
            let entries =
                (groups.iter()).map(|group| self.group_json(group, json!(members(group))));
            return Ok(json(out, &Vec::from_iter(entries))?);
        }
        let headings = ["GROUP", "STATE", "MEMBERS", "TYPE", "LAG"].into_iter();
        let rows = groups.iter().map(|group| {
            let cells = [
                group.info.id.clone(),
                or_dash(Some(&group.info.state)),
                or_dash(members(group)),
                type_of(&group.info).to_owned(),
                total_lag(group),
            ];
            cells.into_iter().chain(self.time_cell(group.lag_ms()))
        });
        Ok(table_of(out, headings.chain(self.time_heading()), rows)?)
    }

    pub(super) fn describe(
        &self,
        admin: &mut Admin,
        id: &str,
        out: &mut Output,
        as_json: bool,
    ) -> Result<(), Stop> {
        let group = &self.measure(admin, |admin| Ok(vec![lag::one_group(admin, id)?]))?[0];
        let (info, is_share) = (&group.info, group.info.is_share_group());
        if let Some(error) = &group.error {
            print_note(format_args!("note: {error}"));
        }
        if !is_share {
            group.partitions.iter().for_each(warn_if_outside_log);
        }
        if as_json {
            let members = info.members.iter().map(|member| {
                json!({ "id": member.id, "instance_id": member.instance_id, "client_id": member.client_id, "host": member.host })
            });
            let partitions = (group.partitions.iter())
                .map(|each| self.with_time(partition_json(each, is_share), each.lag_ms));
            let members = group.error.is_none().then(|| Vec::from_iter(members));
            let mut report = self.group_json(group, json!(members));
            report["assignor"] = json!(Some(&info.assignor).filter(|name| !name.is_empty()));
            report["partitions"] = partitions.collect();
            return Ok(json(out, &report)?);
        }
        let (noun, offset, members) = match is_share {
            true => ("Share group", "START", "MEMBERS"),
            false => ("Group", "COMMITTED", "OWNER"),
        };
        let (state, assignor, lag) = (&info.state, or_dash(Some(&info.assignor)), total_lag(group));
        let summary = format!("{noun} {id}: {state}, assignor {assignor}, lag {lag}");
        writeln!(out, "{}\n", escaped(summary))?;
        print_members(info, out)?;
        let headings = ["TOPIC", "PARTITION", offset, "END", "LAG"].into_iter();
        let rows = group.partitions.iter().map(|each| {
            let cells = [
                each.partition.topic.clone(),
                each.partition.partition.to_string(),
                or_dash(each.offset),
                or_dash(each.log.as_ref().map(|log| log.end)),
                or_unknown(each.lag),
            ];
            let members = match is_share {
                true => each.members.len().to_string(),
                false => or_dash(each.members.last()),
            };
            (cells.into_iter().chain(self.time_cell(each.lag_ms))).chain([members])
        });
        Ok(table_of(
            out,
            headings.chain(self.time_heading()).chain([members]),
            rows,
        )?)
    }
}

/// A group that only stores offsets has no protocol type.
fn type_of(group: &GroupInfo) -> &str {
    match group.protocol_type.as_str() {
        "" => "consumer",
        named => named,
    }
}

fn or_unknown(value: Option<impl ToString>) -> String {
    value.map_or_else(|| "unknown".to_owned(), |value| value.to_string())
}

fn total_lag(group: &GroupLag) -> String {
    match (group.lag(), group.known_lag()) {
        (None, known @ 1..) => format!("unknown (at least {known})"),
        (lag, _) => or_unknown(lag),
    }
}

fn partition_json(each: &PartitionLag, is_share: bool) -> Value {
    let (start, end) = each.log.as_ref().map(|log| (log.start, log.end)).unzip();
    let mut object = match is_share {
        true => json!({ "share_start_offset": each.offset, "members": each.members }),
        false => {
            json!({ "committed_offset": each.offset, "start_offset": start, "owner": each.members.last() })
        }
    };
    object["topic"] = json!(each.partition.topic);
    object["partition"] = json!(each.partition.partition);
    object["end_offset"] = json!(end);
    object["lag"] = json!(each.lag);
    object
}

fn print_members(group: &GroupInfo, out: &mut Output) -> std::io::Result<()> {
    if group.members.is_empty() {
        return Ok(());
    }
    let rows = group.members.iter().map(|member| {
        [
            member.id.clone(),
            or_dash(member.instance_id.as_ref()),
            or_dash(Some(&member.client_id)),
            member.host.clone(),
            member.partitions.len().to_string(),
        ]
    });
    table(
        out,
        ["MEMBER", "INSTANCE", "CLIENT", "HOST", "PARTITIONS"],
        rows,
    )?;
    writeln!(out)
}

fn warn_if_outside_log(each: &PartitionLag) {
    let (partition, Some(committed), Some(log)) = (&each.partition, each.offset, &each.log) else {
        return;
    };
    let (start, end) = (log.start, log.end);
    if committed > end {
        // After an unclean election a log gives those offsets out again.
        print_note(format_args!(
            "warning: {partition} ends at {end}, before the committed offset {committed}, \
             so the group may skip new records; see `hayase group reset`"
        ));
    } else if committed < start {
        print_note(format_args!(
            "warning: {partition} starts at {start}, after the committed offset {committed}, \
             so the records in between were deleted before the group read them"
        ));
    }
}
