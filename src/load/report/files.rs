//! Reads the results that `--json` wrote: of one run, or of a sweep or a search.

use std::path::Path;

use serde_json::Value;

use super::Report;
use crate::load::{Error, cannot};

pub fn read_results(path: &Path) -> Result<Vec<Report>, Error> {
    let action = format!("read the result {}", path.display());
    let bytes = std::fs::read(path).map_err(cannot(&action))?;
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    let mut result: Value = serde_json::from_str(&text).map_err(cannot(&action))?;
    let runs = result.get_mut("runs").map(Value::take);
    serde_json::from_value(runs.unwrap_or_else(|| vec![result].into())).map_err(cannot(&action))
}
