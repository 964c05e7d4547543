//! Injects faults that no input should be able to cause. It is compiled only for the tests.

use std::path::Path;
use std::time::Duration;

use super::monitor::BrokerMonitor;
use crate::server::shard::Shard;
use crate::{partition, runtime};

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
            "moves" => self.mailboxes[0].post(|| runtime::spawn(keep_moving_partitions())),
            other => panic!("no fault is called {other}"),
        }
    }
}

/// Moves random replicas to random shards, whatever their load.
async fn keep_moving_partitions() {
    let first = Shard::current();
    loop {
        runtime::sleep(Duration::from_millis(fastrand::u64(5..50))).await;
        let ids = first.call_all(|shard| async move {
            Vec::from_iter(shard.replicas.partitions().iter().map(|it| it.id))
        });
        let target = fastrand::usize(..first.node.mailboxes.len());
        if let Some(id) = fastrand::choice(ids.await.concat()) {
            partition::move_to_manager(&first.replicas, id, target).await;
        }
    }
}

fn wait_for_release() {
    while !Path::new("release").exists() {
        std::thread::sleep(Duration::from_millis(10));
    }
}
