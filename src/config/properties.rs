//! Reads a Java properties file.

use encoding_rs::UTF_8;
use java_properties::{LineContent, PropertiesIter};

/// One `key=value`, with the line on which it starts.
#[derive(Debug, PartialEq, Eq)]
pub struct Property {
    pub line: usize,
    pub key: String,
    pub value: String,
}

#[derive(Debug, thiserror::Error)]
#[error("line {line}: \\u must be followed by four hex digits; write a backslash as \\\\")]
pub struct BadEscape {
    line: usize,
}

/// The properties in file order. The text is UTF-8 unless a byte-order mark says otherwise.
pub fn read_properties(bytes: &[u8]) -> Result<Vec<Property>, BadEscape> {
    // The parser drops a last line that ends in a backslash unless another line follows it.
    let text = format!("{}\n", UTF_8.decode(bytes).0).replace("\r\n", "\n");
    let mut properties = Vec::new();
    for line in PropertiesIter::new_with_encoding(text.as_bytes(), UTF_8) {
        match line {
            Ok(line) => {
                if let LineContent::KVPair(key, value) = line.content() {
                    properties.push(Property {
                        line: line.line_number(),
                        key: key.trim().to_owned(),
                        value: value.clone(),
                    });
                }
            }
            Err(error) => {
                // The parser reads escapes in comments too, where Java does not: `# C:\users`.
                let line = error.line_number().unwrap_or(1);
                let source = text.split(['\n', '\r']).nth(line - 1).unwrap_or_default();
                if !source.trim_start().starts_with(['#', '!']) {
                    return Err(BadEscape { line });
                }
            }
        }
    }
    Ok(properties)
}
