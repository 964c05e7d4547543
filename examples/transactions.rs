//! Copies a topic exactly once: each record and its group's offset are committed together.
//!
//!     cargo run --example transactions [HOST:PORT]

use std::time::Duration;

use hayase::client::{
    Admin, Consumer, ConsumerConfig, Error, GroupConfig, GroupConsumer, GroupProtocol,
    IsolationLevel, NewTopic, OffsetReset, Position, Producer, ProducerConfig, ProducerRecord,
    TransactionalConfig, TransactionalProducer,
};

const ORDERS: [&str; 3] = ["tea", "rice", "miso"];
const POLL: Duration = Duration::from_secs(1);

pub fn run(bootstrap: &str) -> Result<Vec<String>, Error> {
    let [orders, invoices, billing] =
        ["orders", "invoices", "billing"].map(|name| format!("{name}-{}", std::process::id()));
    let mut admin = Admin::connect(bootstrap)?;
    for topic in [&orders, &invoices] {
        admin.create_topic(&NewTopic::new(topic).partitions(1))?;
    }
    let shop = Producer::connect(ProducerConfig::new(bootstrap))?;
    for order in ORDERS {
        shop.send(&orders, ProducerRecord::new().value(order))?
            .wait()?;
    }

    let mut config = GroupConfig::new(bootstrap, &billing);
    (config.protocol, config.auto_commit) = (GroupProtocol::Consumer, None);
    config.consumer.reset = OffsetReset::Earliest;
    let mut member = GroupConsumer::connect(config)?;
    member.subscribe([&orders])?;
    let mut producer =
        TransactionalProducer::connect(TransactionalConfig::new(bootstrap, &billing))?;
    let (mut attempts, mut copied) = (0, 0);
    while copied < ORDERS.len() {
        let Some(order) = member.poll(POLL)? else {
            continue;
        };
        attempts += 1;
        let item = String::from_utf8_lossy(order.value().unwrap_or_default());
        let invoice = format!("{item}, at attempt {attempts}");
        // The second attempt is made to fail, with a record that the broker finds too large.
        let padding = vec![0; if attempts == 2 { 2 << 20 } else { 0 }];
        let transaction = producer.begin()?;
        let sent = (transaction.send(
            &invoices,
            ProducerRecord::new().key(&padding).value(&invoice),
        ))
        .and_then(|_| transaction.send_positions(&mut member));
        match transaction.commit().and(sent) {
            Ok(()) => copied += 1,
            Err(error) if error.outcome_unknown() => return Err(error),
            Err(_) => member.rewind(),
        }
    }
    member.close()?;

    let mut config = ConsumerConfig::new(bootstrap);
    config.isolation_level = IsolationLevel::ReadCommitted;
    let mut reader = Consumer::connect(config)?;
    reader.assign(&invoices, 0, Position::Start)?;
    let mut report = Vec::new();
    while report.len() < ORDERS.len() {
        let invoice = reader.poll(POLL)?.and_then(|record| record.value());
        report.extend(invoice.map(|value| String::from_utf8_lossy(value).into_owned()));
    }
    admin.delete_group(&billing)?;
    admin.delete_topic(&orders)?;
    admin.delete_topic(&invoices)?;
    Ok(report)
}

fn main() -> Result<(), Error> {
    let bootstrap = std::env::args().nth(1).unwrap_or("127.0.0.1:9092".into());
    run(&bootstrap).map(|report| println!("{}", report.join("\n")))
}
