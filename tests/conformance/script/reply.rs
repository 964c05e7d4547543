//! Flattens any reply into `field path` and value, by way of its `Debug` form.
//!
//! An array's elements are named by their identifying fields, because the protocol promises no order.

use std::str::Lines;

/// The fields that tell an element from its neighbours. The first one with a value names it.
const IDENTIFIERS: &[&str] = &[
    "name",
    "topic",
    "resource_name",
    "user",
    "group_id",
    "transactional_id",
    "key",
    "entity_type",
    "member_id",
    "api_key",
    "node_id",
    "broker_id",
    "partition_index",
    "partition",
    "index",
    "batch_index",
    "topic_id",
];

enum Node {
    Leaf(String),
    Struct(Vec<(String, Node)>),
    Array(Vec<Node>),
}

/// `pretty` is a reply formatted with `{:#?}`.
pub fn flatten(pretty: &str) -> Vec<(String, String)> {
    let mut lines = pretty.lines();
    let mut facts = Vec::new();
    visit(parse(lines.next().unwrap(), &mut lines), "", &mut facts);
    facts
}

fn parse(first: &str, lines: &mut Lines) -> Node {
    let opener = first.chars().last().unwrap();
    if !"{[(".contains(opener) {
        return match first.trim_end_matches(',') {
            "[]" => Node::Array(Vec::new()),
            value => Node::Leaf(value.to_owned()),
        };
    }
    let mut children = Vec::new();
    while let Some(line) = lines.next().map(str::trim)
        && !line.starts_with(['}', ']', ')'])
    {
        let (name, value) = if opener == '{' {
            line.split_once(": ").unwrap()
        } else {
            ("", line)
        };
        children.push((name.to_owned(), parse(value, lines)));
    }
    match opener {
        '{' => Node::Struct(children),
        '[' => Node::Array(children.into_iter().map(|(_, node)| node).collect()),
        _ => children.remove(0).1,
    }
}

fn visit(node: Node, path: &str, facts: &mut Vec<(String, String)>) {
    match node {
        Node::Leaf(value) => facts.push((path.to_owned(), value)),
        Node::Struct(fields) => {
            for (name, child) in fields {
                visit(child, &format!("{path}.{name}"), facts);
            }
        }
        Node::Array(elements) => {
            facts.push((format!("{path}.len"), elements.len().to_string()));
            let mut seen: Vec<String> = Vec::new();
            for (index, element) in elements.into_iter().enumerate() {
                let id = identify(&element).unwrap_or_else(|| index.to_string());
                let repeats = "'".repeat(seen.iter().filter(|earlier| **earlier == id).count());
                visit(element, &format!("{path}[{id}{repeats}]"), facts);
                seen.push(id);
            }
        }
    }
}

fn identify(element: &Node) -> Option<String> {
    let Node::Struct(fields) = element else {
        return None;
    };
    IDENTIFIERS.iter().find_map(
        |wanted| match fields.iter().find(|(name, _)| name == wanted)? {
            (_, Node::Leaf(value)) if value != "\"\"" && value != "None" => {
                Some(value.trim_matches('"').to_owned())
            }
            _ => None,
        },
    )
}

/// Hides what two correct brokers need not agree on. `None` drops the field.
pub fn normalise(path: &str, value: String, own_port: u16) -> Option<String> {
    let number = value.parse::<i64>().unwrap_or(-1);
    let hidden = match path.rsplit('.').next().unwrap() {
        // Prose is for people.
        "error_message"
        | "acknowledge_error_message"
        | "batch_index_error_message"
        | "documentation" => return None,
        "port" if number == i64::from(own_port) => "<its own>",
        "cluster_id" | "log_dir" if value.len() > "None".len() => "<some>",
        "producer_id" | "log_append_time_ms" if number >= 0 => "<some>",
        "session_id" if value != "0" => "<some>",
        "total_bytes" | "usable_bytes" if number > 0 => "<some>",
        _ => return Some(value),
    };
    Some(hidden.to_owned())
}
