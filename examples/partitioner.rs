//! Keeps partition 0 for urgent records, and spreads the rest over the others by key.
//!
//!     cargo run --example partitioner [HOST:PORT]

use std::sync::Arc;

use hayase::client::{
    Admin, Error, NewTopic, Partitioner, Producer, ProducerConfig, ProducerRecord, Unplaced,
    partition_for_key,
};

struct UrgentFirst;

impl Partitioner for UrgentFirst {
    fn partition(&self, record: &Unplaced<'_>) -> Option<i32> {
        // `None` leaves a record without a key to the built-in rule.
        let key = record.key?;
        if key.starts_with(b"urgent/") || record.partitions == 1 {
            return Some(0);
        }
        Some(1 + partition_for_key(key, record.partitions - 1))
    }
}

pub fn run(bootstrap: &str) -> Result<Vec<String>, Error> {
    let topic = format!("alerts-{}", std::process::id());
    let mut admin = Admin::connect(bootstrap)?;
    admin.create_topic(&NewTopic::new(&topic).partitions(4))?;

    let mut config = ProducerConfig::new(bootstrap);
    config.partitioner = Some(Arc::new(UrgentFirst));
    let producer = Producer::connect(config)?;
    let mut report = Vec::new();
    for key in ["urgent/disk", "routine/backup", "urgent/power"] {
        let receipt = producer
            .send(&topic, ProducerRecord::new().key(key).value("details"))?
            .wait()?;
        report.push(format!("{key}: partition {}", receipt.partition));
    }

    admin.delete_topic(&topic)?;
    Ok(report)
}

fn main() -> Result<(), Error> {
    let bootstrap = std::env::args().nth(1).unwrap_or("127.0.0.1:9092".into());
    run(&bootstrap).map(|report| println!("{}", report.join("\n")))
}
