//! Kafka's rules one by one, and the index against a plain reading of every ACL.

use super::Operation::*;
use super::ResourceType::{Group, Topic};
use super::*;
use crate::security::Principal;

/// `+` allows and `-` denies. A pattern that ends in `..` is a prefix.
fn acl(who: &str, operation: Operation, pattern: &str) -> Acl {
    let (user, host) = who[1..].split_once('@').unwrap_or((&who[1..], "*"));
    let prefix = pattern.strip_suffix("..");
    Acl {
        resource_type: Topic,
        name: prefix.unwrap_or(pattern).into(),
        pattern_type: prefix.map_or(PatternType::Literal, |_| PatternType::Prefixed),
        principal: format!("User:{user}"),
        host: host.into(),
        operation,
        permission: match who.starts_with('+') {
            true => Permission::Allow,
            false => Permission::Deny,
        },
    }
}

fn set(rules: &[(&str, Operation, &str)]) -> Acls {
    let mut acls = Acls::default();
    for &(who, operation, pattern) in rules {
        acls.insert(acl(who, operation, pattern));
    }
    acls
}

fn client(user: &str, host: &str) -> Authorizer {
    Authorizer {
        principal: Principal::user(user),
        host: host.parse().unwrap(),
        allows_unlisted: false,
    }
}

fn ann_may(acls: &Acls, operation: Operation, topic: &str) -> bool {
    client("ann", "10.1.2.3").allows(acls, operation, Topic, topic)
}

#[test]
fn a_pattern_is_a_name_a_prefix_or_the_wildcard() {
    for (pattern, matched, unmatched) in [
        ("orders", &["orders"][..], &["order", "orders2", "*"][..]),
        ("or..", &["or", "orders"], &["o", "for"]),
        ("é..", &["éa"], &["e", "aé", "€"]),
        ("*", &["orders", "*", ""], &[]),
        ("*..", &["*", "*a"], &["orders"]),
    ] {
        let acls = set(&[("+ann", Read, pattern)]);
        assert!(
            matched.iter().all(|it| ann_may(&acls, Read, it)),
            "{pattern}"
        );
        assert!(
            !unmatched.iter().any(|it| ann_may(&acls, Read, it)),
            "{pattern}"
        );
        assert!(!client("ann", "::1").allows(&acls, Read, Group, matched[0]));
    }
}

#[test]
fn a_denial_wins_however_wide_it_is() {
    for (who, pattern) in [("-ann", "ab"), ("-*", "ab"), ("-ann", "a.."), ("-*", "*")] {
        let acls = set(&[("+ann", All, "ab"), ("+*", Read, "*"), (who, Read, pattern)]);
        assert!(!ann_may(&acls, Read, "ab"), "{who} {pattern}");
        assert!(ann_may(&acls, Write, "ab"));
    }
}

#[test]
fn only_a_permission_implies_describing() {
    for code in 3..=15 {
        let operation = Operation::from_code(code).unwrap();
        let allowed = set(&[("+ann", operation, "t")]);
        assert_eq!(
            [Describe, DescribeConfigs].map(|it| ann_may(&allowed, it, "t")),
            [
                [Read, Write, Delete, Alter, Describe].contains(&operation),
                [AlterConfigs, DescribeConfigs].contains(&operation)
            ]
        );
        let denied = set(&[("+ann", All, "t"), ("-ann", operation, "t")]);
        assert_eq!(ann_may(&denied, Describe, "t"), operation != Describe);
    }
}

#[test]
fn a_principal_of_another_type_is_no_user() {
    let mut acls = Acls::default();
    for principal in ["Group:ann", "Group:*", "user:ann"] {
        let principal = principal.into();
        acls.insert(Acl {
            principal,
            ..acl("+ann", Read, "t")
        });
    }
    assert!(!ann_may(&acls, Read, "t"));
    assert!(!client("", "::1").allows(&acls, Read, Topic, "t"));
}

#[test]
fn a_host_is_an_address_in_any_spelling_or_a_range() {
    for (hosts, inside, outside) in [
        ("10.1.2.3", "10.1.2.3", "10.1.2.4"),
        ("0:0:0:0:0:0:0:1", "::1", "127.0.0.1"),
        ("::ffff:10.1.2.3", "10.1.2.3", "::1"),
        ("10.1.2.0/23", "10.1.3.255", "10.1.4.0"),
        ("0.0.0.0/0", "200.1.1.1", "::1"),
        ("2001:db8::/32", "2001:db8:1::", "2001:db9::"),
    ] {
        let acls = set(&[(&format!("+ann@{hosts}"), Read, "t")]);
        let may = |host| client("ann", host).allows(&acls, Read, Topic, "t");
        assert!(may(inside) && !may(outside), "{hosts}");
    }
    assert_eq!(Hosts::parse("localhost"), Some(Hosts::Nowhere));
    for range in ["10.0.0.0/33", "10.0.0/8", "::/129", "/", "10.0.0.0/-1"] {
        assert_eq!(Hosts::parse(range), None, "{range}");
    }
}

#[test]
fn any_acl_closes_a_resource_that_was_open_to_all() {
    let mut ann = client("ann", "::1");
    ann.allows_unlisted = true;
    for pattern in ["ab", "a..", "*"] {
        let mut acls = set(&[("+bob", Write, "abc"), ("+bob", Write, pattern)]);
        assert!(!ann.allows(&acls, Read, Topic, "ab"));
        acls.remove(&acl("+bob", Write, pattern));
        assert!(ann.allows(&acls, Read, Topic, "ab"));
    }
}

#[test]
fn some_topic_is_writable_unless_every_permission_is_overruled() {
    for (allowed, denied, expected) in [
        ("ab", "ab", false),
        ("ab", "a..", false),
        ("ab..", "a..", false),
        ("ab..", "*", false),
        ("*", "*", false),
        ("ab", "abc..", true),
        ("ab..", "ab", true),
        ("ab..", "abc..", true),
        ("*", "a..", true),
    ] {
        let acls = set(&[("+ann", Write, allowed), ("-*", All, denied)]);
        let may = |user, what| client(user, "::1").allows_on_some(&acls, what, Topic);
        assert_eq!(may("ann", Write), expected, "{allowed} but not {denied}");
        assert!(!may("bob", Write) && !may("ann", Read));
        let mut revoked = acls.clone();
        revoked.remove(&acl("+ann", Write, allowed));
        assert!(!client("ann", "::1").allows_on_some(&revoked, Write, Topic));
    }
}

#[test]
fn filters_select_by_name_or_by_effect() {
    let patterns = ["*", "a..", "ab", "ab..", "abc"];
    let acls = set(&patterns.map(|pattern| ("+ann", Read, pattern)));
    for (name, pattern, expected) in [
        (None, PatternFilter::Any, &patterns[..]),
        (Some("ab"), PatternFilter::Any, &["ab", "ab.."]),
        (Some("ab"), PatternFilter::Match, &patterns[..4]),
        (Some("*"), PatternFilter::Any, &["*"]),
        (
            Some("ab"),
            PatternFilter::Only(PatternType::Literal),
            &["ab"],
        ),
        (
            None,
            PatternFilter::Only(PatternType::Prefixed),
            &["a..", "ab.."],
        ),
    ] {
        let expected: Vec<_> = expected.iter().map(|it| acl("+ann", Read, it)).collect();
        for resource_type in [None, Some(Topic)] {
            let name = name.map(String::from);
            let filter = Filter {
                resource_type,
                name,
                pattern,
                ..Filter::default()
            };
            assert_eq!(
                acls.select(&filter),
                Vec::from_iter(&expected),
                "{filter:?}"
            );
        }
    }
    let narrowings: [fn(&mut Filter); 5] = [
        |it| it.resource_type = Some(Group),
        |it| it.principal = Some("User:*".into()),
        |it| it.host = Some("10.1.2.3".into()),
        |it| it.operation = Some(All),
        |it| it.permission = Some(Permission::Deny),
    ];
    for narrow in narrowings {
        let mut filter = Filter::default();
        narrow(&mut filter);
        assert!(acls.select(&filter).is_empty(), "{filter:?}");
    }
}

#[test]
fn the_index_agrees_with_reading_every_acl_through_any_changes() {
    let mut rng = fastrand::Rng::with_seed(8);
    let (mut acls, mut ann) = (Acls::default(), client("ann", "10.1.2.3"));
    ann.allows_unlisted = true;
    for _ in 0..3000 {
        let before = acls.clone();
        if rng.usize(..8) < acls.count() {
            acls.remove(before.iter().nth(rng.usize(..before.count())).unwrap());
            assert_eq!(acls.count() + 1, before.count());
        } else {
            let who = rng.choice(["+ann", "+ann", "+*", "+bob", "-ann", "-*", "-bob"]);
            let pattern = rng.choice(["*", "a", "a..", "ab", "ab..", "b..", "abc"]);
            let operation = rng.choice([Read, Write, All]);
            acls.insert(acl(who.unwrap(), operation.unwrap(), pattern.unwrap()));
        }
        assert_eq!(acls.is_same(&before), acls.count() == before.count());
        for name in ["a", "ab", "abc", "b", "c"] {
            let listed: Vec<_> = acls.iter().filter(|acl| acl.covers(name)).collect();
            let says = |permission| {
                let own = listed.iter().filter(|it| it.principal != "User:bob");
                (own.filter(|it| it.operation != Write)).any(|it| it.permission == permission)
            };
            let expected =
                listed.is_empty() || (says(Permission::Allow) && !says(Permission::Deny));
            assert_eq!(ann.allows(&acls, Read, Topic, name), expected);
        }
    }
}
