//! The first user, and the keeping of credentials.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use hayase::protocol::ErrorCode::*;
use kafka_protocol::messages::alter_user_scram_credentials_request::ScramCredentialDeletion;
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;

use super::*;

const FIRST_USER: &str = "HAYASE_BOOTSTRAP_USER";

fn with_first_user(value: &str) -> Broker {
    let mut broker = Broker::builder().env(FIRST_USER, value).build();
    SECURED
        .iter()
        .for_each(|(key, value)| broker.set(key, value));
    broker
}

#[test]
fn the_first_user_is_made_once_and_its_password_is_nowhere() {
    let mut broker = with_first_user(&format!("admin:{ADMIN_PASSWORD}"));
    broker.start_again();
    let mut admin = log_in(&broker, "admin", ADMIN_PASSWORD).unwrap();
    let users = admin
        .call(0, &DescribeUserScramCredentialsRequest::default())
        .results;
    assert_eq!(
        Vec::from_iter(users[0].credential_infos.iter().map(|it| it.mechanism)),
        [1, 2]
    );
    let resource = message!(DescribeConfigsResource;
        resource_type: 4, resource_name: text("1"), configuration_keys: None);
    let request =
        message!(DescribeConfigsRequest; resources: vec![resource], include_synonyms: true);
    let settings = format!("{:?}", admin.call(4, &request));
    assert!(settings.contains("bootstrap.user") && !settings.contains("s3cret"));

    let other = message!(ScramCredentialDeletion; name: text("admin"), mechanism: 2);
    let removal = message!(AlterUserScramCredentialsRequest; deletions: vec![other]);
    for request in [set_password("admin", "s3cret, the second"), removal] {
        assert_eq!(errors(&admin.call(0, &request)), []);
    }
    let metadata = broker.data_dir().join("hayase.metadata");
    let mode = || fs::metadata(&metadata).unwrap().permissions().mode() & 0o777;
    assert_eq!(mode(), 0o600);
    fs::set_permissions(&metadata, PermissionsExt::from_mode(0o644)).unwrap();
    broker.kill_and_restart();
    assert_eq!(mode(), 0o600);
    assert!(log_in(&broker, "admin", ADMIN_PASSWORD).is_err());
    assert!(log_in(&broker, "admin", "s3cret, the second").is_ok());

    let stored = String::from_utf8_lossy(&fs::read(&metadata).unwrap()).into_owned();
    for text in [stored, broker.stderr(), broker.stdout()] {
        assert!(!text.contains("s3cret") && !text.contains("no such setting"));
    }
}

#[test]
fn a_malformed_first_user_stops_the_start_and_is_not_repeated() {
    for value in ["s3cret", ":s3cret", "s3cret:"] {
        let mut broker = with_first_user(value);
        assert!(broker.try_start_again().is_err());
        let log = broker.stderr();
        assert!(
            log.contains(FIRST_USER) && log.contains("NAME:PASSWORD"),
            "{log}"
        );
        assert!(!log.contains("s3cret"), "{log}");
    }
}

#[test]
fn a_credential_that_could_never_log_in_is_refused() {
    let mut secured = Secured::start(&[]);
    let faults: [fn(&mut ScramCredentialUpsertion); 4] = [
        |it| it.salt.clear(),
        |it| it.salt = vec![1; 257].into(),
        |it| it.salted_password.truncate(31),
        |it| it.name = text(&"n".repeat(513)),
    ];
    for spoil in faults {
        let mut request = set_password("ann", "another");
        spoil(&mut request.upsertions[0]);
        assert_eq!(
            errors(&secured.admin.call(0, &request)),
            [UnacceptableCredential]
        );
    }
    assert!(log_in(&secured.broker, "ann", ANN_PASSWORD).is_ok());
}

#[test]
fn without_an_authorizer_the_acl_requests_say_so() {
    let broker = Broker::start();
    let (mut client, creations) = (broker.client(), vec![acl(Read, topic("t"))]);
    let replies: [&dyn Debug; 3] = [
        &client.call(3, &message!(CreateAclsRequest; creations: creations)),
        &client.call(3, &all_acls()),
        &client.call(3, &delete_acls(None)),
    ];
    assert!(
        replies
            .iter()
            .all(|reply| errors(reply) == [SecurityDisabled])
    );
}
