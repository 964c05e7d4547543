//! Samples the replicas' traffic, and reports their load to a controller that rebalances by itself.

use std::rc::Rc;
use std::time::Duration;

use super::dirs::requests::{measure_dir, size_of_log};
use super::env::{Environment, Managers};
use super::manager::ReplicaManager;
use super::state::Partition;
use crate::metadata::Command;
use crate::metadata::balance::{Load, LoadReport, Space};
use crate::protocol::PartitionId;

const LONGEST_SAMPLE_MS: i64 = 10_000;

/// The replica's size and recent traffic.
pub fn measure_load<E: Environment>(partition: &Partition<E>) -> Load {
    let [write_rate, read_rate] = partition.traffic.sample(partition.env().steady_ms());
    Load {
        size_bytes: size_of_log(partition).map_or(0, |(size_bytes, _)| size_bytes),
        write_rate,
        read_rate,
    }
}

/// Never ends. A broker of a cluster runs it on its first manager, once that has started.
pub async fn report_load<E: Environment<Manager = ReplicaManager<E>>>(
    first: Rc<ReplicaManager<E>>,
) {
    let (env, mut reported_ms) = (first.env(), None);
    loop {
        let loads = env.call_managers(Managers::All, measure_replicas).await;
        let (is_wanted, interval_ms) = {
            let image = first.context.image();
            let interval_ms = image.local().auto_rebalance_interval_ms;
            (image.rebalances_by_itself(), interval_ms)
        };
        let now_ms = env.steady_ms();
        if is_wanted && reported_ms.is_none_or(|at_ms| now_ms - at_ms >= interval_ms) {
            let command = Command::ReportLoad {
                node: first.context.node_id(),
                broker_epoch: env.broker_epoch(),
                report: LoadReport {
                    dirs: measure_dirs(&first).await,
                    replicas: loads.concat(),
                },
            };
            reported_ms = env.submit(command).await.is_ok().then_some(now_ms);
        }
        let pause_ms = interval_ms.min(LONGEST_SAMPLE_MS);
        env.sleep(Duration::from_millis(pause_ms as u64)).await;
    }
}

async fn measure_replicas<E: Environment>(
    manager: Rc<ReplicaManager<E>>,
) -> Vec<(PartitionId, Load)> {
    let mut loads = Vec::new();
    for partition in manager.partitions() {
        let load = measure_load(&partition);
        loads.extend((load != Load::default()).then_some((partition.id, load)));
        manager.env().yield_if_needed().await;
    }
    loads
}

async fn measure_dirs<E: Environment>(first: &ReplicaManager<E>) -> Vec<Space> {
    let mut dirs = Vec::new();
    for index in 0..first.context.config.log_dirs.len() {
        dirs.extend(measure_dir(first, index).await.map(|space| Space {
            total_bytes: space.total_bytes,
            usable_bytes: space.usable_bytes,
        }));
    }
    dirs
}
