//! Small text files that hold a few named numbers and a checksum. No I/O.

use crate::protocol::crc::crc32c;

pub struct NumbersFile<const N: usize> {
    pub name: &'static str,
    pub keys: [&'static str; N],
}

impl<const N: usize> NumbersFile<N> {
    pub fn to_text(&self, numbers: [i64; N]) -> String {
        let lines = self.keys.iter().zip(numbers);
        let lines: String = lines.map(|(key, it)| format!("{key}: {it}\n")).collect();
        let text = format!("version: 0\n{lines}");
        format!("{text}crc: {}\n", crc32c(text.as_bytes()))
    }

    /// `None` unless `bytes` are exactly what [`Self::to_text`] gives.
    pub fn parse(&self, bytes: &[u8]) -> Option<[i64; N]> {
        let text = str::from_utf8(bytes).ok()?;
        let mut lines = text.lines().skip(1);
        let mut numbers = [0; N];
        for number in &mut numbers {
            *number = lines.next()?.split_once(": ")?.1.parse().ok()?;
        }
        (self.to_text(numbers) == text).then_some(numbers)
    }
}
