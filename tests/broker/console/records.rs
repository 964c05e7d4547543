//! Pages of records, searches, excerpts, downloads and tails.

use hayase::protocol::batch::Compression;

use super::*;

/// Records `n0` to `n29`, a second apart and dealt unevenly to three partitions. A fourth is empty.
fn numbered(broker: &Broker) -> i64 {
    let (mut client, start_ms) = (broker.client(), now_ms() - 60_000);
    client.create_topic("orders", 4);
    for number in 0..30 {
        let record = batch_of(
            Compression::None,
            start_ms + number * 1000,
            &[format!("n{number}")],
        );
        client.append("orders", (number % 5).min(2) as i32, record);
    }
    start_ms
}

/// The records' numbers on each page.
fn pages(console: &Console, mut request: Value) -> Vec<Vec<u32>> {
    request["topic"] = json!("orders");
    let mut pages = Vec::new();
    loop {
        let page = console.post("records", &request).ok();
        let records = page["records"].as_array().unwrap().iter();
        let number = |it: &Value| it["value"]["text"].as_str().unwrap()[1..].parse().unwrap();
        pages.push(records.map(number).collect());
        if page["resume"].is_null() {
            return pages;
        }
        assert!(pages.len() < 30, "{pages:?}");
        request["resume"] = page["resume"].clone();
    }
}

#[test]
fn pages_hold_each_record_once_and_in_the_order_of_time() {
    let broker = broker();
    let start_ms = numbered(&broker);
    let console = Console::start(&broker, "");
    let read = |request| pages(&console, request);
    let in_sevens = |all: Vec<u32>| Vec::from_iter(all.chunks(7).map(Vec::from));
    let newest = read(json!({"mode": "newest", "limit": 7}));
    assert_eq!(newest, in_sevens((0..30).rev().collect()));
    let oldest = read(json!({"mode": "oldest", "limit": 7}));
    assert_eq!(oldest, in_sevens((0..30).collect()));
    let time = format!("@{}", start_ms + 26_500);
    assert_eq!(read(json!({"mode": "time", "from": time})), [[27, 28, 29]]);
    let by_offset = read(json!({"mode": "offset", "from": "4", "partition": 1}));
    assert_eq!(by_offset, [[21, 26]]);
    let search = |mode| read(json!({"mode": mode, "search": "N1", "limit": 7}));
    let matches = || [1].into_iter().chain(10..20);
    assert_eq!(search("oldest"), in_sevens(matches().collect()));
    assert_eq!(search("newest"), in_sevens(matches().rev().collect()));

    // No leader answers for partition 9.
    let unread = json!({"topic": "orders", "mode": "oldest", "resume": {"0": "5", "9": "2"}});
    let page = console.post("records", &unread).ok();
    assert_eq!(page["resume"], json!({"9": "2"}));
}

#[test]
fn a_huge_or_binary_value_is_cut_for_the_page_and_whole_in_its_download() {
    let broker = broker();
    let values = ["瀬".repeat(200_000).into_bytes(), vec![0xff; 200_000]];
    broker.client().create_topic("blobs", 1);
    broker.client().append("blobs", 0, batch(&values));
    let console = Console::start(&broker, "");
    let page = console.post("records", &json!({"topic": "blobs", "mode": "oldest"}));
    let records = &page.ok()["records"];
    assert_eq!(records[0]["value"]["text"], "瀬".repeat(341));
    assert_eq!(records[1]["value"]["hex"], "ff".repeat(1024));
    for (offset, value) in values.iter().enumerate() {
        let place = format!("topic=blobs&partition=0&offset={offset}");
        let record = console.get(&format!("record?{place}")).ok();
        assert!(record["value"]["truncated"] == true && record.to_string().len() < 140_000);
        assert_eq!(record["value"]["size"], value.len());
        let download = console.get(&format!("download?{place}"));
        assert!(download.head.contains("content-disposition: attachment"));
        assert!(download.bytes() == *value);
    }
    let past_the_end = console.get("record?topic=blobs&partition=0&offset=2");
    past_the_end.fails(404, "no record");
}

#[test]
fn tails_follow_new_matches_and_are_limited() {
    let broker = broker();
    let mut client = broker.client();
    client.create_topic("orders", 1);
    client.append("orders", 0, batch(&["old tea"]));
    let console = Console::start(&broker, "");
    let open = || console.get("tail?topic=orders&search=tea");
    let mut tails = Vec::from_iter((0..8).map(|_| open()));
    open().fails(429, "8 live tails");
    client.append("orders", 0, batch(&["cake", "new tea"]));
    let first = wait_for("a record", || {
        tails[0].next_update()?["records"].get(0).cloned()
    });
    assert_eq!(first["value"]["text"], "new tea");
    tails.pop();
    wait_until("a closed tail's place", || open().status == 200);
}

#[test]
fn a_tail_picks_up_a_partition_that_had_no_leader() {
    let mut cluster = Cluster::start(1);
    let (stays, leaves) = (cluster.ids()[0], cluster.add_broker());
    cluster.create_topic_on("orders", &[&[stays], &[leaves]], &[]);
    let append = |cluster: &Cluster, value: &str| {
        let mut leader = cluster.leader_client("orders", 1);
        leader.append("orders", 1, batch(&[value]));
    };
    append(&cluster, "old");
    cluster.stop(leaves);
    let console = Console::start(cluster.node(stays), "");
    let problems = json!(["1 fenced broker", "1 leaderless partition"]);
    console.wait_for("cluster", |it| it["problems"] == problems);
    let mut tail = console.get("tail?topic=orders");
    wait_until("the tail to name the partition", || {
        tail.next_update().unwrap()["obstacle"]
            .to_string()
            .contains("orders-1")
    });
    cluster.start_node(leaves);
    append(&cluster, "new");
    let first = wait_for("a record", || {
        tail.next_update()?["records"].get(0).cloned()
    });
    assert_eq!(first["value"]["text"], "new");
}
