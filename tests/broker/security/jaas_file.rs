//! JAAS files, on brokers and in our client.

use std::fs;

use super::{Files, MAP, as_saved, get_in, refusal};
use crate::support::*;

const FILE: &str = r#"// Users of the broker.
KafkaServer {
    org.apache.kafka.common.security.plain.PlainLoginModule required
    username="node" password="its own"
    /* user_former="gone" */
    user_zoë="hers // too";
    org.apache.kafka.common.security.scram.ScramLoginModule required;
};
other.KafkaServer {
    org.apache.kafka.common.security.plain.PlainLoginModule required user_bob="his";
};
KafkaClient {
    org.apache.kafka.common.security.plain.PlainLoginModule required
    username="zoë" password="hers // too";
};
Client { org.apache.zookeeper.server.auth.DigestLoginModule required username="zk" password="zk"; };
"#;

#[test]
fn each_listener_and_the_client_read_their_section_however_the_file_is_saved() {
    let (files, other) = (Files::new(), free_port());
    let path = files.write("jaas.conf", "");
    let options = format!("-Xmx1g -Djava.security.auth.login.config={path}");
    let client = files.write(
        "client",
        "security.protocol=SASL_PLAINTEXT\nsasl.mechanism=PLAIN",
    );
    let mut broker = Broker::builder().env("KAFKA_OPTS", &options).build();
    broker.set(
        "listeners",
        format!("MAIN://{},OTHER://{}", broker.address(), other.address()),
    );
    broker.set(MAP, "MAIN:SASL_PLAINTEXT,OTHER:SASL_PLAINTEXT");
    for saved in as_saved(FILE) {
        fs::write(&path, saved).unwrap();
        broker.start_again();
        let users = [("zoë", "hers // too"), ("bob", "his"), ("former", "gone")];
        let admitted =
            |at| users.map(|(user, password)| get_in(at, &login("PLAIN", user, password)).is_ok());
        assert_eq!(admitted(broker.address()), [true, false, false]);
        assert_eq!(admitted(other.address()), [false, true, false]);
        let mut list = Shell(broker.address().to_string())
            .command(&format!("topic list --command-config {client}"));
        let listed = list.env("KAFKA_OPTS", &options).output().unwrap();
        assert!(listed.status.success(), "{listed:?}");
        broker.stop();
    }
}

#[test]
fn a_mistake_is_named_by_its_line_and_no_password_is_shown() {
    let files = Files::new();
    let settings =
        format!("{MAP}=PLAINTEXT:SASL_PLAINTEXT\njava.security.auth.login.config=@/jaas.conf");
    for (old, new, expected) in [
        ("too\";\n    org", "too\"\n    org", "line 7"),
        (
            "\"its own\"",
            "“its own”",
            "line 4: a value has typographic quotes",
        ),
        ("\"its own\"", "\"${node.password}\"", "is not replaced"),
        ("other.KafkaServer", "KafkaServer", "two sections"),
    ] {
        files.write("jaas.conf", &FILE.replacen(old, new, 1));
        let said = refusal(files.broker(&settings), new);
        assert!(
            said.contains(expected) && !said.contains("hers //") && !said.contains("its own"),
            "{said}"
        );
    }
}
