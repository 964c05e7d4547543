//! Injects faults that no input should be able to cause. It is compiled only for the tests.

use std::path::Path;
use std::time::Duration;

use super::monitor::BrokerMonitor;
use crate::runtime;

impl BrokerMonitor {
    /// Injects the fault that `HAYASE_TEST_FAULT` names, if it is set.
    pub fn inject_fault(&self) {
        let (Ok(fault), Some(node)) = (std::env::var("HAYASE_TEST_FAULT"), self.node.get()) else {
            return;
        };
        fn fail() {
            panic!("this is an injected fault");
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
            other => panic!("no fault is called {other}"),
        }
    }
}

fn wait_for_release() {
    while !Path::new("release").exists() {
        std::thread::sleep(Duration::from_millis(10));
    }
}
