//! Keeps the tables of `docs/compatibility.md` true to the code and to the pinned clients.

use hayase::protocol::versions::SERVED;

const PAGE: &str = include_str!("../../docs/compatibility.md");

/// The cells of the first table under a heading, without its two header rows.
fn table(heading: &str) -> Vec<Vec<&'static str>> {
    PAGE.lines()
        .skip_while(|line| *line != heading)
        .skip_while(|line| !line.starts_with('|'))
        .take_while(|line| line.starts_with('|'))
        .skip(2)
        .map(|line| line.trim_matches('|').split('|').map(str::trim).collect())
        .collect()
}

#[test]
fn the_api_table_lists_exactly_what_is_served() {
    let served: Vec<_> = SERVED
        .iter()
        .map(|row| {
            let versions = if row.min == row.max {
                row.min.to_string()
            } else {
                format!("{}-{}", row.min, row.max)
            };
            format!("{} | {:?} | {versions}", row.api as i16, row.api)
        })
        .collect();
    let listed: Vec<_> = table("## APIs")
        .iter()
        .map(|cells| cells.join(" | "))
        .collect();
    assert_eq!(listed, served);
}

#[test]
fn the_client_versions_are_the_pinned_ones() {
    let python = include_str!("../clients/requirements.txt");
    let go = include_str!("../clients/drivers/go/go.mod");
    let npm = include_str!("../clients/drivers/node/package.json");
    let maven = include_str!("../../ci/kafka-pom.xml");
    let pins = [
        ("Java kafka-clients", maven, "<kafka.version>"),
        ("confluent-kafka", python, "confluent-kafka=="),
        ("kafka-python", python, "kafka-python=="),
        ("franz-go", go, "/franz-go v"),
        ("sarama", go, "/sarama v"),
        ("kafka-go", go, "/kafka-go v"),
        ("KafkaJS", npm, "\"kafkajs\": \""),
    ];
    let pinned = pins.map(|(client, file, prefix)| {
        let (_, rest) = file.split_once(prefix).expect(prefix);
        (client, rest.split(['<', '"', '\n']).next().unwrap())
    });
    let listed: Vec<_> = table("## Clients")
        .iter()
        .map(|cells| (cells[0], cells[1]))
        // kcat is the system's package.
        .filter(|(client, _)| *client != "kcat")
        .collect();
    assert_eq!(listed, pinned);
}
