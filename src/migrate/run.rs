//! One run of a migration: finishes an interrupted one, plans, reports, and executes.

use std::sync::Arc;

use super::error::{AtPath, MigrateError};
use super::hand_back::HandBack;
use super::kafka_files::MetaProperties;
use super::node::NodeDirs;
use super::redo::{self, Direction, Redo};
use super::report::Report;
use super::take_over;
use crate::config::BrokerConfig;
use crate::storage::data_dir::names::{IDENTITY, META};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// Nothing was changed, and executing would do what was reported.
    Planned,
    /// Nothing was changed, and executing would first finish an earlier run in this direction.
    Interrupted(Direction),
    Executed,
    /// The directories already belong to the broker that was asked for.
    AlreadyDone,
}

/// Converts the stopped node with these settings, or without `execute` only plans that. `show` gets
/// the plan before anything is changed.
pub fn run(
    config: Arc<BrokerConfig>,
    direction: Direction,
    execute: bool,
    show: impl FnOnce(&Report),
) -> Result<Outcome, MigrateError> {
    let dirs = NodeDirs::of(&config)?;
    let hayase_locks = dirs.lock_for_hayase()?;
    let _kafka_locks = dirs.lock_for_kafka(execute)?;
    if let Some(redo) = Redo::read(&dirs.metadata)? {
        if !dirs.all().eq(&redo.dirs) {
            let dirs = &redo.dirs;
            let problem =
                format!("a migration of {dirs:?} was interrupted; give the same settings");
            return Err(MigrateError::new(problem));
        }
        if !execute {
            return Ok(Outcome::Interrupted(redo.direction));
        }
        redo.finish()?;
        if redo.direction == direction {
            return Ok(Outcome::Executed);
        }
    }

    let is_kafkas = MetaProperties::read(&dirs.metadata)?.is_some();
    if !is_kafkas && !dirs.metadata.join(IDENTITY).exists() {
        let problem = format!("it has neither Kafka's {META} nor {IDENTITY}; is its disk mounted?");
        return Err(problem).at(&dirs.metadata);
    }
    match (direction, is_kafkas) {
        (Direction::FromKafka, true) => {
            let (report, redo) = take_over::plan(config, &dirs)?;
            show(&report);
            if execute {
                redo.execute()?;
            }
        }
        (Direction::ToKafka, false) => {
            // Opening the directories as a broker does takes these locks again.
            drop(hayase_locks);
            let hand_back = HandBack::plan(config, &dirs)?;
            show(&hand_back.report);
            if execute {
                hand_back.execute()?;
            }
        }
        _ => {
            if execute {
                redo::remove(&dirs.metadata)?;
            }
            return Ok(Outcome::AlreadyDone);
        }
    }
    Ok(if execute {
        Outcome::Executed
    } else {
        Outcome::Planned
    })
}
