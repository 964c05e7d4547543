//! The chaos command's load through `hayase::client`. ../load.py describes its arguments and output.

use std::collections::VecDeque;
use std::error::Error;
use std::time::{Duration, SystemTime};
use std::{env, io, thread};

use hayase::client::{Delivery, Producer, ProducerConfig, ProducerRecord};

const VALUE_BYTES: usize = 100;

struct Sent {
    number: u64,
    at_ms: u128,
    delivery: Delivery,
}

fn now_ms() -> u128 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis()
}

fn report(partition: usize, sent: Sent) {
    let Sent { number, at_ms, .. } = sent;
    match sent.delivery.wait() {
        Ok(receipt) => {
            let offset = receipt.offset.unwrap_or(-1);
            println!("acked {partition} {number} {offset} {at_ms} {}", now_ms());
        }
        Err(error) => println!("failed {partition} {number} {error}"),
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<_> = env::args().skip(1).collect();
    let [name, bootstrap, topic, partitions, interval_ms] = &arguments[..] else {
        return Err("expected NAME BOOTSTRAP TOPIC PARTITIONS INTERVAL_MS".into());
    };
    let interval = Duration::from_millis(interval_ms.parse()?);
    let mut config = ProducerConfig::new(bootstrap.as_str());
    // Shorter than many faults, so that batches are sent again while their outcome is unknown.
    config.connection.request_timeout = Duration::from_millis(1500);
    config.delivery_timeout = Duration::from_secs(600);
    let producer = Producer::connect(config)?;

    let input = thread::spawn(|| io::copy(&mut io::stdin(), &mut io::sink()));
    let mut pending: Vec<VecDeque<Sent>> = Vec::new();
    pending.resize_with(partitions.parse()?, VecDeque::new);
    let mut number = 0;
    while !input.is_finished() {
        for (partition, queue) in pending.iter_mut().enumerate() {
            while let Some(sent) = queue.pop_front_if(|sent| sent.delivery.is_done()) {
                report(partition, sent);
            }
            let label = format!("{name} {partition} {number}");
            let value = format!("{label:VALUE_BYTES$}");
            let record = ProducerRecord::new().value(&value);
            queue.push_back(Sent {
                number,
                at_ms: now_ms(),
                delivery: producer.send(topic, record.partition(partition as i32))?,
            });
        }
        number += 1;
        thread::sleep(interval);
    }
    for (partition, queue) in pending.into_iter().enumerate() {
        queue.into_iter().for_each(|sent| report(partition, sent));
    }
    println!("sent {number}");
    Ok(())
}
