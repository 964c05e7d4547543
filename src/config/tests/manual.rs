//! Keeps the tables of `docs/configuration.md` true to the rows.

use crate::config::setting::Setting;
use crate::config::table::{BROKER, NODE, TOPIC};
use crate::config::unsupported::UNSUPPORTED;
use crate::config::{group, security_keys};

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/configuration.md");

fn code(text: &str) -> String {
    if text.is_empty() {
        "none".into()
    } else {
        format!("`{text}`")
    }
}

/// The cells from a setting's broker keys on.
fn cells(setting: &Setting) -> String {
    let keys: Vec<_> = setting.keys().map(|key| code(key.name)).collect();
    let default = setting
        .keys()
        .chain([&setting.key])
        .find_map(|key| Some(key.scaled(key.default?)))
        .unwrap_or_default();
    let default = if default == i64::MAX.to_string() {
        "no limit".into()
    } else {
        code(&default)
    };
    format!(
        "{} | {default} | {} | {} |\n",
        keys.join(", "),
        setting.key.kind.allowed(),
        setting.doc
    )
}

#[test]
fn the_manuals_tables_are_the_codes() {
    let broker = BROKER
        .iter()
        .chain(group::BOUNDS)
        .chain(NODE)
        .chain(security_keys::ROWS)
        .map(|setting| {
            let when = if setting.is_dynamic { "yes" } else { "" };
            format!("| {} {when} |\n", cells(setting).trim_end())
        });
    let groups = group::ROWS.iter().map(|setting| {
        let (name, allowed) = (setting.key.name, setting.key.kind.allowed());
        format!("| `{name}` | {allowed} | {} |\n", setting.doc)
    });
    let topic = TOPIC.iter().map(|setting| {
        format!(
            "| {} | {}",
            code(setting.topic_key.unwrap_or("")),
            cells(setting)
        )
    });
    let refused = UNSUPPORTED.iter().map(|row| {
        let [keys, accepted] = [row.keys, row.accepted].map(|words| match words {
            [] => code(""),
            _ => Vec::from_iter(words.iter().map(|it| code(it))).join(", "),
        });
        format!("| {keys} | {accepted} | {} |\n", row.reason)
    });
    let tables: [(&str, String); 4] = [
        (
            "| Key | Default | Values | Meaning | Dynamic |\n|---|---|---|---|---|\n",
            broker.collect(),
        ),
        (
            "| Topic key | Broker keys | Default | Values | Meaning |\n|---|---|---|---|---|\n",
            topic.collect(),
        ),
        (
            "| Group key | Values | Meaning |\n|---|---|---|\n",
            groups.collect(),
        ),
        (
            "| Keys | Accepted values | Others are refused because |\n|---|---|---|\n",
            refused.collect(),
        ),
    ];

    let page = std::fs::read_to_string(PAGE).unwrap();
    let mut wanted = page.clone();
    for (head, rows) in tables {
        let start = wanted.find(head).expect(head) + head.len();
        let old = wanted[start..]
            .split_inclusive('\n')
            .take_while(|line| line.starts_with('|'));
        let length: usize = old.map(str::len).sum();
        wanted.replace_range(start..start + length, &rows);
    }
    if std::env::var_os("HAYASE_UPDATE_DOCS").is_some() {
        std::fs::write(PAGE, wanted).unwrap();
    } else {
        assert!(
            page == wanted,
            "run HAYASE_UPDATE_DOCS=1 cargo test --lib config::"
        );
    }
}
