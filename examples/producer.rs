//! Writes a few records and prints where each one went.
//!
//!     cargo run --example producer [HOST:PORT]

use hayase::client::{Compression, Error, Header, Producer, ProducerConfig, ProducerRecord};

pub fn run(bootstrap: &str) -> Result<Vec<String>, Error> {
    let mut config = ProducerConfig::new(bootstrap);
    config.compression = Compression::Lz4;
    let producer = Producer::connect(config)?;

    // Sending only queues. Waiting afterwards lets the records share batches.
    let headers = [Header::new("source", Some(b"example"))];
    let mut deliveries = Vec::new();
    for (customer, item) in [("c-17", "tea"), ("c-42", "rice"), ("c-17", "miso")] {
        let record = ProducerRecord::new()
            .key(customer)
            .value(item)
            .headers(&headers);
        deliveries.push((item, producer.send("orders", record)?));
    }

    let mut report = Vec::new();
    for (item, delivery) in deliveries {
        let receipt = delivery.wait()?;
        report.push(format!(
            "{item}: partition {}, offset {}",
            receipt.partition,
            receipt.offset.unwrap_or(-1)
        ));
    }
    Ok(report)
}

fn main() -> Result<(), Error> {
    let bootstrap = std::env::args().nth(1).unwrap_or("127.0.0.1:9092".into());
    run(&bootstrap).map(|report| println!("{}", report.join("\n")))
}
