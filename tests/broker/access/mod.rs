//! Users and ACLs, through raw requests. This file holds a broker that has both, and their requests.

mod audit;
mod every_api;
mod kafka;
mod replicas;
mod rows;
mod topics;
mod users;

use std::fmt::Debug;
use std::io;

use hayase::protocol::ErrorCode;
use hayase::security::acl::CLUSTER;
pub use hayase::security::acl::Operation::{self, *};
pub use hayase::security::acl::ResourceType;
use hayase::security::scram::Mechanism;
use kafka_protocol::messages::alter_user_scram_credentials_request::ScramCredentialUpsertion;
use kafka_protocol::messages::create_acls_request::AclCreation;
use kafka_protocol::messages::delete_acls_request::DeleteAclsFilter;
use kafka_protocol::messages::*;

use crate::support::*;

pub const ADMIN_PASSWORD: &str = "s3cret: of admin";
pub const ANN_PASSWORD: &str = "s3cret of ann";
const ANY: i8 = 1;

/// SASL and ACLs, and the super user `admin`.
pub const SECURED: &[(&str, &str)] = &[
    ("listener.security.protocol.map", "PLAINTEXT:SASL_PLAINTEXT"),
    (
        "authorizer.class.name",
        "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
    ),
    ("super.users", "User:admin"),
    ("offsets.topic.num.partitions", "1"),
    ("transaction.state.log.num.partitions", "1"),
    ("group.initial.rebalance.delay.ms", "0"),
    ("group.consumer.assignment.interval.ms", "0"),
];

pub type Resource = (ResourceType, &'static str);
pub const THE_CLUSTER: Resource = (ResourceType::Cluster, CLUSTER);

pub const fn topic(name: &'static str) -> Resource {
    (ResourceType::Topic, name)
}

pub const fn group(name: &'static str) -> Resource {
    (ResourceType::Group, name)
}

/// A broker with the users `admin` and `ann`, and no ACL.
pub struct Secured {
    pub admin: Client,
    pub ann: Client,
    pub broker: Broker,
}

impl Secured {
    pub fn start(settings: &[(&str, &str)]) -> Self {
        let first_user = format!("admin:{ADMIN_PASSWORD}");
        let first_user = [("bootstrap.user", first_user.as_str())];
        Self::of(Broker::start_with(
            &[SECURED, &first_user, settings].concat(),
        ))
    }

    /// Adds `ann` to a running broker that has `admin`.
    pub fn of(broker: Broker) -> Self {
        let mut admin = log_in(&broker, "admin", ADMIN_PASSWORD).unwrap();
        assert_eq!(
            errors(&admin.call(0, &set_password("ann", ANN_PASSWORD))),
            []
        );
        let ann = log_in(&broker, "ann", ANN_PASSWORD).unwrap();
        Self { admin, ann, broker }
    }

    #[track_caller]
    pub fn allow(&mut self, operation: Operation, resource: Resource) {
        self.create(acl(operation, resource));
    }

    #[track_caller]
    pub fn create(&mut self, acl: AclCreation) {
        let request = message!(CreateAclsRequest; creations: vec![acl]);
        assert_eq!(errors(&self.admin.call(3, &request)), []);
    }

    #[track_caller]
    fn revoke_all(&mut self) {
        assert_eq!(errors(&self.admin.call(3, &delete_acls(None))), []);
    }
}

pub fn log_in(broker: &Broker, user: &str, password: &str) -> io::Result<Client> {
    Client::try_connect_as(broker.address(), &login("PLAIN", user, password))
}

pub fn set_password(user: &str, password: &str) -> AlterUserScramCredentialsRequest {
    let (mechanism, salt) = (Mechanism::Sha256, b"a pinch of salt");
    let new = message!(ScramCredentialUpsertion;
        name: text(user), mechanism: mechanism.code(), iterations: 4096, salt: salt[..].into(),
        salted_password: mechanism.salt_password(password, salt, 4096).into());
    message!(AlterUserScramCredentialsRequest; upsertions: vec![new])
}

/// Allows it to `ann` on any host.
pub fn acl(operation: Operation, (kind, name): Resource) -> AclCreation {
    message!(AclCreation;
        resource_type: kind as i8, resource_name: text(name), resource_pattern_type: 3,
        principal: text("User:ann"), host: text("*"), operation: operation as i8, permission_type: 3)
}

pub fn all_acls() -> DescribeAclsRequest {
    message!(DescribeAclsRequest;
        resource_type_filter: ANY, resource_name_filter: None, pattern_type_filter: ANY,
        principal_filter: None, host_filter: None, operation: ANY, permission_type: ANY)
}

fn delete_acls(name: Option<&str>) -> DeleteAclsRequest {
    let filter = message!(DeleteAclsFilter;
        resource_type_filter: ANY, resource_name_filter: name.map(text), pattern_type_filter: ANY,
        principal_filter: None, host_filter: None, operation: ANY, permission_type: ANY);
    message!(DeleteAclsRequest; filters: vec![filter])
}

/// The errors anywhere in a reply, in order, with runs of the same one cut to one.
pub fn errors(reply: &impl Debug) -> Vec<ErrorCode> {
    let shown = format!("{reply:?}");
    let codes = shown.split("error_code: ").skip(1);
    let codes = codes.map(|rest| rest.split([',', ' ']).next().unwrap().parse().unwrap());
    let mut errors: Vec<_> = codes.filter_map(error_of).collect();
    errors.dedup();
    errors
}

pub fn find_coordinators(admin: &mut Client) {
    for key_type in [0, 1] {
        let find = message!(FindCoordinatorRequest; key: text("any"), key_type: key_type);
        assert_eq!(errors(&admin.call(3, &find)), []);
    }
    wait_until("the coordinators to load", || {
        errors(&admin.call(0, &ListGroupsRequest::default())).is_empty()
            && errors(&admin.call(0, &ListTransactionsRequest::default())).is_empty()
    });
}
