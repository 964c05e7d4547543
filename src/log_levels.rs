//! The levels of the broker's log, which an operator can change while it runs.

use std::sync::{Mutex, MutexGuard, PoisonError};

use tracing::level_filters::LevelFilter;

/// The logger whose level holds for all that have none of their own.
pub const ROOT: &str = "root";
/// The others are targets of `tracing`, mostly modules, with a dot in place of `::`.
const LOGGERS: [&str; 7] = [
    ROOT,
    "hayase.audit",
    "hayase.coordinator",
    "hayase.partition",
    "hayase.quorum",
    "hayase.server",
    "hayase.storage",
];
/// Kafka's names.
const LEVELS: [(&str, LevelFilter); 7] = [
    ("TRACE", LevelFilter::TRACE),
    ("DEBUG", LevelFilter::DEBUG),
    ("INFO", LevelFilter::INFO),
    ("WARN", LevelFilter::WARN),
    ("ERROR", LevelFilter::ERROR),
    ("FATAL", LevelFilter::ERROR),
    ("OFF", LevelFilter::OFF),
];

type Apply = Box<dyn Fn(Vec<(String, LevelFilter)>) + Send>;

struct Levels {
    /// In the order of [`LOGGERS`].
    own: [Option<LevelFilter>; LOGGERS.len()],
    apply: Apply,
}

/// `None` in a program that embeds a broker, and so has a log of its own.
static INSTALLED: Mutex<Option<Levels>> = Mutex::new(None);

fn installed() -> MutexGuard<'static, Option<Levels>> {
    INSTALLED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// After each change, `apply` gets the levels by the targets of `tracing`.
#[cfg(feature = "cli")]
pub fn install(root: LevelFilter, apply: Apply) {
    let own = LOGGERS.map(|name| (name == ROOT).then_some(root));
    *installed() = Some(Levels { own, apply });
}

/// Each logger, with the level in effect.
pub fn current() -> Vec<(&'static str, &'static str)> {
    let Some(Levels { own, .. }) = &*installed() else {
        return Vec::new();
    };
    let name_of = |level| Some(LEVELS.iter().find(|it| Some(it.1) == level)?.0);
    let levels = LOGGERS.into_iter().zip(own);
    (levels.filter_map(|(logger, level)| Some((logger, name_of(level.or(own[0]))?)))).collect()
}

/// Makes all of the changes, or none. A logger that is given no level inherits the root's.
pub fn change(changes: &[(&str, Option<&str>)], validate_only: bool) -> Result<(), String> {
    let mut installed = installed();
    let levels = (installed.as_mut()).ok_or("This broker's log belongs to another program.")?;
    let mut own = levels.own;
    for (logger, level) in changes {
        let index = LOGGERS.iter().position(|it| it == logger);
        let index = index.ok_or_else(|| format!("The loggers are {}.", LOGGERS.join(", ")))?;
        own[index] = match level {
            None if *logger == ROOT => return Err("The root logger needs a level.".into()),
            None => None,
            Some(level) => {
                let unknown = || format!("The levels are {}.", LEVELS.map(|it| it.0).join(", "));
                Some(
                    LEVELS
                        .iter()
                        .find(|it| it.0 == *level)
                        .ok_or_else(unknown)?
                        .1,
                )
            }
        };
    }
    if !validate_only {
        levels.own = own;
        let target = |logger: &str| logger.replace(ROOT, "hayase").replace('.', "::");
        let given = LOGGERS.into_iter().zip(own);
        (levels.apply)(
            given
                .filter_map(|(it, level)| Some((target(it), level?)))
                .collect(),
        );
    }
    Ok(())
}
