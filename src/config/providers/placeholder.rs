//! The syntax of placeholders: Kafka's, and the `${NAME}` and `$(NAME)` that a shell, a template or
//! Kubernetes should have replaced.

/// The parts of a provider's placeholder, split as Kafka splits it.
pub(super) struct Placeholder<'a> {
    /// From `${` to `}`.
    pub text: &'a str,
    pub provider: &'a str,
    pub path: &'a str,
    pub key: &'a str,
}

/// The text before the first provider's placeholder, that placeholder, and the text after it.
pub(super) fn split_at_placeholder(text: &str) -> Option<(&str, Placeholder<'_>, &str)> {
    let mut searched = 0;
    loop {
        let start = searched + text[searched..].find("${")?;
        searched = start + text[start..].find('}')? + 1;
        if let Some((provider, rest)) = text[start + 2..searched - 1].split_once(':') {
            let (path, key) = rest.split_once(':').unwrap_or(("", rest));
            let placeholder = Placeholder {
                text: &text[start..searched],
                provider,
                path,
                key,
            };
            return Some((&text[..start], placeholder, &text[searched..]));
        }
    }
}

pub(super) fn is_name(text: &str) -> bool {
    let fits = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    !text.is_empty() && text.bytes().all(fits)
}

/// The text after the placeholder, of any syntax, that `text` starts with. A bare `$NAME` does not
/// count, since real passwords look like that.
fn strip_placeholder(text: &str) -> Option<&str> {
    if let Some(rest) = text.strip_prefix("$(") {
        let (name, after) = rest.split_once(')')?;
        return is_name(name).then_some(after);
    }
    let (inside, after) = text.strip_prefix("${")?.split_once('}')?;
    (is_name(inside) || inside.contains(':')).then_some(after)
}

/// Whether a password contains a placeholder anywhere. Such a password is refused where it is set.
pub fn is_unresolved(password: &str) -> bool {
    let mut starts = password.match_indices('$');
    starts.any(|(at, _)| strip_placeholder(&password[at..]).is_some())
}

/// Whether a password is nothing but placeholders, which no generated password is by chance.
pub fn is_wholly_unresolved(password: &str) -> bool {
    let rests = std::iter::successors(strip_placeholder(password.trim()), |it| {
        strip_placeholder(it)
    });
    rests.last() == Some("")
}

/// The common syntaxes for a variable.
pub(in crate::config) const SPELLINGS: [fn(&str) -> String; 4] = [
    |name| format!("${{{name}}}"),
    |name| format!("$({name})"),
    |name| format!("${name}"),
    |name| format!("${{env:{name}}}"),
];

/// `written`, with each provider's placeholder as a variable that has the name of its key.
pub(in crate::config) fn with_variable_syntax(
    mut written: &str,
    spell: fn(&str) -> String,
) -> String {
    let mut text = String::new();
    while let Some((before, placeholder, after)) = split_at_placeholder(written) {
        text.extend([before, &spell(placeholder.key)]);
        written = after;
    }
    text + written
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn placeholders_are_told_from_passwords() {
        let judge = |text| (is_unresolved(text), is_wholly_unresolved(text));
        for whole in [
            "${PW}",
            "$(PW)",
            "${A}$(B)",
            "${env:PW}",
            "${PW:-x}",
            "${PW}\r",
        ] {
            assert_eq!(judge(whole), (true, true), "{whole}");
        }
        for part in ["${PW}_x", "x$(PW)", "$${PW}", "${${PW}}", "é${a:b}"] {
            assert_eq!(judge(part), (true, false), "{part}");
        }
        for real in [
            "", "$PW", "a$", "${", "${}", "$()", "$(a b)", "${a!}", "{PW}",
        ] {
            assert_eq!(judge(real), (false, false), "{real}");
        }
    }
}
