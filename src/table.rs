//! One table, written as text, Markdown or HTML. Names from files and brokers stay plain text.

use crate::escape::escaped;

/// What starts emphasis, code, a link, a tag, an entity or another cell.
const MARKDOWN_SIGNS: &str = "\\`*_~[]<>&|$";

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    Text,
    Markdown,
    Html,
}

pub(super) struct Table {
    /// The first columns hold words. The rest hold numbers, and are aligned to the right.
    word_columns: usize,
    header: Vec<String>,
    rows: Vec<Vec<String>>,
}

impl Format {
    pub(super) fn escape(self, text: &str) -> String {
        let text = escaped(text);
        match self {
            Self::Text => text,
            Self::Markdown => text.chars().fold(String::new(), |mut plain, letter| {
                plain.extend(MARKDOWN_SIGNS.contains(letter).then_some('\\'));
                plain.push(letter);
                plain
            }),
            Self::Html => text
                .replace('&', "&amp;")
                .replace('<', "&lt;")
                .replace('>', "&gt;"),
        }
    }

    pub(super) fn paragraph(self, text: &str) -> String {
        match self {
            Self::Html => format!("<p>{}</p>\n", self.escape(text)),
            _ => self.escape(text) + "\n",
        }
    }
}

impl Table {
    pub fn new<'a>(word_columns: usize, header: impl IntoIterator<Item = &'a str>) -> Self {
        Self {
            word_columns,
            header: header.into_iter().map(str::to_owned).collect(),
            rows: Vec::new(),
        }
    }

    pub fn push(&mut self, row: impl IntoIterator<Item = String>) {
        self.rows.push(row.into_iter().collect());
    }

    pub fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }

    pub fn render(&self, format: Format) -> String {
        let header = Some(&self.header).filter(|header| !header.is_empty());
        let escaped = |row: &Vec<String>| row.iter().map(|cell| format.escape(cell)).collect();
        let rows: Vec<Vec<String>> = header.into_iter().chain(&self.rows).map(escaped).collect();
        let width = |column: usize| {
            rows.iter()
                .map(|row| row[column].chars().count())
                .max()
                .unwrap_or(0)
        };
        let mut out = String::new();
        for (index, row) in rows.iter().enumerate() {
            let is_header = index == 0 && header.is_some();
            let tag = if is_header { "th" } else { "td" };
            let cells = row.iter().enumerate().map(|(column, cell)| {
                match (format, column < self.word_columns) {
                    (Format::Text, true) => format!("{cell:<0$}  ", width(column)),
                    (Format::Text, false) => format!("{cell:>0$}  ", width(column)),
                    (Format::Markdown, _) => format!("| {cell} "),
                    (Format::Html, true) => format!("<{tag}>{cell}</{tag}>"),
                    (Format::Html, false) => format!("<{tag} class=\"number\">{cell}</{tag}>"),
                }
            });
            let line: String = cells.collect();
            out += &match format {
                Format::Text => format!("{}\n", line.trim_end()),
                Format::Markdown if is_header => {
                    let rule = "|---".repeat(self.word_columns)
                        + &"|--:".repeat(row.len() - self.word_columns);
                    format!("{line}|\n{rule}|\n")
                }
                Format::Markdown => format!("{line}|\n"),
                Format::Html => format!("<tr>{line}</tr>\n"),
            };
        }
        if format == Format::Html {
            format!("<table>\n{out}</table>\n")
        } else {
            out
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_break_out_of_its_cell() {
        let mut table = Table::new(1, ["name", "n"]);
        table.push(["<b>|\x1b\n".to_owned(), "10".to_owned()]);
        assert_eq!(
            table.render(Format::Text),
            "name           n\n<b>|\\u{1b}\\n  10\n"
        );
        assert_eq!(
            table.render(Format::Markdown),
            "| name | n |\n|---|--:|\n| \\<b\\>\\|\\\\u{1b}\\\\n | 10 |\n"
        );
        let html = table.render(Format::Html);
        assert!(html.contains(r"<td>&lt;b&gt;|\u{1b}\n</td>"), "{html}");
    }

    #[test]
    fn a_name_is_no_link_or_image_in_markdown() {
        let shown = Format::Markdown.escape("![a](b) *c* `d` &lt;\u{202e}");
        assert_eq!(shown, r"!\[a\](b) \*c\* \`d\` \&lt;\\u{202e}");
    }
}
