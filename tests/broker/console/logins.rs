//! TLS, logins, and what each user's ACLs let through.

use super::*;
use crate::access::{self, ADMIN_PASSWORD, ANN_PASSWORD, Operation, Secured, group, topic};
use crate::monitoring::Http;

impl Console {
    fn try_log_in(&self, user: &str, password: &str) -> Reply {
        self.post("login", &json!({"user": user, "password": password}))
    }

    #[track_caller]
    fn log_in(&mut self, user: &str, password: &str) -> String {
        let reply = self.try_log_in(user, password);
        assert_eq!(reply.status, 200);
        let cookie = reply.head.split_once("set-cookie: ").unwrap().1;
        assert!(cookie.contains("; httponly; samesite=strict; secure"));
        self.cookie = (cookie.split_once(';').unwrap().0).replace("__host", "__Host");
        self.cookie.clone()
    }
}

fn start(secured: &Secured) -> Console {
    let authority = Authority::new();
    let certificate = authority.issue_for("console", &["localhost", "console.example"]);
    let metrics = Http::of(&secured.broker).address();
    let flags = format!("--login scram-sha-256 --tls-cert {certificate} --metrics {metrics}");
    let mut console = Console::start(&secured.broker, &flags);
    console.tls = authority.client(None).tls;
    console
}

fn secured() -> Secured {
    let mut secured = Secured::start(&[("http.address", "127.0.0.1:0")]);
    for name in ["public", "private"] {
        secured.admin.create_topic(name, 1);
        secured.admin.append(name, 0, batch(&[name]));
    }
    secured.allow(Operation::Read, topic("public"));
    secured
}

#[test]
fn each_user_sees_and_does_only_what_the_acls_allow() {
    let mut secured = secured();
    access::find_coordinators(&mut secured.admin);
    secured.admin.commit("payroll", "private", 0, 0);
    let mut console = start(&secured);
    let admin = console.log_in("admin", ADMIN_PASSWORD);
    let cluster = console.wait_for("cluster", |it| it["groups"] == 1);
    assert_eq!(cluster["metrics"].as_array().unwrap().len(), 1);
    let admins_change = console.preview("produce", &json!({"topic": "private", "value": "x"}));

    console.log_in("ann", ANN_PASSWORD);
    assert_eq!(console.get("session").ok()["user"], "ann");
    let topics = console.wait_for("topics", |_| true);
    assert_eq!(column(&topics["rows"], "/name"), json!(["public"]));
    assert_eq!(console.get("groups").ok()["total"], 0);
    assert_eq!(console.get("cluster").ok()["metrics"], Value::Null);
    let hint = console.get("topic?topic=privat").json(404);
    assert!(!hint.to_string().contains("private"), "{hint}");
    console.get("group?group=payroll").fails(404, "no group");
    let scan = |topic| console.post("records", &json!({"topic": topic, "mode": "newest"}));
    assert_eq!(scan("public").ok()["records"][0]["value"]["text"], "public");
    scan("private").fails(403, "authorization");
    for read in ["download", "record", "tail", "settings"] {
        let path = format!("{read}?topic=private&partition=0&offset=0");
        console.get(&path).fails(403, "authorization");
    }
    let own_change = console.preview("produce", &json!({"topic": "public", "value": "x"}));
    console.apply(&own_change).fails(403, "authorization");
    console.apply(&admins_change).fails(409, "expired");

    console.cookie = admin;
    console.apply(&admins_change).ok();
}

#[test]
fn samples_do_not_fill_the_log_with_denials() {
    let mut secured = secured();
    access::find_coordinators(&mut secured.admin);
    secured.admin.commit("payroll", "private", 0, 0);
    secured.admin.commit("audit", "private", 0, 0);
    secured.allow(Operation::Describe, topic("private"));
    secured.allow(Operation::Describe, group("payroll"));
    let mut console = start(&secured);
    console.log_in("ann", ANN_PASSWORD);
    let http = Http::of(&secured.broker);
    let denials = || http.scrape().sum("hayase_denials_total").unwrap();
    let await_samples = || {
        (0..3).fold(Value::Null, |last, _| {
            console.wait_for("groups", |it| it["sample"]["at_ms"] != last)["sample"]["at_ms"].take()
        })
    };
    let groups = console.wait_for("groups", |it| it["rows"][0]["lag"] == 1);
    assert_eq!(column(&groups["rows"], "/lag_ms"), json!([null]));
    await_samples();
    assert_eq!(denials(), 0.0, "{}", secured.broker.stderr());

    // That lists `audit` too, and only a denial shows that it may not be described.
    secured.allow(Operation::Describe, access::THE_CLUSTER);
    console.wait_for("group?group=audit", |it| it["error"].is_string());
    let once = denials();
    await_samples();
    assert_eq!(denials(), once);
    assert!(console.get("cluster").ok()["size_bytes"].is_number());
}

#[test]
fn a_session_ends_with_a_logout_or_a_new_password() {
    let mut secured = secured();
    let mut console = start(&secured);
    for (host, status) in [("console.example:8443", 200), ("evil.example", 403)] {
        assert_eq!(console.send("GET /", &[("Host", host)], "").status, status);
    }
    assert_eq!(console.get("session").ok()["needs_login"], true);
    console.get("topics").fails(401, "log in");
    console.try_log_in("ann", "wrong").json(401);
    console.try_log_in("ann", &"x".repeat(5000)).json(413);

    console.log_in("ann", ANN_PASSWORD);
    let mut tail = console.get("tail?topic=public");
    assert!(tail.next_update().is_some());
    console.post("logout", &json!({})).ok();
    console.get("topics").fails(401, "log in");
    wait_until("the tail to end", || tail.next_update().is_none());

    console.log_in("ann", ANN_PASSWORD);
    console.wait_for("topics", |_| true);
    // In a settings file this would be a placeholder.
    let password = "${env:HOME}";
    secured
        .admin
        .call(0, &access::set_password("ann", password));
    wait_until("the session to end", || console.get("topics").status == 401);
    console.log_in("ann", password);
}

#[test]
fn nobody_logs_in_through_a_listener_that_checks_no_passwords() {
    let broker = broker();
    let console = Console::start(&broker, "--login PLAIN");
    console.try_log_in("admin", "anything").json(401);
}
