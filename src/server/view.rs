//! The metadata as one broker sees it: the cluster's image, and which shard has each partition.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use rpds::HashTrieMapSync;

use crate::metadata::{ClusterImage, Topic};
use crate::protocol::{ErrorCode, NodeId, PartitionId, TopicId, TopicRef};
use crate::runtime::Signal;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ShardId(pub usize);

impl ShardId {
    /// The shard that also accepts connections, applies metadata and writes the checkpoints.
    pub const FIRST: Self = Self(0);
}

/// A partition, and the shard that owns it.
pub type Route = (ShardId, PartitionId);

#[derive(Clone)]
pub struct HostedTopic {
    pub topic: Arc<Topic>,
    /// By partition index. `None` where this node has no replica.
    pub owners: Arc<[Option<ShardId>]>,
}

impl HostedTopic {
    pub fn route(&self, index: i32) -> Result<Route, ErrorCode> {
        let owner = usize::try_from(index)
            .ok()
            .and_then(|index| self.owners.get(index));
        let topic = self.topic.id;
        let owner = owner.ok_or(ErrorCode::UnknownTopicOrPartition)?;
        let owner = owner.ok_or(ErrorCode::NotLeaderOrFollower)?;
        Ok((owner, PartitionId { topic, index }))
    }
}

/// Immutable, and shared by all shards.
pub struct View {
    pub image: Arc<ClusterImage>,
    /// No client chooses ids, so the hasher needs no secret.
    topics: HashTrieMapSync<TopicId, HostedTopic, foldhash::quality::FixedState>,
    /// The number of partitions on each shard.
    totals: Vec<usize>,
}

impl View {
    /// A view of `image` with no partition assigned to a shard yet.
    pub fn unplaced(image: Arc<ClusterImage>) -> Self {
        Self {
            image,
            topics: Default::default(),
            totals: Vec::new(),
        }
    }

    /// The view of a newer image. Existing partitions keep their shards. Each new one goes to the
    /// shard with the fewest partitions of its topic, and then the fewest overall, which balances
    /// both.
    pub fn with_image(&self, image: Arc<ClusterImage>, node: NodeId, shard_count: usize) -> Self {
        let (mut topics, mut totals) = (self.topics.clone(), self.totals.clone());
        // Nothing is placed in the first view, not even the topics of its own image.
        let changed: Vec<_> = match totals.is_empty() {
            true => image.topics().map(|topic| topic.id).collect(),
            false => (image.changes_since(&self.image).iter().map(|it| it.id)).collect(),
        };
        totals.resize(shard_count, 0);
        let owners_of = |id| self.topics.get(&id).map_or(&[][..], |it| &it.owners);
        let mut present = Vec::new();
        for id in changed {
            let topic = image.topic_by_id(id);
            let states = topic.into_iter().flat_map(|topic| &topic.partitions);
            let hosted: Vec<_> = states.map(|it| it.replicas.contains(&node)).collect();
            for (index, owner) in owners_of(id).iter().enumerate() {
                if let Some(owner) = owner.filter(|_| hosted.get(index) != Some(&true)) {
                    totals[owner.0] -= 1;
                }
            }
            match topic {
                Some(topic) => present.push((topic.clone(), hosted)),
                None => _ = topics.remove_mut(&id),
            }
        }
        for (topic, hosted) in present {
            let owners = place(owners_of(topic.id), &hosted, &mut totals);
            topics.insert_mut(topic.id, HostedTopic { topic, owners });
        }
        Self {
            image,
            topics,
            totals,
        }
    }

    /// This view with a local replica on another shard.
    pub fn with_owner(&self, id: PartitionId, owner: ShardId) -> Self {
        let (mut topics, mut totals) = (self.topics.clone(), self.totals.clone());
        let topic = topics.get_mut(&id.topic).expect("the replica is placed");
        let old = Arc::make_mut(&mut topic.owners)[id.index as usize].replace(owner);
        totals[old.expect("the replica is placed").0] -= 1;
        totals[owner.0] += 1;
        Self {
            image: self.image.clone(),
            topics,
            totals,
        }
    }

    pub fn topic(&self, topic: &TopicRef) -> Result<&HostedTopic, ErrorCode> {
        match topic {
            TopicRef::Name(name) => self.topic_by_name(name),
            TopicRef::Id(id) => self.topics.get(id).ok_or(ErrorCode::UnknownTopicId),
        }
    }

    pub fn topic_by_name(&self, name: &str) -> Result<&HostedTopic, ErrorCode> {
        let topic = (self.image.topic_id(name)).and_then(|id| self.topics.get(&id));
        topic.ok_or(ErrorCode::UnknownTopicOrPartition)
    }

    pub fn owner_of(&self, id: PartitionId) -> Option<ShardId> {
        Some(self.topics.get(&id.topic)?.route(id.index).ok()?.0)
    }

    pub fn route(&self, topic: &str, index: i32) -> Result<Route, ErrorCode> {
        self.topic_by_name(topic)?.route(index)
    }
}

/// Cloning it writes to no memory that other cores share.
pub type ShardView = Rc<Arc<View>>;

/// The view that one shard currently routes by.
pub struct CurrentView {
    view: RefCell<ShardView>,
    /// Notified each time the view is replaced.
    pub changed: Signal,
}

impl CurrentView {
    pub fn new(view: Arc<View>) -> Self {
        Self {
            view: RefCell::new(view.into()),
            changed: Signal::default(),
        }
    }

    pub fn get(&self) -> ShardView {
        self.view.borrow().clone()
    }

    pub fn image(&self) -> Arc<ClusterImage> {
        self.view.borrow().image.clone()
    }

    pub fn is(&self, view: &ShardView) -> bool {
        Rc::ptr_eq(&self.view.borrow(), view)
    }

    /// Asked for every request, so it clones no `Arc`.
    pub fn has_quotas(&self) -> bool {
        !self.view.borrow().image.quotas().is_empty()
    }

    pub fn replace(&self, view: Arc<View>) {
        self.view.replace(view.into());
        self.changed.notify();
    }
}

fn place(
    known: &[Option<ShardId>],
    hosted: &[bool],
    totals: &mut [usize],
) -> Arc<[Option<ShardId>]> {
    let kept = |index: usize| *known.get(index).filter(|_| hosted[index])?;
    let mut of_topic = vec![0_usize; totals.len()];
    (0..hosted.len())
        .filter_map(kept)
        .for_each(|owner| of_topic[owner.0] += 1);
    let mut least_loaded = || {
        let shard = (0..totals.len()).min_by_key(|&shard| (of_topic[shard], totals[shard]))?;
        of_topic[shard] += 1;
        totals[shard] += 1;
        Some(ShardId(shard))
    };
    let owner = |index| kept(index).or_else(|| hosted[index].then(&mut least_loaded).flatten());
    (0..hosted.len()).map(owner).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::metadata::{Record, record};

    #[test]
    fn one_topic_and_the_whole_are_even_and_nothing_moves() {
        let on = |shard| Some(ShardId(shard));
        let mut totals = [0; 3];
        let singles = [(); 4].map(|()| place(&[], &[true], &mut totals)[0]);
        assert_eq!(singles, [0, 1, 2, 0].map(on));
        let small = place(&[], &[true; 2], &mut totals);
        assert_eq!(*small, [1, 2].map(on));
        let grown = place(&small, &[true; 6], &mut totals);
        assert_eq!(*grown, [1, 2, 0, 1, 2, 0].map(on));
        assert_eq!(totals, [4, 3, 3]);
    }

    #[test]
    fn a_shard_that_loses_partitions_gets_the_next_ones() {
        let mut image = ClusterImage::empty(Arc::default());
        let mut view = View::unplaced(image.clone().into());
        let mut change = |records: Vec<Record>| {
            (records.iter()).for_each(|record| image.apply(record).unwrap());
            view = view.with_image(image.clone().into(), NodeId(1), 2);
            let owner = |name| Some(view.route(name, 0).ok()?.0.0);
            ["1", "2", "3", "4"].map(owner)
        };
        let place_on = |number: u8, node: i32| {
            Record::from(record::Partition {
                topic: [number; 16],
                index: 0,
                leader: Some(node),
                leader_epoch: 0,
                partition_epoch: 0,
                replicas: vec![node],
                isr: vec![node],
                elr: Vec::new(),
                last_known_elr: Vec::new(),
                adding: Vec::new(),
                removing: Vec::new(),
            })
        };
        let create = |number: u8| {
            let (topic, name) = ([number; 16], number.to_string());
            vec![
                record::TopicAdded { topic, name }.into(),
                place_on(number, 1),
            ]
        };
        change(create(1));
        assert_eq!(change(create(2)), [Some(0), Some(1), None, None]);
        change(vec![record::TopicRemoved { topic: [2; 16] }.into()]);
        assert_eq!(change(create(3)), [Some(0), None, Some(1), None]);
        change(vec![place_on(3, 2)]);
        assert_eq!(change(create(4)), [Some(0), None, None, Some(1)]);
    }

    #[test]
    fn only_the_partitions_of_this_node_get_a_shard() {
        let on = |shard| Some(ShardId(shard));
        let mut totals = [0; 2];
        let first = place(&[], &[true, false, true], &mut totals);
        assert_eq!(*first, [on(0), None, on(1)]);
        let moved = place(&first, &[false, true, true], &mut totals);
        assert_eq!(*moved, [None, on(0), on(1)]);
    }
}
