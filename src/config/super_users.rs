//! The syntax of `super.users`.

use super::values::FromSetting;

/// The names of the users that ACLs do not apply to.
#[derive(Clone, Debug)]
pub struct SuperUsers(Vec<String>);

impl SuperUsers {
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(String::as_str)
    }

    pub fn contains(&self, user: &str) -> bool {
        self.names().any(|name| name == user)
    }
}

/// Certificate subjects contain commas, so principals are separated by semicolons.
pub(super) fn principals(value: &str) -> impl Iterator<Item = &str> {
    value.split(';').map(str::trim).filter(|it| !it.is_empty())
}

/// Catches typos that would otherwise be read as the name of a user that does not exist.
pub(super) fn is_one_user(principal: &str) -> bool {
    principal.strip_prefix("User:").is_some_and(|name| {
        let holds_another = name.contains(",User:") || name.contains(" User:");
        name.starts_with(|first: char| !first.is_whitespace()) && !holds_another
    })
}

impl FromSetting for SuperUsers {
    fn from_setting(value: &str) -> Option<Self> {
        let names = principals(value).filter_map(|it| it.strip_prefix("User:"));
        Some(Self(names.map(str::to_owned).collect()))
    }
}
