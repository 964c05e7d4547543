//! Placeholders and config providers, in the settings of brokers and of clients.

use std::os::unix::fs::symlink;

use hayase::client::ConnectionConfig;
use hayase::protocol::ErrorCode::InvalidRequest;
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::incremental_alter_configs_request::*;
use kafka_protocol::messages::*;

use super::{Files, MAP, get_in, refusal};
use crate::access::{errors, set_password};
use crate::support::*;

const PROVIDERS: &str = "\
config.providers=env, vault_file,Dir
config.providers.env.class=org.apache.kafka.common.config.provider.EnvVarConfigProvider
config.providers.env.param.allowlist.pattern=APP_[A-Z]+
config.providers.vault_file.class=org.apache.kafka.common.config.provider.FileConfigProvider
config.providers.vault_file.param.allowed.paths=@/open
config.providers.Dir.class=org.apache.kafka.common.config.provider.DirectoryConfigProvider
config.providers.Dir.param.allowed.paths=@/open
";
const SASL: &str = "listener.security.protocol.map=PLAINTEXT:SASL_PLAINTEXT\n";

/// Secrets that the providers may read, and others beside them.
fn secrets() -> Files {
    let files = Files::new();
    for directory in ["open", "open-not"] {
        files.write(
            &format!("{directory}/users"),
            "bob=x\npadded=file-secret \nbob = file-secret\n",
        );
        files.write(
            &format!("{directory}/data/carol"),
            "\u{feff}directory-secret",
        );
    }
    let root = files.0.path();
    symlink("data/carol", root.join("open/carol")).unwrap();
    symlink("../open-not/users", root.join("open/link")).unwrap();
    files
}

fn admits(broker: &Broker, user: &str, password: &str) -> bool {
    get_in(broker.address(), &login("PLAIN", user, password)).is_ok()
}

#[test]
fn a_broker_resolves_placeholders_from_every_source_and_shows_no_secret() {
    let files = secrets();
    let users = accepting(&[
        ("ann", "${env:APP_ANN}"),
        ("bob", "${vault_file:@/open/users:bob}"),
        ("carol", "${Dir:@/open:carol}"),
        ("dan", "a$b$${env:APP_ANN}${env:APP_ZONE}"),
        ("eve", "${env:APP_EVE}"),
    ]);
    let settings =
        format!("{PROVIDERS}{SASL}sasl.jaas.config={users}\nbroker.rack=eu-${{env:APP_ZONE}}");
    let mut broker = (files.broker(&settings))
        .env("APP_ANN", "env-secret")
        .env("APP_ZONE", "1a")
        .env("APP_EVE", "${env:APP_ANN}")
        .env("HAYASE_BOOTSTRAP_USER", "first:${env:APP_ANN}")
        .env("HAYASE_OF_A_SCRIPT", "${its:own}")
        .set("super.users", "User:${env:APP_ANN}")
        .start();
    for (user, password) in [
        ("ann", "env-secret"),
        ("bob", "file-secret"),
        ("carol", "directory-secret"),
        ("dan", "a$b$env-secret1a"),
        ("eve", "${env:APP_ANN}"),
        ("first", "env-secret"),
    ] {
        assert!(admits(&broker, user, password), "{user}");
    }
    for user in ["ann", "first"] {
        assert!(!admits(&broker, user, "${env:APP_ANN}"));
    }

    let mut client = broker.client_as(&login("PLAIN", "ann", "env-secret"));
    let brokers = client.call(12, &MetadataRequest::default()).brokers;
    assert_eq!(brokers[0].rack.as_deref(), Some("eu-1a"));
    // A client must not be able to read the broker's variables through a setting of its own.
    for key in ["log.retention.ms", "sasl.jaas.config", "config.providers"] {
        let config =
            message!(AlterableConfig; name: text(key), value: Some(text("${env:APP_ANN}")));
        let resource = message!(AlterConfigsResource; resource_type: 4, resource_name: text("1"),
            configs: vec![config]);
        let reply = client.call(
            1,
            &message!(IncrementalAlterConfigsRequest; resources: vec![resource]),
        );
        assert_eq!(errors(&reply), [InvalidRequest]);
        assert!(!format!("{reply:?}").contains("-secret"));
    }
    let resource = message!(DescribeConfigsResource; resource_type: 4, resource_name: text("1"),
        configuration_keys: None);
    let request =
        message!(DescribeConfigsRequest; resources: vec![resource], include_synonyms: true);
    let described = format!("{:?}", client.call(4, &request));
    assert!(described.contains("eu-1a") && !described.contains("-secret"));
    broker.stop();
    let log = broker.stderr() + &broker.stdout();
    assert!(
        !log.contains("-secret") && !log.contains("config.providers"),
        "{log}"
    );
}

/// Placeholders that [`PROVIDERS`] cannot resolve, each with the cause that is given.
const UNRESOLVABLE: [(&str, &str); 20] = [
    ("${env:APP_UNSET}", "is not set"),
    ("${env:NOT_APP_ANN}", "allowlist.pattern"),
    ("${env:APP_ANN_TOO}", "allowlist.pattern"),
    ("${env:APP_ANN:-default}", "no path"),
    ("${env:APP_ANN", "no closing"),
    ("${APP_ANN}", "names no provider"),
    ("${APP_ANN}${APP_ANN}", "names no provider"),
    ("${APP_ANN}_x", "names no provider"),
    ("$(APP_ANN)", "names no provider"),
    ("${env:APP_ANN}$(APP_ANN)", "names no provider"),
    ("${vault_file:@/open/users:padded}", "white space"),
    ("${other:typed-secret}", "no such provider"),
    ("${vault_file:@/open/users:nobody}", "no such key"),
    ("${vault_file:@/open/missing:bob}", "cannot read"),
    ("${vault_file:@/open-not/users:bob}", "allowed.paths"),
    (
        "${vault_file:@/open/../open-not/users:bob}",
        "allowed.paths",
    ),
    ("${vault_file:@/open/link:bob}", "allowed.paths"),
    ("${Dir:@/open:link}", "allowed.paths"),
    ("${Dir:@/open:data/carol}", "in the directory itself"),
    ("${Dir:@/open:users}", "line break"),
];
const VARIABLES: [&str; 3] = ["APP_ANN", "NOT_APP_ANN", "APP_ANN_TOO"];

#[track_caller]
fn assert_names(said: &str, key: &str, cause: &str) {
    let is_clear = said.contains(key) && said.contains(cause);
    assert!(
        is_clear && !said.to_lowercase().contains("-secret"),
        "{cause}: {said}"
    );
}

#[test]
fn a_placeholder_that_cannot_be_resolved_stops_the_start() {
    let files = secrets();
    let refused = |settings: String| {
        let with = |builder: BrokerBuilder, name| builder.env(name, "env-secret");
        let builder = files
            .broker(&settings)
            .env("APP_EMPTY", "")
            .env("APP_LINE", "first\n");
        refusal(VARIABLES.into_iter().fold(builder, with), &settings)
    };
    let with_password =
        |password| format!("{SASL}sasl.jaas.config={}", accepting(&[("ann", password)]));
    for (placeholder, cause) in UNRESOLVABLE {
        let said = refused(format!("{PROVIDERS}{}", with_password(placeholder)));
        assert_names(&said, "sasl.jaas.config", cause);
    }
    let said = refused(with_password("${env:APP_ANN}"));
    assert_names(&said, "sasl.jaas.config", "list env in config.providers");

    for (key, value, cause) in [
        ("num.io.threads", "${env:APP_UNSET}", "is not set"),
        ("num.partitions", "${env:APP_ANN}", "bad value"),
        ("authorizer.class.name", "${env:APP_EMPTY}", "is empty"),
        ("log.cleanup.policy", "${env:APP_EMPTY}", "is empty"),
        ("bootstrap.user", "first:${PW}\t", "names no provider"),
        ("bootstrap.user", "first:${PW}\\r", "names no provider"),
        ("bootstrap.user", "first:$(PW)", "names no provider"),
        (
            "bootstrap.user",
            "first:${vault_file:@/open/users:padded}",
            "white space",
        ),
        (
            "bootstrap.user",
            "${env:APP_LINE}:${env:APP_ANN}",
            "line break",
        ),
        (
            "listener.name.APPS.config.providers.file.param.allowed.paths",
            "/",
            "no provider has",
        ),
        ("config.providers.class", "x", "no provider has"),
        (
            "config.providers.env.param.allowlist",
            "A\nconfig.providers.env.param.class=x",
            "no provider has",
        ),
        ("advertised.listeners", "${env:APP_ANN}", "NAME://HOST:PORT"),
        (
            "advertised.listeners",
            "${env:APP_ANN}://h:1",
            "no listener",
        ),
        (
            "config.provider.env.param.allowlist.pattern",
            "A",
            "no provider has",
        ),
        ("http.address", "${env:APP_ANN}", "HOST:PORT"),
        (
            "config.providers.env.class",
            "com.example.Vault",
            "no plug-ins",
        ),
        (
            "config.providers.env.param.allowlist.pattern",
            "A)|(B",
            "not a pattern",
        ),
        (
            "config.providers.env.param.allowlist",
            "A",
            "no provider has",
        ),
        (
            "config.providers.env.param.allowed.paths",
            "/",
            "no provider has",
        ),
        (
            "config.providers.Dir.param.allowed.paths",
            "open",
            "absolute",
        ),
    ] {
        assert_names(&refused(format!("{PROVIDERS}{key}={value}")), key, cause);
    }
}

#[test]
fn providers_can_be_set_up_by_variables_alone() {
    let class = "org.apache.kafka.common.config.provider.EnvVarConfigProvider";
    let builder = || {
        (Broker::builder().set(MAP, "PLAINTEXT:SASL_PLAINTEXT"))
            .env("HAYASE_CONFIG_PROVIDERS", "my-Env")
            .env("HAYASE_CONFIG_PROVIDERS_MY_ENV_CLASS", class)
            .env(
                "HAYASE_BOOTSTRAP_USER",
                "first:${my-Env:HAYASE_SASL_PASSWORD}",
            )
            .env("HAYASE_SASL_PASSWORD", "env-secret")
    };
    assert!(admits(&builder().start(), "first", "env-secret"));
    let narrow = builder().env(
        "HAYASE_CONFIG_PROVIDERS_MY_ENV_PARAM_ALLOWLIST_PATTERN",
        "B.*",
    );
    assert_names(
        &refusal(narrow, "an allow-list"),
        "bootstrap.user",
        "allowlist.pattern",
    );
}

fn admits_by_scram(broker: &Broker, user: &str, password: &str) -> bool {
    get_in(broker.address(), &login("SCRAM-SHA-256", user, password)).is_ok()
}

#[test]
fn a_first_user_that_was_stored_with_a_placeholders_text_gets_its_password() {
    let files = secrets();
    let mut broker = (files.broker(&format!("{PROVIDERS}{SASL}")))
        .set("bootstrap.user", "first:env-secret")
        .env("APP_ANN", "env-secret")
        .start();
    let mut password = "env-secret";
    for (stored, setting, expected) in [
        ("${env:APP_ANN}", "${env:APP_ANN}", "env-secret"),
        ("${APP_ANN}", "${env:APP_ANN}", "env-secret"),
        ("$APP_ANN", "${env:APP_ANN}", "env-secret"),
        ("$(APP_ANN)", "env-secret", "env-secret"),
        ("${APP_ANN}_x", "${env:APP_ANN}_x", "env-secret_x"),
        ("${bob}", "${vault_file:@/open/users:bob}", "file-secret"),
        ("chosen later", "${env:APP_ANN}", "chosen later"),
    ] {
        let mut client = broker.client_as(&login("SCRAM-SHA-256", "first", password));
        assert_eq!(errors(&client.call(0, &set_password("first", stored))), []);
        let setting = setting.replace('@', files.0.path().to_str().unwrap());
        broker.set("bootstrap.user", format!("first:{setting}"));
        broker.restart();
        assert!(admits_by_scram(&broker, "first", expected), "{stored}");
        assert_eq!(
            admits_by_scram(&broker, "first", stored),
            stored == expected
        );
        password = expected;
    }
}

#[test]
fn plain_refuses_a_stored_password_that_is_only_a_placeholder() {
    let files = secrets();
    let broker = (files.broker(&format!("{PROVIDERS}{SASL}")))
        .set("bootstrap.user", "first:${env:APP_ANN}")
        .env("APP_ANN", "${MEANT}")
        .start();
    let mut client = broker.client_as(&login("PLAIN", "first", "${MEANT}"));
    for (password, is_real) in [
        ("${PW}", false),
        ("$(PW)", false),
        ("${env:PW}", false),
        ("$PW", true),
        ("k7$(x)Q", true),
    ] {
        assert_eq!(errors(&client.call(0, &set_password("ann", password))), []);
        assert_eq!(admits(&broker, "ann", password), is_real, "{password}");
    }
    broker.wait_for_log("the password is an unresolved placeholder");
}

#[test]
fn a_client_resolves_placeholders_or_says_why_not() {
    let files = secrets();
    let users = accepting(&[("ann", "env-secret"), ("bob", "file-secret")]);
    let broker = Broker::start_with(&[
        (MAP, "PLAINTEXT:SASL_PLAINTEXT"),
        ("sasl.jaas.config", &users),
    ]);
    let shell = Shell(broker.address().to_string());
    let file = |providers: &str, user, password| {
        let login = jaas(user, password);
        let lines = "security.protocol=SASL_PLAINTEXT\nsasl.mechanism=PLAIN";
        files.write(
            "client",
            &format!("{providers}{lines}\nsasl.jaas.config={login}"),
        )
    };
    let list = |file: String| {
        let mut command = shell.command(&format!("topic list --command-config {file}"));
        let output = command
            .envs(VARIABLES.map(|name| (name, "env-secret")))
            .output()
            .unwrap();
        (
            output.status.success(),
            String::from_utf8(output.stderr).unwrap(),
        )
    };
    let (is_in, said) = list(file(PROVIDERS, "ann", "${env:APP_ANN}"));
    assert!(is_in && !said.contains("config.providers"), "{said}");
    let unlisted = ("", ("${env:APP_ANN}", "list env in config.providers"));
    let cases = UNRESOLVABLE.map(|case| (PROVIDERS, case));
    for (providers, (placeholder, cause)) in cases.into_iter().chain([unlisted]) {
        let (is_in, said) = list(file(providers, "ann", placeholder));
        assert!(!is_in);
        assert_names(&said, "sasl.jaas.config", cause);
    }

    let path = file(PROVIDERS, "bob", "${vault_file:@/open/users:bob}");
    let config = ConnectionConfig::new(&shell.0).with_properties_file(&path);
    hayase::client::Admin::connect(config.unwrap()).unwrap();

    for text in ["${env:APP_ANN}", "${APP_ANN}_x", "$(APP_ANN)"] {
        let line = format!("user create dan --command-config {path}");
        assert!(shell.run(&line, text.as_bytes(), 1).contains("placeholder"));
    }
}
