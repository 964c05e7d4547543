//! Setting and describing quotas. The scene's own names keep them from binding any other scene.

use kafka_protocol::messages::describe_client_quotas_request::ComponentData;
use kafka_protocol::messages::*;

use super::{Run, Scene, versions};
use crate::support::{QuotaEntity, alter_quotas as alter, message, text};

pub const SCENES: &[Scene] = &[("quotas", quotas)];

const PRODUCER: &str = "producer_byte_rate";
const CONSUMER: &str = "consumer_byte_rate";

fn describe(
    run: &mut Run,
    step: &str,
    version: i16,
    strict: bool,
    filter: &[(&str, i8, Option<&str>)],
) {
    let components = filter.iter().map(|&(kind, match_type, name)| {
        message!(ComponentData; entity_type: text(kind), match_type: match_type, _match: name.map(text))
    });
    let request =
        message!(DescribeClientQuotasRequest; components: components.collect(), strict: strict);
    run.ask_then(step, version, &request, |run, reply| {
        let Some(entries) = &mut reply.entries else {
            return;
        };
        entries.retain(|entry| {
            let mut names = entry.entity.iter().flat_map(|it| &it.entity_name);
            names.any(|name| run.owns(name))
        });
        for entry in entries.iter_mut() {
            entry.entity.sort_by_key(|it| it.entity_type.clone());
        }
        entries.sort_by_key(|entry| format!("{:?}", entry.entity));
    });
}

fn quotas(run: &mut Run) {
    let (user, client) = (run.group("user"), run.group("client"));
    let (user, client) = (Some(user.as_str()), Some(client.as_str()));
    let entities: [QuotaEntity; 4] = [
        &[("user", user)],
        &[("client-id", client)],
        &[("user", user), ("client-id", client)],
        &[("user", user), ("client-id", None)],
    ];
    let rate = [(PRODUCER, Some(1000.0))];
    for version in versions::<AlterClientQuotasRequest>() {
        for (index, entity) in entities.into_iter().enumerate() {
            let edits = [rate[0], (CONSUMER, Some(2000.0 + index as f64))];
            run.ask(&format!("set {index}"), version, &alter(entity, &edits));
        }
    }
    let of_user = |edits: &[(&str, Option<f64>)]| alter(entities[0], edits);
    let (address, connections) = (
        ("ip", Some("127.0.0.9")),
        [("connection_creation_rate", Some(5.0))],
    );
    let mut twice = of_user(&rate);
    twice.entries.push(twice.entries[0].clone());
    for (step, request) in [
        (
            "only a check",
            of_user(&[(PRODUCER, Some(5.0))]).with_validate_only(true),
        ),
        ("remove", alter(entities[1], &[(CONSUMER, None)])),
        ("remove an unknown key", of_user(&[("unknown", None)])),
        ("unknown key", of_user(&[("unknown", Some(1.0))])),
        ("zero", of_user(&[(PRODUCER, Some(0.0))])),
        ("negative", of_user(&[(PRODUCER, Some(-1.0))])),
        ("a fraction", of_user(&[(PRODUCER, Some(1.5))])),
        ("a key twice", of_user(&[rate[0]; 2])),
        ("an entity twice", twice),
        (
            "time and mutations",
            of_user(&[
                ("request_percentage", Some(12.5)),
                ("controller_mutation_rate", Some(0.5)),
            ])
            .with_validate_only(true),
        ),
        ("no time", of_user(&[("request_percentage", Some(0.0))])),
        ("a user's connections", of_user(&connections)),
        (
            "an address",
            alter(&[address], &connections).with_validate_only(true),
        ),
        ("an address's bytes", alter(&[address], &rate)),
        (
            "a part of a connection",
            alter(&[address], &[(connections[0].0, Some(1.5))]),
        ),
        (
            "an address with a user",
            alter(&[address, ("user", user)], &connections),
        ),
        ("no entity", alter(&[], &rate)),
        ("an empty name", alter(&[("user", Some(""))], &rate)),
        ("unknown type", alter(&[("team", user)], &rate)),
    ] {
        run.ask(step, 1, &request);
    }
    run.settle();

    for version in versions::<DescribeClientQuotasRequest>() {
        describe(run, "all", version, false, &[]);
    }
    let filters: [(&str, &[_]); 5] = [
        ("nothing", &[]),
        ("a user", &[("user", 0, user)]),
        ("any client", &[("client-id", 2, None)]),
        (
            "the default client",
            &[("user", 2, None), ("client-id", 1, None)],
        ),
        ("addresses", &[("ip", 2, None)]),
    ];
    for (step, filter) in filters {
        describe(run, step, 1, false, filter);
        describe(run, &format!("only {step}"), 1, true, filter);
    }
    let bad_filters: [(&str, &[_]); 7] = [
        ("filter of no type", &[("", 2, None)]),
        ("filter of an unknown type", &[("team", 2, None)]),
        ("exact with no name", &[("user", 0, None)]),
        ("default with a name", &[("user", 1, user)]),
        ("unknown match", &[("user", 7, None)]),
        ("a type twice", &[("user", 2, None); 2]),
        ("address and user", &[("ip", 2, None), ("user", 2, None)]),
    ];
    for (step, filter) in bad_filters {
        describe(run, step, 1, false, filter);
    }

    for entity in entities {
        let removal = alter(entity, &[(PRODUCER, None), (CONSUMER, None)]);
        run.client.call(1, &removal);
    }
    run.settle();
    describe(run, "after removal", 1, false, &[]);
}
