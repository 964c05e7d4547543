//! Keeps the relative links of the README and of `docs/` pointing at files and headings that exist.

use std::fs;
use std::path::{Path, PathBuf};

/// The lines outside fenced code.
fn prose(page: &str) -> impl Iterator<Item = &str> {
    let mut is_code = false;
    page.lines().filter(move |line| {
        is_code ^= line.starts_with("```");
        !is_code
    })
}

/// The anchor that GitHub gives a heading.
fn anchor(line: &str) -> Option<String> {
    let title = line.strip_prefix('#')?.trim_start_matches('#').trim();
    let title = title.to_lowercase().replace(' ', "-");
    Some(title.replace(|c: char| !c.is_alphanumeric() && !"-_".contains(c), ""))
}

fn relative_links(page: &str) -> impl Iterator<Item = &str> {
    prose(page)
        .flat_map(|line| line.split("](").skip(1))
        .filter_map(|rest| Some(rest.split_once(')')?.0))
        .filter(|link| !link.contains("://"))
}

fn resolves(page: &Path, link: &str) -> bool {
    let (file, wanted) = link.split_once('#').unwrap_or((link, ""));
    let target = match file {
        "" => page.to_owned(),
        file => page.with_file_name(file),
    };
    if wanted.is_empty() {
        return target.exists();
    }
    let text = fs::read_to_string(target).unwrap_or_default();
    prose(&text).filter_map(anchor).any(|found| found == wanted)
}

fn readme() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("README.md")
}

#[test]
fn every_relative_link_resolves() {
    let docs = fs::read_dir(readme().with_file_name("docs")).unwrap();
    let pages = docs.map(|entry| entry.unwrap().path()).chain([readme()]);
    let (mut checked, mut broken) = (0, Vec::new());
    for page in pages.filter(|path| path.extension().is_some_and(|it| it == "md")) {
        for link in relative_links(&fs::read_to_string(&page).unwrap()) {
            checked += 1;
            if !resolves(&page, link) {
                broken.push(format!("{}: {link}", page.display()));
            }
        }
    }
    assert!(checked > 0, "no link was found");
    assert!(broken.is_empty(), "{broken:#?}");
}

#[test]
fn a_missing_file_or_heading_is_noticed() {
    assert!(resolves(&readme(), "#hayase"));
    for link in ["#nowhere", "docs/nowhere.md", "docs/storage.md#nowhere"] {
        assert!(!resolves(&readme(), link), "{link}");
    }
}
