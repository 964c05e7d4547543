//! Where the console listens, and the requests that it refuses.

use super::*;

#[test]
fn requests_of_other_sites_are_refused() {
    let broker = broker();
    broker.client().create_topic("orders", 1);
    let console = Console::start(&broker, "");
    for path in ["GET /", "GET /assets/main.js", "GET /api/session"] {
        for host in [
            "evil.example",
            "localhost.evil.example",
            "127.0.0.1.evil.example:80",
            "",
        ] {
            console.send(path, &[("Host", host)], "").fails(403, "Host");
        }
        for host in ["localhost:1234", "[::1]:8080", "127.0.0.1"] {
            assert_eq!(console.send(path, &[("Host", host)], "").status, 200);
        }
    }

    let preview = console.preview("produce", &json!({"topic": "orders", "value": "tea"}));
    let token = json!({"token": preview["token"]}).to_string();
    let apply = |header| console.send("POST /api/apply", &[header], &token);
    for origin in ["http://evil.example", "null", "http://127.0.0.1:1"] {
        apply(("Origin", origin)).fails(403, "another site");
    }
    apply(("Content-Type", "text/plain")).fails(415, "application/json");
    let embedded = [("Sec-Fetch-Site", "same-site")];
    (console.send("GET /api/topics", &embedded, "")).fails(403, "another site");
    assert_eq!(broker.client().end_offset("orders", 0), 0);
    apply(("Origin", &format!("http://{}", console.address))).ok();
    assert_eq!(broker.client().end_offset("orders", 0), 1);

    // A link from elsewhere still opens a page.
    let page = console.send(
        "GET /group?group=a",
        &[("Sec-Fetch-Site", "cross-site")],
        "",
    );
    assert_eq!(page.status, 200);
    for policy in ["default-src 'none'", "frame-ancestors 'none'", "nosniff"] {
        assert!(page.head.contains(policy), "{}", page.head);
    }
}

#[test]
fn read_only_refuses_every_change_and_still_reads() {
    let broker = broker();
    broker.client().create_topic("orders", 1);
    let console = Console::start(&broker, "--read-only");
    assert_eq!(console.get("session").ok()["read_only"], true);
    for change in ["create-topic", "alter-setting", "produce", "reset-offsets"] {
        let reply = console.post(&format!("preview/{change}"), &json!({"topic": "orders"}));
        reply.fails(403, "read-only");
    }
    (console.post("apply", &json!({"token": ""}))).fails(403, "read-only");
    let scan = json!({"topic": "orders", "mode": "newest"});
    assert_eq!(console.post("records", &scan).ok()["records"], json!([]));
}

#[test]
fn bad_and_oversized_requests_get_a_reason() {
    let broker = broker();
    broker.client().create_topic("orders", 1);
    let console = Console::start(&broker, "");
    console.wait_for("topics", |_| true);
    console.get("topics?sort=colour").fails(400, "colour");
    console.get("topic?topic=ordres").fails(404, "mean orders?");
    console.get("group").fails(400, "group");
    (console.send("GET /assets/../../Cargo.toml", &[], "")).fails(404, "no such page");
    (console.send("POST /api/records", &[], "{")).fails(400, "EOF");
    for (field, value, status, words) in [
        ("limit", json!(501), 400, "1 to 500"),
        ("partition", json!(7), 404, "7"),
        ("search", json!("a".repeat(1001)), 400, "1000 bytes"),
        ("from", json!("soon"), 400, "whole number"),
        ("topic", json!("t".repeat(40_000)), 400, "name"),
        ("bootstrap", json!("localhost"), 400, "unknown field"),
    ] {
        let mut scan = json!({"topic": "orders", "mode": "offset", "from": "0"});
        scan[field] = value;
        console.post("records", &scan).fails(status, words);
    }
    let headers = json!({"topic": "orders", "headers": "a=\n".repeat(20_000)});
    (console.post("preview/produce", &headers)).fails(400, "32767 bytes");
    let huge = " ".repeat((2 << 20) + 1);
    (console.send("POST /api/records", &[], &huge)).fails(413, "2048 KiB");
}

#[test]
fn every_script_and_style_is_served() {
    let broker = broker();
    let console = Console::start(&broker, "");
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/src/console/assets");
    for file in std::fs::read_dir(folder).unwrap().map(Result::unwrap) {
        let name = file.file_name().into_string().unwrap();
        if !["index.html", "types.d.ts"].contains(&name.as_str()) {
            let served = console.send(&format!("GET /assets/{name}"), &[], "");
            assert!(
                served.bytes() == std::fs::read(file.path()).unwrap(),
                "{name}"
            );
        }
    }
}

#[test]
fn beyond_loopback_it_needs_tls_and_logins() {
    let (port, authority) = (free_port(), Authority::new());
    let shell = Shell(port.address().to_string());
    let tls = format!(" --tls-cert {}", authority.issue("console"));
    for flags in ["", " --login PLAIN", &tls] {
        let line = format!("console --listen 0.0.0.0:0{flags}");
        shell.fails(&line, 1, "needs --tls-cert, --tls-key and --login");
    }
    let missing = format!("console --listen 0 --tls-cert {}", authority.path("none"));
    shell.fails(&missing, 1, "--tls-cert: ");
    let dev = hayase()
        .args(["dev", "--port=0", "--console=0.0.0.0:0"])
        .output();
    assert!(String::from_utf8_lossy(&dev.unwrap().stderr).contains("loopback"));
}
