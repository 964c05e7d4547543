//! Finds import cycles, and imports that a table of layers does not allow.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use crate::tree::{Import, Path, Tree};

/// A top-level module, and the paths that it may import, separated by spaces.
pub type Layer = (&'static str, &'static str);

/// For each edge between siblings, one import that makes it.
type Graph<'a> = BTreeMap<&'a str, BTreeMap<&'a str, &'a Import>>;

/// The node for the items that a parent module defines itself.
const PARENT: &str = "mod.rs";

/// Describes the cycles among the top-level modules, and among the children of each.
pub fn cycles(tree: &Tree) -> Vec<String> {
    let imports = tree.imports();
    let parents = tree.top_level_modules().map(|name| vec![name.to_owned()]);
    let mut reports = Vec::new();
    for parent in [Path::new()].into_iter().chain(parents) {
        let graph = graph_of_children(&parent, &imports);
        // Every edge that is part of any cycle appears in at least one report.
        let mut reported = BTreeSet::new();
        let edges = (graph.iter()).flat_map(|(&from, to)| to.keys().map(move |&to| (from, to)));
        let mut found: Vec<_> = edges
            .filter_map(|(from, to)| Some([vec![from], shortest_path(&graph, to, from)?].concat()))
            .collect();
        found.sort_by_key(Vec::len);
        for cycle in found {
            if reported.contains(&(cycle[0], cycle[1])) {
                continue;
            }
            let scope = parent.first().map_or("crate", String::as_str);
            let mut report = format!("cycle in {scope}: {}", cycle.join(" -> "));
            for edge in cycle.windows(2) {
                reported.insert((edge[0], edge[1]));
                report += &format!("\n    {}", describe(graph[edge[0]][edge[1]]));
            }
            reports.push(report);
        }
    }
    reports
}

/// Describes the modules that have no layer, and the imports that their layers do not allow.
pub fn forbidden_imports(tree: &Tree, layers: &[Layer]) -> BTreeSet<String> {
    let layers: BTreeMap<_, _> = layers.iter().copied().collect();
    let unlisted = (tree.top_level_modules()).filter(|name| !layers.contains_key(name));
    let mut reports: BTreeSet<_> = unlisted
        .map(|name| format!("{name} has no layer"))
        .collect();
    for import in tree.imports() {
        let Some((from, allowed)) =
            (import.from.first()).and_then(|it| layers.get_key_value(&**it))
        else {
            continue;
        };
        let path = import.to.path().join("::") + "::";
        let covers = |prefix: &str| {
            // Naming a module imports nothing yet: each item used through it is checked.
            let prefix = format!("{prefix}::");
            path.starts_with(&prefix) || import.to.item.is_none() && prefix.starts_with(&path)
        };
        if !covers(from) && !allowed.split_whitespace().any(covers) {
            reports.insert(describe(&import));
        }
    }
    reports
}

fn describe(import: &Import) -> String {
    format!("{} imports {}", import.file, import.to.path().join("::"))
}

fn graph_of_children<'a>(parent: &Path, imports: &'a [Import]) -> Graph<'a> {
    let node = |module: &'a Path| {
        let below = module.strip_prefix(&parent[..])?;
        Some(below.first().map_or(PARENT, String::as_str))
    };
    let mut graph = Graph::new();
    for import in imports {
        let names_parent = import.to.item.is_none() && import.to.module == *parent;
        if let (Some(from), Some(to)) = (node(&import.from), node(&import.to.module))
            && from != to
            && !names_parent
        {
            graph.entry(from).or_default().entry(to).or_insert(import);
        }
    }
    graph
}

/// Includes both ends.
fn shortest_path<'a>(graph: &Graph<'a>, start: &'a str, end: &str) -> Option<Vec<&'a str>> {
    let (mut queue, mut seen) = (VecDeque::from([vec![start]]), BTreeSet::from([start]));
    while let Some(path) = queue.pop_front() {
        let last = path[path.len() - 1];
        if last == end {
            return Some(path);
        }
        let next = graph.get(last).into_iter().flat_map(BTreeMap::keys);
        queue.extend((next.filter(|&&it| seen.insert(it))).map(|&it| [&path[..], &[it]].concat()));
    }
    None
}
