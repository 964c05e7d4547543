//! A broker with several directories. `docs/disks.md` has the rules.
//!
//! | Module | Job |
//! |---|---|
//! | `homes` | The first manager's record of each replica's directory, and its choice for new ones |
//! | `monitor` | Takes a directory offline when its disk fails or hangs, and brings it back |
//! | `requests` | What admin requests and the metrics see and do |

pub(super) mod homes;
pub(super) mod monitor;
pub(super) mod requests;
