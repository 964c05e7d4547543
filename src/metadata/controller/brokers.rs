//! A broker's life cycle: registered and fenced, unfenced once it has caught up, fenced again when
//! its session expires or it shuts down, and unregistered on request.

use super::Controller;
use super::draft::Draft;
use crate::config::Endpoint;
use crate::metadata::{
    ImageVersion, Outcome, Refusal, RegisteredBroker, RegistrationRequest, record,
};
use crate::protocol::{ErrorCode, NodeId, TopicId};
use crate::safety_rule::SafetyRule;

/// What may have happened to a broker's logs since its previous registration.
enum LogCondition {
    Intact,
    MayLackUnsyncedRecords,
    Gone,
}

impl Controller {
    /// Returns the broker epoch. A retry from the same process gets the same epoch.
    pub(super) fn register(
        &mut self,
        draft: &mut Draft,
        request: &RegistrationRequest,
        now_ms: i64,
        mut fresh_id: impl FnMut() -> TopicId,
    ) -> Result<i64, Refusal> {
        let (node, before) = (request.node, draft.image.clone());
        let previous = before.node(node);
        let cluster_id = before.cluster_id();
        if let Some(other) = &request.cluster_id
            && !cluster_id.is_empty()
            && other != cluster_id
        {
            let problem = format!(
                "Node {node} belongs to cluster {other}, and this is cluster {cluster_id}."
            );
            return Err(Refusal::new(ErrorCode::InconsistentClusterId, problem));
        }
        if let Some(broker) = previous.filter(|old| old.has_incarnation(request.incarnation)) {
            return Ok(broker.epoch());
        }
        // A data directory is locked while in use, so the process that last registered it has
        // ended.
        let directories = [request.directory, record::ANY_DIRECTORY];
        let same = previous.filter(|old| directories.contains(&old.registration.directory));
        if previous.is_some() && same.is_none() && self.sessions.is_live(node, now_ms) {
            let problem = format!("A live broker with another data directory has node.id {node}.");
            return Err(Refusal::new(
                ErrorCode::DuplicateBrokerRegistration,
                problem,
            ));
        }

        if request.is_dedicated_controller && before.load().counts(node).replicas > 0 {
            let problem =
                format!("Node {node} holds replicas. Move them before it loses the role broker.");
            return Err(Refusal::new(ErrorCode::InvalidRequest, problem));
        }

        if cluster_id.is_empty() {
            // A cluster's id has the same form as a topic's.
            let known = request.cluster_id.clone();
            let cluster_id = known.unwrap_or_else(|| fresh_id().to_string());
            draft.push(record::ClusterCreated { cluster_id });
            if let Some(name) = before.local().cluster_id.clone() {
                draft.push(record::ClusterNamed { name });
            }
            draft.set_voter_count(request.listed_voters);
            draft.finalize_format();
        }
        let is_alone = !request.is_dedicated_controller && before.nodes().all(|it| it.id == node);
        let version = before.version().0.cast_signed();
        let epoch = previous.map_or(version, |old| version.max(old.epoch() + 1));
        draft.push(registration(request, epoch, !is_alone));
        draft.push(record::BrokerIncarnation {
            node: node.0,
            incarnation: request.incarnation,
            min_isr: request.min_isr,
        });
        if request.is_dedicated_controller {
            draft.push(record::DedicatedController { node: node.0 });
        }
        self.sessions.begin(node, now_ms);

        if is_alone {
            // No other replica can be preferred. But a crash may have truncated these logs, and an
            // offset must not be written twice under one leader epoch.
            draft.push(record::LeadershipRenewed { node: node.0 });
            // A lost log may have been restored. If not, the broker reports the failure again.
            draft.change_all(|change| {
                if change.old.replicas == [node] && change.old.needs_recovery() {
                    change.elect_outside_isr(node);
                }
            });
        } else {
            let logs = match same {
                None => LogCondition::Gone,
                Some(old) if self.stopped_cleanly(request, old) => LogCondition::Intact,
                Some(_) => LogCondition::MayLackUnsyncedRecords,
            };
            draft.change_all(|change| match logs {
                LogCondition::Intact => change.leave_isr(node),
                LogCondition::MayLackUnsyncedRecords => change.lose_tail(node),
                LogCondition::Gone => change.lose_log(node),
            });
        }
        draft.handle_min_isr_change(&before);
        Ok(epoch)
    }

    /// A clean-shutdown marker from an older broker epoch says nothing about what the last process
    /// left unsynced.
    fn stopped_cleanly(&self, request: &RegistrationRequest, previous: &RegisteredBroker) -> bool {
        if !SafetyRule::CleanShutdown.holds() {
            return true;
        }
        request.clean_shutdown_epoch == Some(previous.epoch())
    }

    pub(super) fn heartbeat(
        &mut self,
        draft: &mut Draft,
        node: NodeId,
        applied: ImageVersion,
        wants_shutdown: bool,
    ) -> Outcome {
        let broker = draft.registration(node);
        let mut may_shut_down = false;
        if wants_shutdown || broker.shutting_down {
            may_shut_down = self.shut_down(draft, broker);
        } else if broker.fenced
            && draft.image.broker(node).is_some()
            && applied.0.cast_signed() > broker.epoch
        {
            tracing::info!("unfencing broker {node}");
            draft.push(record::Registration {
                fenced: false,
                ..broker
            });
            draft.change_all(|_| {});
            draft.grow_internal_topics();
        }
        Outcome::Heartbeat {
            is_fenced: draft
                .image
                .broker(node)
                .is_none_or(RegisteredBroker::is_fenced),
            may_shut_down,
        }
    }

    /// Takes the next step of a controlled shutdown. Returns whether the broker may now stop.
    fn shut_down(&mut self, draft: &mut Draft, broker: record::Registration) -> bool {
        let node = NodeId(broker.node);
        if !draft.image.has_several_brokers() {
            return true;
        }
        let mut version = draft.image.version();
        if !broker.shutting_down {
            tracing::info!("broker {node} is shutting down");
            draft.push(record::Registration {
                shutting_down: true,
                ..broker
            });
            draft.change_all(|change| change.leave_isr(node));
            version.0 += 1;
        }
        let broker = draft.registration(node);
        if !broker.fenced {
            // Until then, some broker would still direct clients to this one.
            if !self
                .sessions
                .all_know_of_shutdown(&draft.image, node, version)
            {
                return false;
            }
            draft.push(record::Registration {
                fenced: true,
                ..broker
            });
        }
        true
    }

    pub(super) fn fence_expired(&self, draft: &mut Draft, now_ms: i64) {
        let brokers = draft.image.brokers().map(|broker| broker.id);
        let expired: Vec<_> =
            (brokers.filter(|&node| !self.sessions.is_live(node, now_ms))).collect();
        draft.fence(&expired, "no heartbeat in broker.session.timeout.ms");
    }
}

impl Draft {
    /// Fences those of `nodes` that are not fenced yet.
    pub(super) fn fence(&mut self, nodes: &[NodeId], reason: &str) {
        let mut nodes = nodes.to_vec();
        nodes.retain(|&node| self.image.broker(node).is_some_and(|it| !it.is_fenced()));
        for &node in &nodes {
            match self.registration(node).shutting_down {
                // It has handed its partitions over, and only did not wait to be told so.
                true => tracing::info!("fencing broker {node}, which is shutting down: {reason}"),
                false => tracing::warn!("fencing broker {node}: {reason}"),
            }
            self.push(record::Registration {
                fenced: true,
                ..self.registration(node)
            });
        }
        if !nodes.is_empty() {
            // All in one step, so that none of them is elected in between and all can enter the
            // ELR.
            self.change_all(|change| nodes.iter().for_each(|&node| change.leave_isr(node)));
        }
    }

    /// Refuses a command whose broker epoch is not that of `node`'s current registration.
    pub(super) fn check_sender(&self, node: NodeId, broker_epoch: i64) -> Result<(), Refusal> {
        if self.registered(node)?.epoch() != broker_epoch {
            let problem = format!("Another run of broker {node} has registered.");
            return Err(Refusal::new(ErrorCode::StaleBrokerEpoch, problem));
        }
        Ok(())
    }

    fn registered(&self, node: NodeId) -> Result<&RegisteredBroker, Refusal> {
        self.image.node(node).ok_or_else(|| {
            let problem = format!("Broker {node} is not registered.");
            Refusal::new(ErrorCode::BrokerIdNotRegistered, problem)
        })
    }

    fn registration(&self, node: NodeId) -> record::Registration {
        let broker = self.image.node(node).expect("the broker was looked up");
        broker.registration.clone()
    }

    /// Removes a fenced broker, and treats its logs as lost.
    pub(super) fn unregister(&mut self, node: NodeId) -> Result<(), Refusal> {
        if !self.registered(node)?.is_fenced() {
            let problem = format!("Broker {node} is running. Stop it first.");
            return Err(Refusal::new(ErrorCode::InvalidRequest, problem));
        }
        let before = self.image.clone();
        self.undrain(node)?;
        self.push(record::Unregistered { node: node.0 });
        self.change_all(|change| change.lose_log(node));
        self.handle_min_isr_change(&before);
        Ok(())
    }

    pub(super) fn set_voter_count(&mut self, count: usize) {
        let count = u32::try_from(count.max(1)).unwrap_or(u32::MAX);
        if count as usize != self.image.voter_count() {
            self.push(record::Voters { count });
            self.grow_internal_topics();
        }
    }
}

fn registration(request: &RegistrationRequest, epoch: i64, fenced: bool) -> record::Registration {
    let endpoints = request.endpoints.iter().cloned();
    let listeners = endpoints.map(|Endpoint { name, host, port }| record::Listener {
        name,
        host,
        port,
        security_protocol: -1,
    });
    record::Registration {
        node: request.node.0,
        epoch,
        directory: request.directory,
        rack: request.rack.clone(),
        listeners: listeners.collect(),
        fenced,
        shutting_down: false,
    }
}
