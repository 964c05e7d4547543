//! Users and ACLs. Both brokers have an authorizer, and the script's client is a super user.

use kafka_protocol::messages::alter_user_scram_credentials_request::*;
use kafka_protocol::messages::create_acls_request::AclCreation;
use kafka_protocol::messages::delete_acls_request::DeleteAclsFilter;
use kafka_protocol::messages::describe_user_scram_credentials_request::UserName;
use kafka_protocol::messages::*;
use kafka_protocol::protocol::StrBytes;

use super::{Run, Scene, versions};
use crate::support::{message, text};

pub const SCENES: &[Scene] = &[("users", users), ("acls", acls)];

const ANY: i8 = 1;
const MATCH: i8 = 2;
const LITERAL: i8 = 3;
const PREFIXED: i8 = 4;

fn users(run: &mut Run) {
    let [ann, bob, nobody] = ["ann", "bob", "nobody"].map(|name| run.group(name).0);
    let set = |name: &StrBytes, mechanism: i8, iterations| {
        message!(ScramCredentialUpsertion;
            name: name.clone(), mechanism: mechanism, iterations: iterations, salt: "salt".into(),
            salted_password: vec![7; 32 * mechanism as usize].into())
    };
    let remove = |name: &StrBytes, mechanism| message!(ScramCredentialDeletion; name: name.clone(), mechanism: mechanism);
    let describe = |run: &mut Run, step, names: &[&StrBytes]| {
        run.settle();
        let users = names
            .iter()
            .map(|&name| message!(UserName; name: name.clone()));
        let request = message!(DescribeUserScramCredentialsRequest; users: Some(users.collect()));
        run.ask_then(step, 0, &request, |run, reply| {
            reply.results.retain(|it| run.owns(&it.user));
            for user in &mut reply.results {
                user.credential_infos.sort_by_key(|it| it.mechanism);
            }
        });
    };
    let alter = |run: &mut Run, step, deletions, upsertions| {
        let request = message!(AlterUserScramCredentialsRequest; deletions: deletions, upsertions: upsertions);
        run.ask(step, 0, &request);
    };
    alter(
        run,
        "create",
        vec![],
        vec![set(&ann, 1, 4096), set(&bob, 2, 16_384)],
    );
    alter(run, "second mechanism", vec![], vec![set(&ann, 2, 5000)]);
    alter(
        run,
        "both at once",
        vec![],
        vec![set(&bob, 1, 4096), set(&bob, 2, 4096)],
    );
    alter(
        run,
        "set and remove",
        vec![remove(&bob, 2)],
        vec![set(&bob, 1, 4096)],
    );
    alter(
        run,
        "iterations",
        vec![],
        vec![set(&ann, 1, 4095), set(&bob, 1, 16_385)],
    );
    alter(
        run,
        "unknown mechanism",
        vec![remove(&ann, 0)],
        vec![set(&bob, 3, 4096)],
    );
    alter(run, "no name", vec![], vec![set(&text(""), 1, 4096)]);
    alter(
        run,
        "remove nothing",
        vec![remove(&bob, 1), remove(&nobody, 1)],
        vec![],
    );
    describe(run, "named", &[&ann, &nobody, &bob, &bob]);
    describe(run, "all", &[]);
    alter(
        run,
        "remove",
        vec![remove(&ann, 1), remove(&bob, 2)],
        vec![],
    );
    describe(run, "after removal", &[&ann, &bob]);
    alter(run, "remove the last", vec![remove(&ann, 2)], vec![]);
}

fn acls(run: &mut Run) {
    let principal = text(&format!("User:{}", run.group("ann").as_str()));
    let [orders, or] = ["orders", "or"].map(|name| run.group(name).0);
    let acl = |name: &StrBytes, pattern_type| {
        message!(AclCreation;
            resource_type: 2, resource_name: name.clone(), resource_pattern_type: pattern_type,
            principal: principal.clone(), host: text("*"), operation: 3, permission_type: 3)
    };
    let create = |creations| message!(CreateAclsRequest; creations: creations);
    let describe = |name: Option<&StrBytes>, pattern_type| {
        message!(DescribeAclsRequest;
            resource_type_filter: ANY, resource_name_filter: name.cloned(),
            pattern_type_filter: pattern_type, principal_filter: Some(principal.clone()),
            host_filter: None, operation: ANY, permission_type: ANY)
    };
    let delete = |run: &mut Run, step, version, filters: &[(Option<&StrBytes>, i8)]| {
        let filters = filters.iter().map(|&(name, pattern_type)| {
            message!(DeleteAclsFilter;
                resource_type_filter: ANY, resource_name_filter: name.cloned(),
                pattern_type_filter: pattern_type, principal_filter: Some(principal.clone()),
                host_filter: None, operation: ANY, permission_type: ANY)
        });
        run.ask(
            step,
            version,
            &message!(DeleteAclsRequest; filters: filters.collect()),
        );
    };
    let (plain, wildcard) = (acl(&orders, LITERAL), text("*"));
    let denial = acl(&or, PREFIXED)
        .with_permission_type(2)
        .with_host(text("10.0.0.0/8"));
    let all = vec![
        plain.clone(),
        plain.clone(),
        denial,
        acl(&wildcard, LITERAL),
    ];
    for version in versions::<CreateAclsRequest>() {
        run.ask("create", version, &create(all.clone()));
        run.settle();
        run.ask("describe", version, &describe(None, ANY));
        run.ask("by name", version, &describe(Some(&orders), ANY));
        run.ask("by effect", version, &describe(Some(&orders), MATCH));
        run.ask("prefixes", version, &describe(None, PREFIXED));
        delete(run, "delete nothing", version, &[(Some(&or), LITERAL)]);
        delete(
            run,
            "delete twice",
            version,
            &[(Some(&or), ANY), (Some(&orders), MATCH)],
        );
        run.settle();
        run.ask("after deletion", version, &describe(None, ANY));
    }
    let filter_codes = vec![
        acl(&orders, ANY),
        acl(&orders, MATCH),
        plain.clone().with_resource_type(ANY),
        plain.clone().with_operation(ANY),
        plain.clone().with_permission_type(ANY),
    ];
    run.ask("codes of filters", 3, &create(filter_codes));
    let faulty = vec![
        acl(&text(""), LITERAL),
        plain.clone().with_resource_type(4),
        plain.clone().with_principal(text("ann")),
        plain.clone().with_host(text("")),
        plain.clone().with_host(text("10.0.0.0/33")),
        plain.clone().with_operation(99),
        plain.with_host(text("a.name")),
    ];
    run.ask("faulty", 3, &create(faulty));
    delete(run, "faulty filter", 3, &[(None, 99), (None, ANY)]);
}
