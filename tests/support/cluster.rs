//! Several brokers on loopback that form a cluster. Node ids start at 1.

use std::collections::BTreeSet;
use std::fs;

use hayase::protocol::ErrorCode;
use hayase::protocol::batch::Batches;
use hayase::security::ClientSecurity;
use kafka_protocol::messages::create_topics_request::{
    CreatableReplicaAssignment, CreatableTopic, CreatableTopicConfig,
};
use kafka_protocol::messages::metadata_response::MetadataResponsePartition;
use kafka_protocol::messages::{BrokerId, CreateTopicsRequest, MetadataRequest, MetadataResponse};
use uuid::Uuid;

use super::{
    Broker, Client, ReservedPort, error_of, free_port, text, topic_name, wait_for, wait_until,
};

const VOTERS: &str = "controller.quorum.voters";

/// Where a partition is, as Metadata tells it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placement {
    pub leader: Option<i32>,
    pub leader_epoch: i32,
    pub replicas: Vec<i32>,
    /// Sorted.
    pub isr: Vec<i32>,
}

impl From<&MetadataResponsePartition> for Placement {
    fn from(partition: &MetadataResponsePartition) -> Self {
        let ids = |ids: &[BrokerId]| ids.iter().map(|id| id.0).collect::<Vec<_>>();
        let mut isr = ids(&partition.isr_nodes);
        isr.sort_unstable();
        Self {
            leader: Some(partition.leader_id.0).filter(|id| *id >= 0),
            leader_epoch: partition.leader_epoch,
            replicas: ids(&partition.replica_nodes),
            isr,
        }
    }
}

pub struct Cluster {
    nodes: Vec<Broker>,
    paused: BTreeSet<i32>,
    settings: Vec<(String, String)>,
    quorum_ports: Vec<ReservedPort>,
}

/// Starting and stopping.
impl Cluster {
    #[track_caller]
    pub fn start(voters: i32) -> Self {
        Self::start_with(voters, &[])
    }

    /// Every node gets these settings, and so does each one that is added.
    #[track_caller]
    pub fn start_with(voters: i32, settings: &[(&str, &str)]) -> Self {
        let mut cluster = Self::new(voters, settings);
        cluster.start_all();
        cluster
    }

    /// A cluster in which nothing runs yet.
    pub fn new(voters: i32, settings: &[(&str, &str)]) -> Self {
        // Longer than the default, so that an overloaded machine gets no broker fenced.
        let patience = [("broker.session.timeout.ms", "6000")];
        let settings = patience.iter().chain(settings);
        let mut cluster = Self {
            nodes: Vec::new(),
            paused: BTreeSet::new(),
            settings: settings.map(|&(k, v)| (k.into(), v.into())).collect(),
            quorum_ports: Vec::new(),
        };
        cluster.list_voters(voters);
        cluster
    }

    /// A running broker without a voter list, which can [`Self::grow`].
    #[track_caller]
    pub fn lone(settings: &[(&str, &str)]) -> Self {
        let mut cluster = Self::new(0, settings);
        cluster.add_broker();
        cluster
    }

    /// Restarts a lone broker as one of this many voters, and starts the others empty.
    #[track_caller]
    pub fn grow(&mut self, voters: i32) {
        self.stop(1);
        self.list_voters(voters);
        self.start_all();
    }

    fn list_voters(&mut self, voters: i32) {
        if voters == 0 {
            return;
        }
        self.quorum_ports.resize_with(voters as usize, free_port);
        let entry = |(port, id): (&ReservedPort, i32)| format!("{id}@{}", port.address());
        let entries: Vec<_> = self.quorum_ports.iter().zip(1..).map(entry).collect();
        let list = entries.join(",");
        for node in &mut self.nodes {
            node.set(VOTERS, &list);
        }
        self.settings.push((VOTERS.to_owned(), list));
        while self.nodes.len() < voters as usize {
            self.add_stopped_broker();
        }
    }

    /// Starts a broker that is not a voter, and returns its id.
    #[track_caller]
    pub fn add_broker(&mut self) -> i32 {
        let id = self.add_stopped_broker();
        self.start_node(id);
        id
    }

    pub fn add_stopped_broker(&mut self) -> i32 {
        let id = self.nodes.len() as i32 + 1;
        let mut node = Broker::builder().set("node.id", id).build();
        for (key, value) in &self.settings {
            node.set(key, value);
        }
        self.nodes.push(node);
        id
    }

    /// Starts every node that is down. None is awaited before all run, as each may need the others.
    #[track_caller]
    pub fn start_all(&mut self) {
        for node in self.nodes.iter_mut().filter(|node| !node.is_running()) {
            node.spawn();
        }
        for id in self.ids() {
            if let Err(status) = self.node_mut(id).wait_until_ready() {
                panic!("node {id} ended with {status} before it was ready");
            }
        }
    }

    #[track_caller]
    pub fn start_node(&mut self, id: i32) {
        self.node_mut(id).start_again();
    }

    #[track_caller]
    pub fn stop(&mut self, id: i32) {
        self.node_mut(id).stop();
    }

    #[track_caller]
    pub fn restart(&mut self, id: i32) {
        self.node_mut(id).restart();
    }

    #[track_caller]
    pub fn kill(&mut self, id: i32) {
        self.node_mut(id).kill();
        self.paused.remove(&id);
    }

    #[track_caller]
    pub fn kill_all(&mut self) {
        for id in self.ids() {
            if self.node(id).is_running() {
                self.kill(id);
            }
        }
    }

    #[track_caller]
    pub fn pause(&mut self, id: i32) {
        self.node(id).signal("STOP");
        self.paused.insert(id);
    }

    #[track_caller]
    pub fn resume(&mut self, id: i32) {
        self.node(id).signal("CONT");
        self.paused.remove(&id);
    }

    /// A node that is not reachable is left out of [`Self::live`], like one that is paused.
    pub fn set_reachable(&mut self, id: i32, is_reachable: bool) {
        match is_reachable {
            true => self.paused.remove(&id),
            false => self.paused.insert(id),
        };
    }

    /// What all nodes have logged.
    pub fn stderr(&self) -> String {
        self.nodes.iter().map(Broker::stderr).collect()
    }

    /// Asserts that some node has logged an admin change that begins so.
    #[track_caller]
    pub fn assert_audited(&self, change: &str) {
        let (log, change) = (self.stderr(), format!(": {change}"));
        let is_it = |line: &str| line.contains("INFO admin change") && line.contains(&change);
        assert!(log.lines().any(is_it), "{log}");
    }

    /// Removes the data directory of a node that is down.
    #[track_caller]
    pub fn wipe(&mut self, id: i32) {
        assert!(!self.node(id).is_running(), "node {id} is still running");
        fs::remove_dir_all(self.node(id).data_dir()).unwrap();
    }
}

/// Reaching the nodes.
impl Cluster {
    pub fn ids(&self) -> Vec<i32> {
        (1..=self.nodes.len() as i32).collect()
    }

    /// The brokers that run and are not paused.
    pub fn live(&self) -> Vec<i32> {
        let is_live = |id: &i32| self.node(*id).is_running() && !self.paused.contains(id);
        let brokers = self
            .ids()
            .into_iter()
            .filter(|id| !self.node(*id).is_dedicated_controller());
        brokers.filter(is_live).collect()
    }

    pub fn node(&self, id: i32) -> &Broker {
        &self.nodes[id as usize - 1]
    }

    pub fn node_mut(&mut self, id: i32) -> &mut Broker {
        &mut self.nodes[id as usize - 1]
    }

    /// How clients connect to the present nodes from now on.
    pub fn connect_as(&mut self, security: ClientSecurity) {
        for node in &mut self.nodes {
            node.connect_as(security.clone());
        }
    }

    /// Every node's address, with commas between.
    pub fn bootstrap(&self) -> String {
        let addresses: Vec<_> = self.nodes.iter().map(|n| n.address().to_string()).collect();
        addresses.join(",")
    }

    #[track_caller]
    pub fn client(&self, id: i32) -> Client {
        self.node(id).client()
    }

    #[track_caller]
    pub fn any_client(&self) -> Client {
        self.client(self.live()[0])
    }

    #[track_caller]
    pub fn leader_client(&self, topic: &str, partition: i32) -> Client {
        self.client(self.leader(topic, partition))
    }
}

/// Topics, and where their partitions are.
impl Cluster {
    /// Creates a topic with the default replication factor, and waits until it is served.
    #[track_caller]
    pub fn create_topic(&self, name: &str, partitions: i32, configs: &[(&str, &str)]) -> Uuid {
        let topic = CreatableTopic::default().with_num_partitions(partitions);
        self.create(name, topic, partitions, configs)
    }

    /// Like [`Self::create_topic`], with each partition's replicas given.
    #[track_caller]
    pub fn create_topic_on(
        &self,
        name: &str,
        replicas: &[&[i32]],
        configs: &[(&str, &str)],
    ) -> Uuid {
        let assignments = replicas.iter().zip(0..).map(|(ids, index)| {
            CreatableReplicaAssignment::default()
                .with_partition_index(index)
                .with_broker_ids(ids.iter().map(|&id| id.into()).collect())
        });
        let topic = CreatableTopic::default()
            .with_num_partitions(-1)
            .with_assignments(assignments.collect());
        self.create(name, topic, replicas.len() as i32, configs)
    }

    #[track_caller]
    fn create(
        &self,
        name: &str,
        topic: CreatableTopic,
        partitions: i32,
        configs: &[(&str, &str)],
    ) -> Uuid {
        let configs = configs.iter().map(|(key, value)| {
            CreatableTopicConfig::default()
                .with_name(text(key))
                .with_value(Some(text(value)))
        });
        let topic = topic
            .with_name(topic_name(name))
            .with_replication_factor(-1)
            .with_configs(configs.collect());
        let request = CreateTopicsRequest::default().with_topics(vec![topic]);
        // An attempt that meets an election ends with either outcome.
        let mut is_retry = false;
        wait_until("the topic to be created", || {
            let created = self.any_client().call(7, &request).topics.remove(0);
            match error_of(created.error_code) {
                None => return true,
                Some(ErrorCode::TopicAlreadyExists) if is_retry => return true,
                Some(ErrorCode::RequestTimedOut | ErrorCode::NotController) => is_retry = true,
                Some(error) => panic!("{error:?}: {:?}", created.error_message),
            }
            false
        });
        for partition in 0..partitions {
            self.leader(name, partition);
        }
        self.any_client().topic_metadata(name).topic_id
    }

    /// Waits until every live node says the same.
    #[track_caller]
    pub fn placement(&self, topic: &str, partition: i32) -> Placement {
        wait_for(&format!("one view of {topic}-{partition}"), || {
            self.agreed_placement(topic, partition)
        })
    }

    /// Waits until every live node names the same live leader, and that leader serves.
    #[track_caller]
    pub fn leader(&self, topic: &str, partition: i32) -> i32 {
        wait_for(&format!("a leader of {topic}-{partition}"), || {
            let leader = self.agreed_placement(topic, partition)?.leader;
            let leader = leader.filter(|id| self.live().contains(id))?;
            let latest = self.client(leader).list_offset(topic, partition, -1);
            (latest.error_code == 0).then_some(leader)
        })
    }

    #[track_caller]
    pub fn followers(&self, topic: &str, partition: i32) -> Vec<i32> {
        let leader = self.leader(topic, partition);
        let mut replicas = self.placement(topic, partition).replicas;
        replicas.retain(|id| *id != leader);
        replicas
    }

    #[track_caller]
    pub fn wait_for_isr(&self, topic: &str, partition: i32, isr: &[i32]) {
        let mut isr = isr.to_vec();
        isr.sort_unstable();
        wait_until(&format!("{topic}-{partition} to have ISR {isr:?}"), || {
            self.agreed_placement(topic, partition)
                .is_some_and(|placement| placement.isr == isr)
        });
    }

    #[track_caller]
    pub fn wait_for_whole_isrs(&self) {
        wait_until("every replica to be in sync", || {
            let is_whole = self.agreed(|metadata| {
                let mut partitions = metadata.topics.iter().flat_map(|t| &t.partitions);
                Some(partitions.all(|p| p.isr_nodes.len() == p.replica_nodes.len()))
            });
            is_whole == Some(true)
        });
    }

    /// Waits until every live node names the same live controller.
    #[track_caller]
    pub fn controller(&self) -> i32 {
        wait_for("a controller", || {
            self.agreed(|metadata| Some(metadata.controller_id.0))
                .filter(|id| self.live().contains(id))
        })
    }

    fn agreed_placement(&self, topic: &str, partition: i32) -> Option<Placement> {
        let name = Some(topic_name(topic));
        self.agreed(|metadata| {
            let topic = metadata.topics.iter().find(|t| t.name == name)?;
            let mut partitions = topic.partitions.iter();
            Some(partitions.find(|p| p.partition_index == partition)?.into())
        })
    }

    /// What `pick` finds in the metadata, if that is the same on every live node.
    fn agreed<T: PartialEq>(&self, pick: impl Fn(&MetadataResponse) -> Option<T>) -> Option<T> {
        let request = MetadataRequest::default().with_topics(None);
        let mut views = self.live().into_iter().map(|id| {
            let mut client = self.node(id).try_client().ok()?;
            pick(&client.try_call(12, &request).ok()?)
        });
        let first = views.next()??;
        views
            .all(|view| view.as_ref() == Some(&first))
            .then_some(first)
    }
}

/// The replicas' files.
impl Cluster {
    /// One replica's `.log` files, joined. It is empty if the node has no such folder.
    pub fn stored(&self, id: i32, topic: &str, partition: i32) -> Vec<u8> {
        let folder = self
            .node(id)
            .data_dir()
            .join(format!("{topic}-{partition}"));
        let entries = fs::read_dir(folder).into_iter().flatten().flatten();
        let logs: BTreeSet<_> = entries
            .map(|entry| entry.path())
            .filter(|path| path.extension().is_some_and(|end| end == "log"))
            .collect();
        let contents: Vec<_> = logs.iter().flat_map(fs::read).collect();
        contents.concat()
    }

    /// Compares bytes. Replicas drop old segments each at its own time, so one may start later.
    #[track_caller]
    pub fn wait_for_identical_logs(&self, topic: &str, partition: i32) {
        let replicas = self.placement(topic, partition).replicas;
        wait_until(&format!("identical logs of {topic}-{partition}"), || {
            let read = |id: &i32| self.stored(*id, topic, partition);
            let logs: Vec<_> = replicas.iter().map(read).collect();
            let shortest = logs.iter().min_by_key(|log| log.len()).unwrap();
            match Batches::new(shortest).next() {
                None => logs.iter().all(Vec::is_empty),
                Some(_) => logs.iter().all(|log| log.ends_with(shortest)),
            }
        });
    }
}
