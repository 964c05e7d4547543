//! Reads one partition from its start, then seeks by offset and by time.
//!
//!     cargo run --example consumer [HOST:PORT]

use std::time::Duration;

use hayase::client::{
    Admin, Consumer, ConsumerConfig, Error, NewTopic, Position, Producer, ProducerConfig,
    ProducerRecord,
};

/// The time of the first reading. One follows each second.
const FIRST_MS: i64 = 1_700_000_000_000;

pub fn run(bootstrap: &str) -> Result<Vec<String>, Error> {
    let topic = format!("readings-{}", std::process::id());
    let mut admin = Admin::connect(bootstrap)?;
    admin.create_topic(
        &NewTopic::new(&topic)
            .partitions(1)
            .config("retention.ms", "-1"),
    )?;
    let producer = Producer::connect(ProducerConfig::new(bootstrap))?;
    for (second, reading) in (0..).zip(["18.5", "18.9", "19.4", "20.1"]) {
        producer.send(
            &topic,
            ProducerRecord::new()
                .value(reading)
                .timestamp_ms(FIRST_MS + second * 1000),
        )?;
    }
    producer.flush()?;

    let mut consumer = Consumer::connect(ConsumerConfig::new(bootstrap))?;
    consumer.assign(&topic, 0, Position::End)?;
    let end = consumer.position(&topic, 0)?;

    let mut report = Vec::new();
    for from in [
        Position::Start,
        Position::Offset(3),
        Position::Time(FIRST_MS + 1500),
    ] {
        consumer.seek(&topic, 0, from)?;
        let mut readings = Vec::new();
        // The position is the offset to store, to go on from here another day.
        while consumer.position(&topic, 0)? < end {
            if let Some(record) = consumer.poll(Duration::from_secs(1))? {
                readings
                    .push(String::from_utf8_lossy(record.value().unwrap_or_default()).into_owned());
            }
        }
        report.push(format!("{from:?}: {}", readings.join(" ")));
    }

    admin.delete_topic(&topic)?;
    Ok(report)
}

fn main() -> Result<(), Error> {
    let bootstrap = std::env::args().nth(1).unwrap_or("127.0.0.1:9092".into());
    run(&bootstrap).map(|report| println!("{}", report.join("\n")))
}
