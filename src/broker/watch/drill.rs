//! Faults that no input should be able to cause, staged for the tests. No release has this module.

use super::Watch;
use crate::runtime;

impl Watch {
    /// Stages the fault that `HAYASE_TEST_DRILL` names, if it is set.
    pub fn drill(&self) {
        let (Ok(fault), Some(node)) = (std::env::var("HAYASE_TEST_DRILL"), self.node.get()) else {
            return;
        };
        fn fail() {
            panic!("this is a drill");
        }
        let last = &self.mailboxes[self.mailboxes.len() - 1];
        match fault.as_str() {
            "message" => last.post(fail),
            "task" => last.post(|| runtime::spawn(async { fail() })),
            "file-thread" => last.post(|| runtime::spawn(runtime::unblock(fail))),
            "control" => node.control.spawn(async { fail() }),
            _ => last.post(|| std::thread::sleep(std::time::Duration::MAX)),
        }
    }
}
