//! Runs the conformance script against Hayase alone, to see every advertised version answered.

#[path = "../conformance/script/mod.rs"]
mod script;

use hayase::protocol::versions::SERVED;

#[test]
fn every_served_version_of_every_api_gets_a_reply_that_decodes() {
    let broker = script::start_broker();
    let transcript = script::run(broker.address());
    assert_eq!(transcript.stopped, [""; 0]);
    let served = SERVED
        .iter()
        .flat_map(|row| (row.min..=row.max).map(|version| (row.api, version)));
    let unanswered: Vec<_> = served
        .filter(|&(api, version)| !transcript.answered.contains(&(api as i16, version)))
        .collect();
    assert_eq!(unanswered, [], "of {} requests", transcript.requests);
    // A reply that cannot be encoded at some version shows as a closed connection.
    let meant = |step: &str| step.starts_with("framing/") || step.contains("failed acks 0");
    let closed = transcript
        .facts
        .iter()
        .filter(|(step, fact)| *fact == "closed" && !meant(step));
    assert_eq!(closed.map(|(step, _)| step).collect::<Vec<_>>(), [""; 0]);
}
