//! Keeps the tables of `docs/configuration.md` true to the rows.

use crate::config::security_keys;
use crate::config::setting::Setting;
use crate::config::table::{BROKER, FIXED, NODE, TOPIC};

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
        .chain(NODE)
        .chain(security_keys::ROWS)
        .map(|setting| format!("| {}", cells(setting)));
    let topic = TOPIC.iter().map(|setting| {
        format!(
            "| {} | {}",
            code(setting.topic_key.unwrap_or("")),
            cells(setting)
        )
    });
    let fixed = FIXED.iter().map(|fixed| {
        format!(
            "| `{}` | {} | {} |\n",
            fixed.topic_key,
            code(fixed.value),
            fixed.reason
        )
    });
    let tables: [(&str, String); 3] = [
        (
            "| Key | Default | Values | Meaning |\n|---|---|---|---|\n",
            broker.collect(),
        ),
        (
            "| Topic key | Broker keys | Default | Values | Meaning |\n|---|---|---|---|---|\n",
            topic.collect(),
        ),
        (
            "| Topic key | Only value | Because |\n|---|---|---|\n",
            fixed.collect(),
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
