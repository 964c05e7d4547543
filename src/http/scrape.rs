//! Runs one scrape at a time, and gives its page to every request that is waiting.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::oneshot::error::TryRecvError;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep, timeout_at};

use super::clients::BusiestClients;
use super::monitor::BrokerMonitor;
use super::page::{MetricsPage, ScrapedShard};
use super::sample::{self, ShardSample};
use crate::runtime::{self, Mailbox};
use crate::server::shard::Shard;

/// Half of Prometheus's default scrape timeout.
const SAMPLE_TIMEOUT: Duration = Duration::from_secs(5);
/// Keeps back-to-back scrapes from occupying the shards.
const MIN_SCRAPE_GAP: Duration = Duration::from_millis(100);
const MAX_WAITING: usize = 64;

#[derive(Clone)]
pub(super) struct Scraper(mpsc::Sender<oneshot::Sender<Bytes>>);

impl Scraper {
    pub fn start(monitor: Arc<BrokerMonitor>) -> Self {
        let (sender, requests) = mpsc::channel(MAX_WAITING);
        tokio::spawn(run(monitor, requests));
        Self(sender)
    }

    /// `None` when the broker is stopping.
    pub async fn page(&self) -> Option<Bytes> {
        let (reply, page) = oneshot::channel();
        self.0.send(reply).await.ok()?;
        page.await.ok()
    }
}

async fn run(monitor: Arc<BrokerMonitor>, mut requests: mpsc::Receiver<oneshot::Sender<Bytes>>) {
    let mut sources: Vec<_> = monitor
        .mailboxes
        .iter()
        .map(|_| ShardSampler::default())
        .collect();
    let mut busiest = BusiestClients::default();
    while let Some(first) = requests.recv().await {
        let mut shards = Vec::new();
        if monitor.node.get().is_some() {
            let deadline = Instant::now() + SAMPLE_TIMEOUT;
            let pairs = sources.iter_mut().zip(&monitor.mailboxes);
            let parts = pairs.map(|(source, mailbox)| source.part(mailbox, deadline));
            shards = futures_util::future::join_all(parts).await;
        }
        let monitor = monitor.clone();
        // Rendering megabytes of text must not delay Raft's heartbeats.
        let rendered = tokio::task::spawn_blocking(move || {
            let clients = busiest.update(
                shards.iter().flat_map(|it| &it.clients),
                Instant::now().into_std(),
            );
            (
                MetricsPage {
                    monitor,
                    shards,
                    clients,
                }
                .render(),
                busiest,
            )
        });
        let Ok(rendered) = rendered.await else { return };
        let page;
        (page, busiest) = rendered;
        let others = std::iter::from_fn(|| requests.try_recv().ok());
        for reply in others.chain([first]) {
            let _ = reply.send(page.clone());
        }
        sleep(MIN_SCRAPE_GAP).await;
    }
}

/// Gets samples from one shard, with at most one request outstanding.
#[derive(Default)]
struct ShardSampler {
    outstanding: Option<oneshot::Receiver<ShardSample>>,
    /// Used when a sample is late, so that summed counters do not appear to reset.
    last: Arc<ShardSample>,
}

impl ShardSampler {
    async fn part(&mut self, mailbox: &Mailbox, deadline: Instant) -> ScrapedShard {
        // A sample that arrived after its scrape timed out is stale. But its clients' traffic is in no
        // other, since each has only that since the one before.
        let mut clients = Vec::new();
        (self.outstanding).take_if(|outstanding| match outstanding.try_recv() {
            Ok(late) => {
                clients = late.clients;
                true
            }
            Err(error) => error != TryRecvError::Empty,
        });
        let inbox_depth = mailbox.depth();
        let outstanding = self.outstanding.get_or_insert_with(|| ask(mailbox));
        let mut is_fresh = false;
        if let Ok(answer) = timeout_at(deadline, outstanding).await {
            self.outstanding = None;
            if let Ok(mut sample) = answer {
                clients.append(&mut sample.clients);
                (self.last, is_fresh) = (Arc::new(sample), true);
            }
        }
        ScrapedShard {
            sample: self.last.clone(),
            is_fresh,
            inbox_depth,
            clients,
        }
    }
}

fn ask(mailbox: &Mailbox) -> oneshot::Receiver<ShardSample> {
    let (reply, sample) = oneshot::channel();
    mailbox.post(move || {
        let shard = Shard::current();
        runtime::spawn_background(async move { drop(reply.send(sample::take(&shard).await)) });
    });
    sample
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::runtime::{IoMode, ShardThread};
    use crate::security::Principal;
    use crate::server::client_traffic::ClientKey;

    #[tokio::test]
    async fn a_dropped_sample_is_not_waited_for_and_a_late_one_loses_no_traffic() {
        let core = runtime::allowed_cores()[0];
        let shard = ShardThread::start("shard", core, IoMode::Auto).unwrap();
        let mailbox = shard.mailbox().clone();
        drop(shard);
        let mut source = ShardSampler {
            outstanding: Some(oneshot::channel().1),
            ..ShardSampler::default()
        };
        assert!(!source.part(&mailbox, Instant::now()).await.is_fresh);

        // Of a late sample only the clients' traffic counts, and once.
        let ((reply, outstanding), user) = (oneshot::channel(), Principal::anonymous());
        let clients = vec![(
            ClientKey {
                user,
                client_id: "late".into(),
            },
            [1, 2, 3],
        )];
        let late = ShardSample {
            clients: clients.clone(),
            failed_logs: 7,
            ..ShardSample::default()
        };
        assert!(reply.send(late).is_ok());
        source.outstanding = Some(outstanding);
        let part = source.part(&mailbox, Instant::now()).await;
        assert!(part.clients == clients && part.sample.failed_logs == 0 && !part.is_fresh);
        assert!(
            source
                .part(&mailbox, Instant::now())
                .await
                .clients
                .is_empty()
        );
    }
}
