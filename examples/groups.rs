//! Two members of one group share a topic's partitions, while a second group reads everything.
//!
//!     cargo run --example groups [HOST:PORT]

use std::time::Duration;

use hayase::client::{
    Admin, Error, GroupConfig, GroupConsumer, NewTopic, OffsetReset, Producer, ProducerConfig,
    ProducerRecord,
};

const PARTITIONS: usize = 4;
const RECORDS: usize = 100;
const POLL: Duration = Duration::from_millis(10);

fn join(bootstrap: &str, group: &str, topic: &str) -> Result<GroupConsumer, Error> {
    let mut config = GroupConfig::new(bootstrap, group);
    config.consumer.reset = OffsetReset::Earliest;
    let mut member = GroupConsumer::connect(config)?;
    member.subscribe([topic])?;
    Ok(member)
}

pub fn run(bootstrap: &str) -> Result<Vec<String>, Error> {
    let [topic, billing, audit] =
        ["payments", "billing", "audit"].map(|name| format!("{name}-{}", std::process::id()));
    let mut admin = Admin::connect(bootstrap)?;
    admin.create_topic(&NewTopic::new(&topic).partitions(PARTITIONS as i32))?;

    // Members are usually processes of their own. Here one thread polls them in turn.
    let mut members = [
        (
            "billing, first member",
            join(bootstrap, &billing, &topic)?,
            PARTITIONS / 2,
            0,
        ),
        (
            "billing, second member",
            join(bootstrap, &billing, &topic)?,
            PARTITIONS / 2,
            0,
        ),
        ("audit", join(bootstrap, &audit, &topic)?, PARTITIONS, 0),
    ];
    while members
        .iter()
        .any(|(_, member, share, _)| member.assignment().len() != *share)
    {
        for (_, member, ..) in &mut members {
            member.poll(POLL)?;
        }
    }

    let producer = Producer::connect(ProducerConfig::new(bootstrap))?;
    for number in 0..RECORDS {
        producer.send(
            &topic,
            ProducerRecord::new().value(&format!("payment {number}")),
        )?;
    }
    producer.flush()?;

    // Each of the two groups gets every record once.
    while members.iter().map(|(.., read)| read).sum::<usize>() < 2 * RECORDS {
        for (_, member, _, read) in &mut members {
            while member.poll(POLL)?.is_some() {
                *read += 1;
            }
        }
    }

    let mut report = Vec::new();
    for (name, member, share, read) in members {
        report.push(format!("{name}: {read} records from {share} partitions"));
        member.close()?;
    }
    admin.delete_group(&billing)?;
    admin.delete_group(&audit)?;
    admin.delete_topic(&topic)?;
    Ok(report)
}

fn main() -> Result<(), Error> {
    let bootstrap = std::env::args().nth(1).unwrap_or("127.0.0.1:9092".into());
    run(&bootstrap).map(|report| println!("{}", report.join("\n")))
}
