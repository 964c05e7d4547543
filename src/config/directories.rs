//! The settings that name a node's directories.

use std::path::Path;

use super::table::BrokerConfig;

impl BrokerConfig {
    /// Where a new node keeps its metadata.
    pub fn metadata_dir(&self) -> &Path {
        (self.metadata_log_dir.as_ref()).map_or(&self.log_dirs[0], Path::new)
    }

    /// Whether this directory, given by its absolute path, is to get no new replicas.
    pub fn is_cordoned(&self, dir: &Path) -> bool {
        let is_it = |path| std::path::absolute(path).is_ok_and(|path| path == dir);
        self.cordoned_log_dirs.iter().any(is_it)
    }

    /// The controller would go on giving replicas to a broker that has no directory left for them.
    pub fn check_cordoned_dirs(&self) -> Result<(), String> {
        let cordoned = &self.cordoned_log_dirs;
        let is_wildcard = cordoned.iter().any(|dir| dir == Path::new("*"));
        if is_wildcard || self.log_dirs.iter().all(|dir| cordoned.contains(dir)) {
            return Err("at least one of log.dirs must stay open to new replicas".into());
        }
        match cordoned.iter().find(|dir| !self.log_dirs.contains(dir)) {
            Some(dir) => Err(format!("{} is not among log.dirs", dir.display())),
            None => Ok(()),
        }
    }
}
