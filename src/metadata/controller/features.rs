//! Changes feature levels.

use super::draft::Draft;
use crate::metadata::image::features::{FEATURES, FORMAT, KRAFT_VERSION};
use crate::metadata::{FeatureUpdate, Refusal, record};
use crate::protocol::ErrorCode;

impl Draft {
    /// Makes all of the updates, or none.
    pub(super) fn update_features(&mut self, updates: &[FeatureUpdate]) -> Result<(), Refusal> {
        for update in updates {
            if let Some(problem) = self.feature_problem(update) {
                let name = &update.name[..update.name.floor_char_boundary(100)];
                let problem = format!("{name} cannot be set to {}: {problem}.", update.level);
                return Err(Refusal::new(ErrorCode::InvalidUpdateVersion, problem));
            }
        }
        (updates.iter()).for_each(|update| self.set_feature(&update.name, update.level));
        Ok(())
    }

    fn feature_problem(&self, update: &FeatureUpdate) -> Option<String> {
        let Some(feature) = FEATURES.iter().find(|it| it.name == update.name) else {
            return Some("Hayase has no such feature".to_owned());
        };
        let (lowest, highest) = (feature.lowest, feature.highest);
        let current = self.image.feature_level(feature.name);
        Some(if !(lowest..=highest).contains(&update.level) {
            format!("Hayase supports the levels {lowest} to {highest}")
        } else if update.name == KRAFT_VERSION && update.level != current {
            "it is 1 once the nodes have controller.quorum.bootstrap.servers in place of \
             controller.quorum.voters"
                .to_owned()
        } else if update.level < current && !update.may_downgrade {
            "that is a downgrade, and the request allows none".to_owned()
        } else {
            return None;
        })
    }

    pub(super) fn finalize_format(&mut self) {
        if !self.image.has_format_2() {
            self.set_feature(FORMAT, 2);
        }
    }

    fn set_feature(&mut self, name: &str, level: i16) {
        if self.image.feature_level(name) != level {
            let (name, epoch) = (name.to_owned(), self.image.features_epoch() + 1);
            self.push(record::FeatureLevel { name, level, epoch });
        }
    }
}
