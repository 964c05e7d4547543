//! Copies each partition that this shard follows from its leader.
//!
//! The shard has one fetcher, with one connection, for each broker that leads any of them. A fetcher
//! starts with its first partition and ends with its last, so a lone broker has none.

mod fetcher;
mod link;
mod session;

use std::cell::RefCell;
use std::rc::Rc;

use foldhash::HashMap;

use self::fetcher::Fetcher;
pub use self::link::Link;
use super::shard::Shard;
use crate::protocol::{NodeId, PartitionId};

/// The fetchers of one shard, by leader.
#[derive(Default)]
pub struct Fetchers(RefCell<HashMap<NodeId, Rc<Fetcher>>>);

/// Call whenever what a partition would fetch next, or from whom, may have changed.
pub(super) fn notice(shard: &Rc<Shard>, id: PartitionId) {
    let partition = shard.partition(id).filter(|it| !it.is_stopped());
    let leader = partition.and_then(|partition| partition.leader());
    let leader = leader.filter(|leader| *leader != shard.node_id());
    let mut fetchers = shard.fetchers.0.borrow_mut();
    fetchers.retain(|node, fetcher| Some(*node) == leader || fetcher.release(id));
    if let Some(leader) = leader {
        let fetcher = fetchers.entry(leader);
        (fetcher.or_insert_with(|| Fetcher::start(shard, leader))).take_on(id);
    }
}
