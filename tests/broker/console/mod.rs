//! `hayase console`, through its HTTP API. `ci/console-check` tests its pages in a browser.

mod changes;
mod guards;
mod logins;
mod overview;
mod records;

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::process::Stdio;

use hayase::security::tls::Connector;
use serde_json::{Value, json};

use crate::support::*;

/// A console's process, and a browser's worth of state.
struct Console {
    _process: Running,
    address: SocketAddr,
    tls: Option<Connector>,
    cookie: String,
}

struct Reply {
    status: u16,
    /// In lower case.
    head: String,
    body: BufReader<Box<dyn Read>>,
}

fn broker() -> Broker {
    Broker::start_with(&[
        ("offsets.topic.num.partitions", "1"),
        ("transaction.state.log.num.partitions", "1"),
        ("share.coordinator.state.topic.num.partitions", "1"),
        ("group.initial.rebalance.delay.ms", "0"),
        ("http.address", "127.0.0.1:0"),
    ])
}

fn shell(broker: &Broker) -> Shell {
    Shell(broker.address().to_string())
}

/// One field of each element.
fn column(rows: &Value, field: &str) -> Value {
    let rows = rows.as_array().unwrap().iter();
    rows.map(|row| row.pointer(field).cloned()).collect()
}

impl Console {
    fn start(broker: &Broker, flags: &str) -> Self {
        let line = format!("console --listen 0 --refresh 100ms --stuck-after 200ms {flags}");
        let mut command = shell(broker).command(line.trim());
        Self::of(Running(command.stderr(Stdio::inherit()).spawn().unwrap()))
    }

    fn of(mut process: Running) -> Self {
        let mut lines = BufReader::new(process.0.stdout.take().unwrap()).lines();
        let line = lines.find(|it| it.as_ref().unwrap().starts_with("hayase console on "));
        let line = line.expect("the console's address").unwrap();
        let address = line.split('/').nth(2).unwrap().parse().unwrap();
        Self {
            _process: process,
            address,
            tls: None,
            cookie: String::new(),
        }
    }

    /// `headers` replace the usual ones of their names.
    fn send(&self, request: &str, headers: &[(&str, &str)], body: &str) -> Reply {
        let (host, length) = (self.address.to_string(), body.len().to_string());
        let usual = [
            ("Host", host.as_str()),
            ("Connection", "close"),
            ("Cookie", &self.cookie),
            ("Content-Type", "application/json"),
            ("Content-Length", &length),
        ];
        let usual = (usual.iter()).filter(|usual| headers.iter().all(|it| it.0 != usual.0));
        let lines = usual
            .chain(headers)
            .map(|(name, it)| format!("{name}: {it}\r\n"));
        let text = format!(
            "{request} HTTP/1.1\r\n{}\r\n{body}",
            String::from_iter(lines)
        );
        let socket = TcpStream::connect(self.address).unwrap();
        socket.set_read_timeout(Some(DEADLINE)).unwrap();
        match &self.tls {
            Some(tls) => {
                let session = tls.connect("localhost").unwrap();
                Reply::to(&text, rustls::StreamOwned::new(session, socket))
            }
            None => Reply::to(&text, socket),
        }
    }

    fn get(&self, path: &str) -> Reply {
        self.send(&format!("GET /api/{path}"), &[], "")
    }

    fn post(&self, path: &str, body: &Value) -> Reply {
        self.send(&format!("POST /api/{path}"), &[], &body.to_string())
    }

    /// Asks until a sample meets the condition.
    #[track_caller]
    fn wait_for(&self, path: &str, condition: impl Fn(&Value) -> bool) -> Value {
        wait_for(path, || {
            let reply = self.get(path);
            (reply.status == 200).then(|| reply.ok()).filter(&condition)
        })
    }

    #[track_caller]
    fn preview(&self, change: &str, request: &Value) -> Value {
        self.post(&format!("preview/{change}"), request).ok()
    }

    fn apply(&self, preview: &Value) -> Reply {
        self.post("apply", &json!({"token": preview["token"]}))
    }
}

impl Reply {
    fn to(request: &str, mut stream: impl Read + Write + 'static) -> Self {
        stream.write_all(request.as_bytes()).unwrap();
        let (mut body, mut head) = (BufReader::new(Box::new(stream) as _), String::new());
        while !head.ends_with("\r\n\r\n") {
            assert_ne!(body.read_line(&mut head).unwrap(), 0, "{head}");
        }
        Self {
            status: head[9..12].parse().unwrap(),
            head: head.to_lowercase(),
            body,
        }
    }

    fn bytes(mut self) -> Vec<u8> {
        let mut bytes = Vec::new();
        // A refused request may be cut off with a reset, after its answer.
        let _ = self.body.read_to_end(&mut bytes);
        bytes
    }

    #[track_caller]
    fn json(self, status: u16) -> Value {
        let (actual, text) = (self.status, String::from_utf8(self.bytes()).unwrap());
        assert_eq!(actual, status, "{text}");
        serde_json::from_str(&text).unwrap()
    }

    #[track_caller]
    fn ok(self) -> Value {
        self.json(200)
    }

    #[track_caller]
    fn fails(self, status: u16, words: &str) {
        let error = self.json(status)["error"].to_string();
        assert!(error.contains(words), "{error}");
    }

    /// The next line of a tail, or `None` at its end. The lines between are HTTP's chunk sizes.
    fn next_update(&mut self) -> Option<Value> {
        let mut lines = (&mut self.body).lines().map_while(Result::ok);
        Some(serde_json::from_str(&lines.find(|line| line.starts_with('{'))?).unwrap())
    }
}
