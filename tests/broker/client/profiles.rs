//! How a command finds its cluster: profiles, variables and the default port.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use tempfile::TempDir;

use super::{create, start};
use crate::support::*;

/// A user's home.
struct Home(TempDir);

impl Home {
    /// Leading words in capitals are variables. Returns all that the command printed.
    #[track_caller]
    fn run(&self, line: &str, code: i32) -> String {
        let mut words = line.split(' ').peekable();
        let variables = std::iter::from_fn(|| words.next_if(|it| it.starts_with("HAYASE_")));
        let mut command = hayase();
        command.envs(variables.filter_map(|it| it.split_once('=')));
        command
            .env("XDG_CONFIG_HOME", self.0.path())
            .current_dir(self.0.path());
        let output = command.args(words).output().unwrap();
        let printed = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert_eq!(output.status.code(), Some(code), "{line}: {printed}");
        printed
    }
}

#[test]
fn flags_win_over_variables_and_those_over_the_profile_in_use() {
    let home = Home(tempfile::tempdir().unwrap());
    let (_first, first) = start();
    // The command line's variables are no settings of a broker's.
    let variables = [
        "HAYASE_BOOTSTRAP_SERVERS",
        "HAYASE_BOOTSTRAP_SERVER",
        "HAYASE_PROFILE",
    ];
    let broker = variables
        .iter()
        .fold(Broker::builder(), |it, name| it.env(name, "x"))
        .start();
    assert!(!broker.stderr().contains("HAYASE_"));
    let second = broker.address().to_string();
    for (name, address) in [("first", &first), ("second", &second)] {
        create(address, name, 1);
        home.run(&format!("profile create {name} -b {address}"), 0);
    }
    home.run("profile use first", 0);
    for (line, reached) in [
        ("topic list".to_owned(), "first"),
        ("HAYASE_PROFILE=second topic list".to_owned(), "second"),
        (
            "HAYASE_PROFILE=second topic list --profile first".to_owned(),
            "first",
        ),
        (
            format!("HAYASE_BOOTSTRAP_SERVERS={second} topic list"),
            "second",
        ),
        (
            format!("HAYASE_BOOTSTRAP_SERVER={second} topic list"),
            "second",
        ),
        (
            format!("HAYASE_BOOTSTRAP_SERVERS={second} topic list -b {first}"),
            "first",
        ),
        (
            format!("HAYASE_BOOTSTRAP_SERVERS={second} topic list --profile first"),
            "first",
        ),
    ] {
        assert!(home.run(&line, 0).contains(reached), "{line}");
    }
    let both = format!("HAYASE_PROFILE=first HAYASE_BOOTSTRAP_SERVERS={second} topic list");
    assert!(home.run(&both, 1).contains("unset one"));
    assert!(
        home.run("topic list --profile frist", 1)
            .contains("did you mean first?")
    );
    home.run("profile delete first", 0);
    let listed = home.run("profile list", 0);
    assert!(
        listed.contains("second   -") && !listed.contains("first"),
        "{listed}"
    );
}

#[test]
fn a_profile_keeps_its_login_to_itself() {
    let (home, (_broker, address)) = (Home(tempfile::tempdir().unwrap()), start());
    let file = "\u{feff}# The team's\r\nsecurity.protocol=SASL_PLAINTEXT\r\nsasl.mechanism=PLAIN\r\n\
                sasl.username=alice\r\nsasl.password=hunter2\r\nclient.id=a\\\r\n  b\r\n";
    fs::write(home.0.path().join("client.properties"), file).unwrap();
    let creation = "profile create prod --command-config client.properties";
    assert!(home.run(creation, 1).contains("no bootstrap.servers"));
    home.run(&format!("{creation} -b {address}"), 0);
    assert!(
        home.run(&format!("{creation} -b {address}"), 1)
            .contains("exists already")
    );
    home.run(
        "profile set prod request.timeout.ms=10s --unset client.id",
        0,
    );
    home.run("profile set prod security.protocol=SASL", 1);
    home.run("profile set prod sasl.password=typed", 1);
    home.run(&format!("profile create ../up -b {address}"), 1);

    let path = home.0.path().join("hayase/profiles/prod.properties");
    assert_eq!(
        fs::metadata(&path).unwrap().permissions().mode() & 0o777,
        0o600
    );
    let stored = fs::read_to_string(path).unwrap();
    assert!(
        stored.starts_with("# The team's\nsecurity.protocol=SASL_PLAINTEXT\n"),
        "{stored}"
    );
    assert!(
        stored.contains("=hunter2\nbootstrap.servers=") && stored.ends_with("=10000\n"),
        "{stored}"
    );
    let described = home.run("profile describe prod", 0);
    assert!(
        described.contains("alice") && !described.contains("hunter2"),
        "{described}"
    );
    // The broker has no logins, so a command succeeds only without the profile.
    home.run("profile use prod", 0);
    home.run("topic list", 1);
    home.run(&format!("topic list -b {address}"), 0);
}

#[test]
fn private_keys_are_neither_shown_nor_taken_as_arguments() {
    let home = Home(tempfile::tempdir().unwrap());
    home.run("profile create prod -b 127.0.0.1", 0);
    let path = home.0.path().join("hayase/profiles/prod.properties");
    for name in ["ssl.key.pem", "ssl.keystore.key"] {
        let refusal = home.run(&format!("profile set prod {name}=PRIVATE"), 1);
        assert!(refusal.contains("other local users"), "{refusal}");
        fs::write(
            &path,
            format!("ssl.certificate.pem=PUBLIC\n{name}=PRIVATE\n"),
        )
        .unwrap();
        for line in ["profile describe prod", "profile describe prod --json"] {
            let shown = home.run(line, 0);
            assert!(
                shown.contains(name) && shown.contains("PUBLIC") && !shown.contains("PRIVATE"),
                "{shown}"
            );
        }
    }
}
