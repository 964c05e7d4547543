//! The values of settings. A flag and a line of a file go through the same parser.

use std::fmt::{self, Display};
use std::marker::PhantomData;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::tools::values::{parse_duration, parse_size};

/// A number of bytes, such as `100`, `16KiB` or `1.5GiB`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Size(pub u64);

impl FromStr for Size {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        (parse_size(text).map(Self))
            .ok_or_else(|| format!("`{text}` is not a size such as 100, 16KiB or 2GiB"))
    }
}

/// A number of things, such as `500`, `10k` or `1.5M`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Count(pub u64);

impl FromStr for Count {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let digits = text.trim_end_matches(char::is_alphabetic);
        let exponent = match &text[digits.len()..] {
            "" => Some(0),
            "k" | "K" => Some(3),
            "m" | "M" => Some(6),
            "g" | "G" => Some(9),
            _ => None,
        };
        // In many countries 10.000 means ten thousand, so only a number with a suffix has a point.
        let exponent = exponent.filter(|it| *it > 0 || !digits.contains('.'));
        let number = exponent.and_then(|it| format!("{}e{it}", digits.trim()).parse::<f64>().ok());
        let whole = number.filter(|it| it.fract() == 0.0 && (0.0..1e15).contains(it));
        (whole.map(|it| Self(it as u64)))
            .ok_or_else(|| format!("`{text}` is not a number such as 500, 10k or 1.5M"))
    }
}

/// True or false, in any of YAML's spellings.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Switch(pub bool);

impl FromStr for Switch {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.to_ascii_lowercase().as_str() {
            "true" | "yes" | "on" => Ok(Self(true)),
            "false" | "no" | "off" => Ok(Self(false)),
            _ => Err(format!("`{text}` is neither true nor false")),
        }
    }
}

/// A length of time, such as `500ms` or `2m`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TimeSpan(pub Duration);

impl FromStr for TimeSpan {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        const YEAR: Duration = Duration::from_secs(365 * 24 * 3600);
        match parse_duration(text) {
            Ok(time) if time <= YEAR => Ok(Self(time)),
            Ok(_) => Err(format!("`{text}` is longer than a year")),
            Err(why) => Err(format!("`{text}` is not a time: {why}")),
        }
    }
}

impl Display for TimeSpan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        humantime::format_duration(self.0).fmt(f)
    }
}

impl Serialize for TimeSpan {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// A value that files and reports hold as its text.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Text<T>(pub T);

impl<T: FromStr> FromStr for Text<T> {
    type Err = T::Err;

    fn from_str(text: &str) -> Result<Self, T::Err> {
        text.parse().map(Self)
    }
}

impl<T: Display> Serialize for Text<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&self.0)
    }
}

impl<'de, T: FromStr<Err: Display>> Deserialize<'de> for Text<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        // An error from inside a visitor is given its key and line.
        struct Parse<T>(PhantomData<T>);

        impl<T: FromStr<Err: Display>> de::Visitor<'_> for Parse<T> {
            type Value = Text<T>;

            fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                formatter.write_str("a single value")
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Text<T>, E> {
                text.trim().parse().map_err(E::custom)
            }
        }

        deserializer.deserialize_str(Parse(PhantomData))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_take_decimal_suffixes() {
        for (text, count) in [
            ("0", 0),
            ("10k", 10_000),
            ("1.1 K", 1100),
            ("1M", 1_000_000),
        ] {
            assert_eq!(text.parse(), Ok(Count(count)), "{text}");
        }
        for text in [
            "", "-1", "1.5", "10.000", "10,000", "0.0001k", "1KiB", "k", "inf",
        ] {
            assert!(text.parse::<Count>().is_err(), "{text}");
        }
    }

    #[test]
    fn sizes_take_binary_and_decimal_units() {
        for (text, bytes) in [
            ("100", 100),
            ("16KiB", 16_384),
            ("1.5 m", 1_572_864),
            ("2kB", 2_000),
        ] {
            assert_eq!(text.parse(), Ok(Size(bytes)), "{text}");
        }
        for text in ["", "-1", "1.024", "1,024", "KiB", "1XB", "inf", "1e30"] {
            assert!(text.parse::<Size>().is_err(), "{text}");
        }
    }
}
