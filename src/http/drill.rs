//! Faults that no input should be able to cause, staged for the tests. No release has this module.

use std::path::Path;
use std::time::Duration;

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
            "hang" => last.post(|| std::thread::sleep(Duration::MAX)),
            "stall" => {
                last.post(|| runtime::spawn(runtime::unblock(wait_for_release)));
                node.control.pretend_stall();
            }
            other => panic!("no drill is called {other}"),
        }
    }
}

fn wait_for_release() {
    while !Path::new("release").exists() {
        std::thread::sleep(Duration::from_millis(10));
    }
}
