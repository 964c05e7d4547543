//! Makes one page of metrics at a time, for all who are waiting for one.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::oneshot::error::TryRecvError;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep, timeout_at};

use super::Watch;
use super::page::{Page, ShardPart};
use super::sample::{self, Sample};
use crate::runtime::{self, Mailbox};
use crate::server::shard::Shard;

/// Half of the time that Prometheus gives a scrape by default.
const SHARD_PATIENCE: Duration = Duration::from_secs(5);
/// So that scrapes in a loop cannot keep the shards busy.
const PAUSE: Duration = Duration::from_millis(100);
const MAX_WAITING: usize = 64;

#[derive(Clone)]
pub(super) struct Scraper(mpsc::Sender<oneshot::Sender<Bytes>>);

impl Scraper {
    pub fn start(watch: Arc<Watch>) -> Self {
        let (sender, requests) = mpsc::channel(MAX_WAITING);
        tokio::spawn(run(watch, requests));
        Self(sender)
    }

    /// `None` when the broker is stopping.
    pub async fn page(&self) -> Option<Bytes> {
        let (reply, page) = oneshot::channel();
        self.0.send(reply).await.ok()?;
        page.await.ok()
    }
}

async fn run(watch: Arc<Watch>, mut requests: mpsc::Receiver<oneshot::Sender<Bytes>>) {
    let mut sources: Vec<_> = watch.mailboxes.iter().map(|_| Source::default()).collect();
    while let Some(first) = requests.recv().await {
        let mut shards = Vec::new();
        if watch.node.get().is_some() {
            let deadline = Instant::now() + SHARD_PATIENCE;
            let pairs = sources.iter_mut().zip(&watch.mailboxes);
            let parts = pairs.map(|(source, mailbox)| source.part(mailbox, deadline));
            shards = futures_util::future::join_all(parts).await;
        }
        let watch = watch.clone();
        // Megabytes of text, which Raft's heartbeats must not wait for.
        let rendered = tokio::task::spawn_blocking(|| Page { watch, shards }.render());
        let Ok(page) = rendered.await else { return };
        let others = std::iter::from_fn(|| requests.try_recv().ok());
        for reply in others.chain([first]) {
            let _ = reply.send(page.clone());
        }
        sleep(PAUSE).await;
    }
}

/// One shard's samples. It is not asked again while it owes one.
#[derive(Default)]
struct Source {
    owed: Option<oneshot::Receiver<Sample>>,
    /// Stands in for one that is late, so that no sum seems to start again from zero.
    last: Arc<Sample>,
}

impl Source {
    async fn part(&mut self, mailbox: &Mailbox, deadline: Instant) -> ShardPart {
        // What came after its scrape had given up is old by now.
        (self.owed).take_if(|owed| !matches!(owed.try_recv(), Err(TryRecvError::Empty)));
        let inbox_depth = mailbox.depth();
        let owed = self.owed.get_or_insert_with(|| ask(mailbox));
        let mut is_fresh = false;
        if let Ok(answer) = timeout_at(deadline, owed).await {
            self.owed = None;
            if let Ok(sample) = answer {
                (self.last, is_fresh) = (Arc::new(sample), true);
            }
        }
        ShardPart {
            sample: self.last.clone(),
            is_fresh,
            inbox_depth,
        }
    }
}

fn ask(mailbox: &Mailbox) -> oneshot::Receiver<Sample> {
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

    #[tokio::test]
    async fn a_sample_that_a_stopping_shard_dropped_is_not_waited_for() {
        let core = runtime::allowed_cores()[0];
        let shard = ShardThread::start("shard".into(), core, IoMode::Auto).unwrap();
        let mailbox = shard.mailbox().clone();
        drop(shard);
        let mut source = Source {
            owed: Some(oneshot::channel().1),
            ..Source::default()
        };
        assert!(!source.part(&mailbox, Instant::now()).await.is_fresh);
    }
}
