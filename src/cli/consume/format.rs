//! How `hayase consume` prints a record.

use std::io::{self, Write};

use crate::client::Record;
use crate::escape::escaped_except;
use crate::tools::values::format_time;

pub(super) const HELP: &str = "Print each record by this template, and a newline: %t topic, \
    %p partition, %o offset, %d time, %T time in milliseconds, %k key, %v value, %K and %V their \
    sizes, %h headers, %%, \\t, \\n and \\\\";

#[derive(Clone, Debug, PartialEq, Eq)]
enum Part {
    Text(String),
    Topic,
    Partition,
    Offset,
    Time,
    TimeMs,
    Key,
    Value,
    KeySize,
    ValueSize,
    Headers,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Format(Vec<Part>);

impl Format {
    /// The value, after the key and `separator` if there is one.
    pub fn plain(separator: Option<&str>) -> Self {
        let key = separator.map(|separator| [Part::Key, Part::Text(separator.to_owned())]);
        Self(key.into_iter().flatten().chain([Part::Value]).collect())
    }

    pub fn parse(template: &str) -> Result<Self, String> {
        let (mut parts, mut letters) = (Vec::new(), template.chars());
        let text = |letter: char| Part::Text(letter.into());
        while let Some(letter) = letters.next() {
            let next = matches!(letter, '%' | '\\')
                .then(|| letters.next())
                .flatten();
            parts.push(match (letter, next) {
                ('%', Some('t')) => Part::Topic,
                ('%', Some('p')) => Part::Partition,
                ('%', Some('o')) => Part::Offset,
                ('%', Some('d')) => Part::Time,
                ('%', Some('T')) => Part::TimeMs,
                ('%', Some('k')) => Part::Key,
                // kcat writes the value as %s.
                ('%', Some('v' | 's')) => Part::Value,
                ('%', Some('K')) => Part::KeySize,
                ('%', Some('V' | 'S')) => Part::ValueSize,
                ('%', Some('h')) => Part::Headers,
                ('\\', Some('n')) => text('\n'),
                ('\\', Some('t')) => text('\t'),
                ('%', Some('%')) | ('\\', Some('\\')) => text(letter),
                ('%' | '\\', _) => {
                    let next = String::from_iter(next);
                    return Err(format!(
                        "{letter}{next} means nothing; --help lists the fields"
                    ));
                }
                _ => text(letter),
            });
        }
        if parts.iter().all(|part| matches!(part, Part::Text(_))) {
            return Err(
                "it has no field, such as %v for the value; for JSON, use --json".to_owned(),
            );
        }
        // Other tools need the newline to be written out.
        parts.pop_if(|last| *last == text('\n'));
        Ok(Self(parts))
    }

    /// A pipe or a file gets the raw bytes. A terminal would interpret control characters.
    pub fn print(
        &self,
        record: &Record<'_>,
        is_terminal: bool,
        out: &mut impl Write,
    ) -> io::Result<()> {
        let size = |bytes: Option<&[u8]>| bytes.map_or(-1, |bytes| bytes.len() as i64);
        for part in &self.0 {
            match part {
                Part::Text(text) => out.write_all(text.as_bytes()),
                Part::Topic => write_bytes(Some(record.topic().as_bytes()), is_terminal, out),
                Part::Partition => write!(out, "{}", record.partition()),
                Part::Offset => write!(out, "{}", record.offset()),
                Part::Time => out.write_all(format_time(record.timestamp_ms()).as_bytes()),
                Part::TimeMs => write!(out, "{}", record.timestamp_ms()),
                Part::Key => write_bytes(record.key(), is_terminal, out),
                Part::Value => write_bytes(record.value(), is_terminal, out),
                Part::KeySize => write!(out, "{}", size(record.key())),
                Part::ValueSize => write!(out, "{}", size(record.value())),
                Part::Headers => record
                    .headers()
                    .enumerate()
                    .try_for_each(|(index, header)| {
                        out.write_all(if index == 0 { b"" } else { b"," })?;
                        write_bytes(Some(header.name()), is_terminal, out)?;
                        out.write_all(if header.value().is_some() { b"=" } else { b"" })?;
                        write_bytes(header.value(), is_terminal, out)
                    }),
            }?;
        }
        out.write_all(b"\n")
    }
}

fn write_bytes(bytes: Option<&[u8]>, is_terminal: bool, out: &mut impl Write) -> io::Result<()> {
    match bytes.unwrap_or_default() {
        bytes if is_terminal => {
            let text = String::from_utf8_lossy(bytes);
            out.write_all(escaped_except(&text, &['\n', '\t']).as_bytes())
        }
        bytes => out.write_all(bytes),
    }
}
