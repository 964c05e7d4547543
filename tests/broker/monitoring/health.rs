//! `/healthz`, `/readyz`, and what the listener puts up with.

use super::*;

#[test]
fn bad_and_idle_clients_keep_no_health_check_out() {
    let broker = Broker::start_with(&[HTTP]);
    let http = Http::of(&broker);
    let ok = (200, "ok\n".to_owned());
    assert_eq!(
        [http.get("/healthz"), http.get("/readyz?x")],
        [ok.clone(), ok.clone()]
    );
    assert_eq!(http.get("/").0, 404);
    assert_eq!(http.send("POST /metrics HTTP/1.1\r\n\r\n").0, 405);
    assert_eq!(http.send("\x16\x03\x01 hello\r\n\r\n").0, 400);
    let long = format!("GET /healthz HTTP/1.1\r\nX: {}", "x".repeat(9000));
    assert_eq!(http.send(&long).0, 431);

    let descriptors = || http.scrape().sum("process_open_fds").unwrap();
    let before = descriptors();
    let idle: Vec<_> = (0..200).map(|_| http.connect()).collect();
    assert_eq!(http.get("/healthz"), ok);
    assert!(descriptors() <= before + 40.0);
    for mut stream in idle {
        assert_eq!(stream.read(&mut [0]).unwrap(), 0);
    }
}

#[test]
fn an_address_that_will_not_do_stops_the_start_before_any_data_is_made() {
    let mut broker = Broker::builder().set(HTTP.0, "9404").build();
    assert_eq!(broker.try_start_again().unwrap_err().code(), Some(1));
    assert!(broker.stderr().contains("http.address: \"9404\" is not"));
    assert!(!broker.data_dir().exists());
}

#[test]
fn a_node_is_healthy_but_not_ready_while_it_starts_is_cut_off_or_stops() {
    let mut cluster = Cluster::new(2, &[HTTP, ("broker.session.timeout.ms", "1500")]);
    cluster.node_mut(1).spawn();
    let http = Http::of(cluster.node(1));
    assert_eq!(http.get("/readyz"), (503, "starting\n".to_owned()));
    assert_eq!(http.get("/healthz").0, 200);
    assert_eq!(http.scrape().sum("hayase_ready"), Some(0.0));
    let ask = || {
        let mut command = hayase();
        let address = format!(":{}", http.0.port());
        let output = command
            .arg("health")
            .env("HAYASE_HTTP_ADDRESS", address)
            .output()
            .unwrap();
        (
            output.status.code(),
            String::from_utf8(output.stderr).unwrap(),
        )
    };
    assert!(matches!(ask(), (Some(1), said) if said.ends_with("503: starting\n")));

    cluster.start_all();
    http.wait_for_answer("/readyz", 200, "ok");
    wait_until("the command to agree", || ask().0 == Some(0));
    cluster.kill(2);
    http.wait_for_answer("/readyz", 503, "");
    wait_until("silence to be reported", || {
        http.scrape().sum("hayase_quorum_silence_seconds") > Some(4.5)
    });
    assert_eq!((http.get("/readyz").0, http.get("/healthz").0), (503, 200));

    // Without a majority, the hand-over takes all the time that it is given.
    cluster.node(1).signal("TERM");
    http.wait_for_answer("/readyz", 503, "stopping");
    assert!(cluster.node_mut(1).wait_for_exit().success());
    assert!(matches!(ask(), (Some(1), said) if said.contains("no answer")));
}

#[test]
fn a_hung_shard_holds_up_neither_health_checks_nor_the_rest_of_a_scrape() {
    let served = logs::Served::start("hang", &["--cores", "2", "--http", HTTP.1]);
    let http = Http::in_log(|| served.log());
    http.wait_for_answer("/readyz", 200, "ok");
    wait_until("the shard to hang", || {
        let scrape = std::thread::spawn(move || http.scrape());
        assert_eq!(http.get("/healthz").0, 200);
        let metrics = scrape.join().unwrap();
        let up = |shard| metrics.sum(&format!("hayase_shard_up{{shard=\"{shard}\"}}"));
        [up(0), up(1)] == [Some(1.0), Some(0.0)]
    });
}

#[test]
fn a_lone_broker_is_not_ready_while_its_files_hang() {
    let served = logs::Served::start("stall", &["--http", HTTP.1]);
    let http = Http::in_log(|| served.log());
    http.wait_for_answer("/readyz", 503, "no progress");
    assert_eq!(http.get("/healthz").0, 200);
    served.release();
    http.wait_for_answer("/readyz", 200, "ok");
}
