//! The types that describe a row of the table, and the validation of a value against a row.

use std::collections::BTreeSet;

use super::list::items;
use super::throttled::ThrottledReplicas;
use super::{listeners, voters};

/// `i64::MAX`, which means "never" or "no limit".
pub(super) const NEVER: &str = "9223372036854775807";

/// A setting's type, with the values that it allows.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ValueType {
    Bool,
    /// The integer types carry their least value.
    Short(i64),
    Int(i64),
    Long(i64),
    IntWithin(i32, i32),
    /// A number from 0 to 1.
    Ratio,
    /// A number above 0.
    Rate,
    Text,
    /// The name of a Java class.
    Class,
    /// Text that no message and no response may show.
    Password,
    Directory,
    /// At least one.
    Directories,
    OneOf(&'static [&'static str]),
    List,
    ListOf(&'static [&'static str]),
    Endpoints,
    Addresses,
    Voters,
    Replicas,
    NodeIds,
}

impl ValueType {
    pub(super) fn is_list(self) -> bool {
        matches!(
            self,
            Self::List
                | Self::ListOf(_)
                | Self::Directories
                | Self::Endpoints
                | Self::Voters
                | Self::Replicas
                | Self::NodeIds
        )
    }

    /// The value in canonical form, or what is wrong with it.
    pub(super) fn check(self, value: &str) -> Result<String, String> {
        let value = value.trim();
        let within = |least: i64, most: i64| {
            let number = value.parse::<i64>().ok();
            number
                .filter(|number| (least..=most).contains(number))
                .map(|number| number.to_string())
        };
        let real = |allowed: fn(f64) -> bool| {
            let number = value.parse().ok().filter(|&number| allowed(number));
            number.map(|number: f64| format!("{number:?}").replace('e', "E"))
        };
        let checked = match self {
            Self::Bool => ["true", "false"]
                .into_iter()
                .find(|word| word.eq_ignore_ascii_case(value))
                .map(str::to_owned),
            Self::Short(least) => within(least, i16::MAX.into()),
            Self::Int(least) => within(least, i32::MAX.into()),
            Self::Long(least) => within(least, i64::MAX),
            Self::IntWithin(least, most) => within(least.into(), most.into()),
            Self::Ratio => real(|number| (0.0..=1.0).contains(&number)),
            Self::Rate => real(|number| number > 0.0 && number.is_finite()),
            Self::Text | Self::Class => return plain_text(value).map(str::to_owned),
            Self::Password => Some(value.to_owned()),
            Self::Directory => match items(plain_text(value)?).collect::<Vec<_>>()[..] {
                [directory] => Some(directory.to_owned()),
                _ => None,
            },
            Self::Directories => Some(Self::List.check(value)?).filter(|list| !list.is_empty()),
            Self::OneOf(words) => words.contains(&value).then(|| value.to_owned()),
            Self::List => Some(items(plain_text(value)?).collect::<Vec<_>>().join(",")),
            Self::ListOf(words) => items(value)
                .try_fold(Vec::new(), |mut list, item| {
                    if !list.contains(&item) {
                        list.push(item);
                    }
                    words.contains(&item).then_some(list)
                })
                .map(|list| list.join(",")),
            Self::Replicas => {
                ThrottledReplicas::parse(value).map(|_| items(value).collect::<Vec<_>>().join(","))
            }
            Self::NodeIds => {
                let ids = items(value).map(|id| Self::Int(0).check(id).ok());
                (ids.collect::<Option<BTreeSet<_>>>()).map(|ids| Vec::from_iter(ids).join(","))
            }
            Self::Voters => {
                voters::parse(plain_text(value)?)?;
                Some(items(value).collect::<Vec<_>>().join(","))
            }
            Self::Addresses => {
                voters::parse_addresses(plain_text(value)?)?;
                Some(items(value).collect::<Vec<_>>().join(","))
            }
            Self::Endpoints => {
                listeners::parse(plain_text(value)?)?;
                Some(items(value).collect::<Vec<_>>().join(","))
            }
        };
        checked.ok_or_else(|| format!("expected {}", self.allowed()))
    }

    /// The allowed values, in words.
    pub(super) fn allowed(self) -> String {
        match self {
            Self::Bool => "true or false".into(),
            Self::Short(least) => format!("a whole number from {least} to {}", i16::MAX),
            Self::Int(least) => format!("a whole number from {least} to {}", i32::MAX),
            Self::Long(i64::MIN) => "a whole number".into(),
            Self::Long(least) => format!("a whole number from {least}"),
            Self::IntWithin(least, most) => format!("a whole number from {least} to {most}"),
            Self::Addresses => "a list of HOST:PORT".into(),
            Self::Ratio => "a number from 0 to 1".into(),
            Self::Rate => "a number above 0".into(),
            Self::Text | Self::Class => "text".into(),
            Self::Password => "secret text".into(),
            Self::Directory => "one directory".into(),
            Self::Directories => "a list of directories".into(),
            Self::OneOf(words) => format!("one of {}", words.join(", ")),
            Self::List => "a list".into(),
            Self::ListOf(words) => format!("any of {}", words.join(", ")),
            Self::Replicas => "a list of PARTITION:BROKER, or *".into(),
            Self::NodeIds => "a list of node ids".into(),
            Self::Endpoints => "a list of NAME://HOST:PORT".into(),
            Self::Voters => "a list of ID@HOST:PORT".into(),
        }
    }
}

/// Refuses quotes, trailing comments and the like, which a properties file keeps as part of the
/// value.
fn plain_text(value: &str) -> Result<&str, String> {
    if value.starts_with(['"', '\'', '“', '‘']) {
        Err("quotes would be part of the value; leave them out".into())
    } else if value.contains(" #") || value.contains("\t#") {
        Err("a comment needs a line of its own".into())
    } else if value.contains(char::REPLACEMENT_CHARACTER) {
        Err("this is not UTF-8; save the file as UTF-8".into())
    } else if value.contains(char::is_control) {
        Err("it holds a control character; write a backslash as \\\\".into())
    } else {
        Ok(value)
    }
}

/// One key under which a broker accepts a setting.
#[derive(Clone, Copy, Debug)]
pub(super) struct SettingKey {
    pub name: &'static str,
    pub kind: ValueType,
    pub default: Option<&'static str>,
    /// The factor from this key's unit to the setting's unit, such as hours to milliseconds.
    pub scale: i64,
}

impl SettingKey {
    pub const fn new(name: &'static str, kind: ValueType) -> Self {
        Self {
            name,
            kind,
            default: None,
            scale: 1,
        }
    }

    pub const fn or(mut self, default: &'static str) -> Self {
        self.default = Some(default);
        self
    }

    pub const fn times(mut self, scale: i64) -> Self {
        self.scale = scale;
        self
    }

    /// A checked value of this key, in the setting's own unit. Negative times all mean "no limit".
    pub fn scaled(&self, value: &str) -> String {
        match value.parse::<i64>() {
            Ok(number) if self.scale > 1 => number.saturating_mul(self.scale).max(-1).to_string(),
            _ => value.to_owned(),
        }
    }

    /// A value of the setting in this key's unit, rounded up.
    pub fn unscaled(&self, value: String) -> String {
        match value.parse::<u64>() {
            Ok(number) if self.scale > 1 => {
                let units = number.div_ceil(self.scale.unsigned_abs());
                units.min(i32::MAX as u64).to_string()
            }
            _ => value,
        }
    }
}

/// One row of the table.
#[derive(Clone, Copy, Debug)]
pub(super) struct Setting {
    pub key: SettingKey,
    /// Other keys that give this setting, each used only when those before it are absent.
    pub synonyms: &'static [SettingKey],
    /// The name under which a topic overrides it.
    pub topic_key: Option<&'static str>,
    pub doc: &'static str,
    /// Whether its first key can be set at run time.
    pub is_dynamic: bool,
    pub has_effect: bool,
    /// Whether it is described only once it is set.
    pub is_internal: bool,
}

impl Setting {
    pub const fn new(name: &'static str, kind: ValueType, default: &'static str) -> Self {
        let mut setting = Self::unset(name, kind);
        setting.key.default = Some(default);
        setting
    }

    pub const fn unset(name: &'static str, kind: ValueType) -> Self {
        Self {
            key: SettingKey::new(name, kind),
            synonyms: &[],
            topic_key: None,
            doc: "",
            is_dynamic: false,
            has_effect: true,
            is_internal: false,
        }
    }

    pub const fn dynamic(mut self) -> Self {
        self.is_dynamic = true;
        self
    }

    pub const fn or(mut self, default: &'static str) -> Self {
        self.key.default = Some(default);
        self
    }

    pub const fn internal(mut self) -> Self {
        self.is_internal = true;
        self
    }

    pub const fn synonyms(mut self, synonyms: &'static [SettingKey]) -> Self {
        self.synonyms = synonyms;
        self
    }

    pub const fn topic(mut self, name: &'static str) -> Self {
        self.topic_key = Some(name);
        self
    }

    /// A setting that only a topic can give.
    pub const fn of_topic(name: &'static str, kind: ValueType) -> Self {
        Self::unset("", kind).topic(name)
    }

    pub const fn doc(mut self, doc: &'static str) -> Self {
        self.doc = doc.trim_ascii();
        self
    }

    /// The keys under which a broker accepts the setting.
    pub fn keys(&self) -> impl Iterator<Item = &SettingKey> {
        let keys = std::iter::once(&self.key).chain(self.synonyms);
        keys.filter(|key| !key.name.is_empty())
    }
}
