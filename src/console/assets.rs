//! The files that a browser loads. They are served as they are written.

/// The paths at which `main.js` draws a page.
const PAGES: [&str; 6] = ["/", "/topics", "/topic", "/record", "/groups", "/group"];

macro_rules! files {
    ($($name:literal)*) => {
        &[$(($name, include_str!(concat!("assets/", $name)))),*]
    };
}

const FILES: &[(&str, &str)] = files!(
    "api.js" "changes.js" "chart.js" "cluster.js" "components.css" "dialog.js" "dom.js" "format.js"
    "group.js" "groups.js" "icon.svg" "json.js" "layout.css" "live.js" "login.js" "main.js"
    "record.js" "records.js" "table.js" "topic.js" "topics.js" "urls.js" "widgets.js"
);

/// The content type and the content.
pub fn find(path: &str) -> Option<(&'static str, &'static str)> {
    if PAGES.contains(&path) {
        return Some((
            "text/html; charset=utf-8",
            include_str!("assets/index.html"),
        ));
    }
    let name = path.strip_prefix("/assets/")?;
    let (_, content) = FILES.iter().find(|file| file.0 == name)?;
    let kind = match name.rsplit_once('.')?.1 {
        "css" => "text/css; charset=utf-8",
        "svg" => "image/svg+xml",
        _ => "text/javascript; charset=utf-8",
    };
    Some((kind, content))
}
