//! A proxy in front of a broker that spoils one batch.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;

use bytes::{Bytes, BytesMut};
use hayase::protocol::Guarded;
use hayase::protocol::batch::{Batch, BatchBuilder, Compression};
use hayase::protocol::frame::{decode_body, encode_request, parse_request};
use kafka_protocol::messages::{ApiKey, FetchRequest, ProduceRequest, ShareFetchRequest};
use kafka_protocol::protocol::Request;

use crate::support::Broker;

#[derive(Clone, Copy)]
pub enum Fault {
    /// Edits the values of the first batch produced, and gives it a correct CRC.
    Produced(fn(&mut Vec<Vec<u8>>)),
    /// Flips a bit in the first records fetched, and leaves the CRC.
    FetchedBit,
    /// Makes every fetch read uncommitted records.
    ReadUncommitted,
    /// Releases the first range of records that a share group accepts.
    AcceptBecomesRelease,
}

pub struct Proxy {
    pub address: SocketAddr,
    stopped: Arc<AtomicBool>,
    _broker: Broker,
}

impl Proxy {
    pub fn start(fault: Fault) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let broker =
            Broker::start_with(&[("advertised.listeners", &format!("PLAINTEXT://{address}"))]);
        let (upstream, stopped, spent) = (
            broker.address(),
            Arc::new(AtomicBool::new(false)),
            Arc::new(AtomicBool::new(false)),
        );
        let stop = stopped.clone();
        thread::spawn(move || {
            for client in listener
                .incoming()
                .flatten()
                .take_while(|_| !stop.load(SeqCst))
            {
                let server = TcpStream::connect(upstream).unwrap();
                for (from, to, is_request) in [(&client, &server, true), (&server, &client, false)]
                {
                    let (from, to, spent) = (
                        from.try_clone().unwrap(),
                        to.try_clone().unwrap(),
                        spent.clone(),
                    );
                    thread::spawn(move || {
                        let _ = relay(&from, &to, |frame| spoil(frame, fault, is_request, &spent));
                        to.shutdown(Shutdown::Both)
                    });
                }
            }
        });
        Self {
            address,
            stopped,
            _broker: broker,
        }
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.stopped.store(true, SeqCst);
        let _ = TcpStream::connect(self.address);
    }
}

/// `edit` is given each frame with its length.
fn relay(
    mut from: &TcpStream,
    mut to: &TcpStream,
    edit: impl Fn(Vec<u8>) -> Vec<u8>,
) -> io::Result<()> {
    to.set_nodelay(true)?;
    loop {
        let mut length = [0; 4];
        from.read_exact(&mut length)?;
        let mut frame = length.to_vec();
        frame.resize(4 + u32::from_be_bytes(length) as usize, 0);
        from.read_exact(&mut frame[4..])?;
        to.write_all(&edit(frame))?;
    }
}

fn spoil(mut frame: Vec<u8>, fault: Fault, is_request: bool, spent: &AtomicBool) -> Vec<u8> {
    let is_produce = is_request && frame[4..6] == (ApiKey::Produce as i16).to_be_bytes();
    match fault {
        Fault::Produced(edit) if is_produce && !spent.swap(true, SeqCst) => {
            edit_request(frame, |produce: &mut ProduceRequest| {
                let records = produce.topic_data[0].partition_data[0]
                    .records
                    .as_mut()
                    .unwrap();
                *records = rebuild(records, edit);
            })
        }
        Fault::ReadUncommitted
            if is_request && frame[4..6] == (ApiKey::Fetch as i16).to_be_bytes() =>
        {
            edit_request(frame, |fetch: &mut FetchRequest| fetch.isolation_level = 0)
        }
        Fault::AcceptBecomesRelease
            if is_request && frame[4..6] == (ApiKey::ShareFetch as i16).to_be_bytes() =>
        {
            edit_request(frame, |fetch: &mut ShareFetchRequest| {
                let partitions = fetch.topics.iter_mut().flat_map(|it| &mut it.partitions);
                let first = partitions
                    .flat_map(|it| &mut it.acknowledgement_batches)
                    .next();
                if let Some(batch) = first.filter(|_| !spent.swap(true, SeqCst)) {
                    batch.acknowledge_types = vec![2];
                }
            })
        }
        // No other reply is this large.
        Fault::FetchedBit if !is_request && frame.len() > 4000 && !spent.swap(true, SeqCst) => {
            frame[500] ^= 1;
            frame
        }
        _ => frame,
    }
}

fn edit_request<R: Request + Guarded>(frame: Vec<u8>, edit: impl FnOnce(&mut R)) -> Vec<u8> {
    let request = parse_request(Bytes::from(frame).slice(4..)).unwrap();
    let mut body = decode_body(&request).unwrap();
    edit(&mut body);
    let mut out = BytesMut::new();
    encode_request(
        &mut out,
        request.correlation_id,
        request.version,
        &request.client_id,
        &body,
    )
    .unwrap();
    out.to_vec()
}

fn rebuild(bytes: &[u8], edit: fn(&mut Vec<Vec<u8>>)) -> Bytes {
    let batch = Batch::parse(bytes).unwrap();
    let mut scratch = Vec::new();
    let records = batch.records(&mut scratch).unwrap();
    let mut values = records
        .map(|record| record.unwrap().value.unwrap().to_vec())
        .collect();
    edit(&mut values);
    let mut builder = BatchBuilder::new(Compression::None);
    for value in &values {
        builder.push(batch.header.base_timestamp_ms, None, Some(value), &[]);
    }
    builder.finish()
}
