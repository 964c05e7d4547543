//! The table printer of the command line and of benchmark reports: text, Markdown or HTML.
//!
//! Cells may hold names from files and brokers, so each is escaped for its format. Text columns are
//! aligned by display width.

use console::measure_text_width;

use crate::escape::escaped;

/// The characters that start emphasis, code, a link, a tag, an entity or another cell.
const MARKDOWN_SPECIALS: &str = "\\`*_~[]<>&|$";

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum TableFormat {
    Text,
    Markdown,
    Html,
}

pub struct Table {
    /// The number of leading columns that are left-aligned. The rest hold numbers and are
    /// right-aligned.
    text_columns: usize,
    header: Vec<String>,
    rows: Vec<Vec<String>>,
}

impl TableFormat {
    pub fn escape(self, text: &str) -> String {
        let text = escaped(text);
        match self {
            Self::Text => text,
            Self::Markdown => text.chars().fold(String::new(), |mut plain, letter| {
                plain.extend(MARKDOWN_SPECIALS.contains(letter).then_some('\\'));
                plain.push(letter);
                plain
            }),
            Self::Html => text
                .replace('&', "&amp;")
                .replace('<', "&lt;")
                .replace('>', "&gt;"),
        }
    }

    pub fn paragraph(self, text: &str) -> String {
        match self {
            Self::Html => format!("<p>{}</p>\n", self.escape(text)),
            _ => self.escape(text) + "\n",
        }
    }
}

impl Table {
    pub fn new<'a>(text_columns: usize, header: impl IntoIterator<Item = &'a str>) -> Self {
        Self {
            text_columns,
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

    pub fn render(&self, format: TableFormat) -> String {
        let header = Some(&self.header).filter(|header| !header.is_empty());
        let escaped = |row: &Vec<String>| row.iter().map(|cell| format.escape(cell)).collect();
        let rows: Vec<Vec<String>> = header.into_iter().chain(&self.rows).map(escaped).collect();
        let mut widths = vec![0; rows.first().map_or(0, Vec::len)];
        for row in &rows {
            for (width, cell) in widths.iter_mut().zip(row) {
                *width = measure_text_width(cell).max(*width);
            }
        }
        // `format!` pads by `char`, which misaligns wide characters and combining marks.
        let padding =
            |column: usize, cell: &str| " ".repeat(widths[column] - measure_text_width(cell));
        let mut out = String::new();
        for (index, row) in rows.iter().enumerate() {
            let is_header = index == 0 && header.is_some();
            let tag = if is_header { "th" } else { "td" };
            let cells = row.iter().enumerate().map(|(column, cell)| {
                match (format, column < self.text_columns) {
                    (TableFormat::Text, true) => format!("{cell}{}  ", padding(column, cell)),
                    (TableFormat::Text, false) => format!("{}{cell}  ", padding(column, cell)),
                    (TableFormat::Markdown, _) => format!("| {cell} "),
                    (TableFormat::Html, true) => format!("<{tag}>{cell}</{tag}>"),
                    (TableFormat::Html, false) => format!("<{tag} class=\"number\">{cell}</{tag}>"),
                }
            });
            let line: String = cells.collect();
            out += &match format {
                TableFormat::Text => format!("{}\n", line.trim_end()),
                TableFormat::Markdown if is_header => {
                    let rule = "|---".repeat(self.text_columns)
                        + &"|--:".repeat(row.len() - self.text_columns);
                    format!("{line}|\n{rule}|\n")
                }
                TableFormat::Markdown => format!("{line}|\n"),
                TableFormat::Html => format!("<tr>{line}</tr>\n"),
            };
        }
        if format == TableFormat::Html {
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
            table.render(TableFormat::Text),
            "name           n\n<b>|\\u{1b}\\n  10\n"
        );
        assert_eq!(
            table.render(TableFormat::Markdown),
            "| name | n |\n|---|--:|\n| \\<b\\>\\|\\\\u{1b}\\\\n | 10 |\n"
        );
        let html = table.render(TableFormat::Html);
        assert!(html.contains(r"<td>&lt;b&gt;|\u{1b}\n</td>"), "{html}");
    }

    #[test]
    fn columns_align_by_display_width() {
        let mut table = Table::new(1, ["name", "n"]);
        // CJK, an emoji, emoji joined by ZWJ, and a combining accent.
        for (name, number) in [
            ("早瀬川", "1"),
            ("🦀", "十"),
            ("👩\u{200d}🔬", "3"),
            ("e\u{301}", "444"),
        ] {
            table.push([name.to_owned(), number.to_owned()]);
        }
        let expected = [
            "name      n",
            "早瀬川    1",
            "🦀       十",
            "👩\u{200d}🔬        3",
            "e\u{301}       444",
        ];
        assert_eq!(table.render(TableFormat::Text), expected.join("\n") + "\n");
    }

    #[test]
    fn a_name_is_no_link_or_image_in_markdown() {
        let shown = TableFormat::Markdown.escape("![a](b) *c* `d` &lt;\u{202e}");
        assert_eq!(shown, r"!\[a\](b) \*c\* \`d\` \&lt;\\u{202e}");
    }
}
