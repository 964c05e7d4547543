//! Probes the shards and the disk, and reports their progress and the applied metadata to the
//! control thread, which sends the heartbeats and answers `/readyz`.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::JoinHandle;
use std::time::Duration;

use crate::runtime::{self, BlockDevice, DiskActivity, DiskSample, InFlight};
use crate::server::node::Node;
use crate::server::shard::Shard;

/// In a cluster, only the probe shows that an idle disk works. A single node needs it only for
/// `/readyz`.
const INTERVAL: Duration = Duration::from_millis(500);
const SINGLE_NODE_INTERVAL: Duration = Duration::from_secs(3);

/// Stops on drop, which must happen before the shards stop.
pub struct Watchdog(Option<(mpsc::Sender<()>, JoinHandle<()>)>);

impl Watchdog {
    pub fn start(node: Arc<Node>) -> io::Result<Self> {
        let (stop, must_stop) = mpsc::channel();
        // One slot for each shard, and a last one for the watchdog's thread.
        let activity = DiskActivity::new(node.mailboxes.len() + 1);
        for (index, mailbox) in node.mailboxes.iter().enumerate() {
            let activity = activity.clone();
            mailbox.post(move || activity.attach(index));
        }
        let (is_syncing, mut interval) = (Arc::<AtomicBool>::default(), SINGLE_NODE_INTERVAL);
        let dirs = essential_dirs(&node);
        if !node.config.is_alone() {
            interval = INTERVAL;
            // One fsync of a large backlog can block all others, so written sectors also count as
            // progress.
            let device = BlockDevice::under(&dirs[0])?;
            let (activity, is_syncing) = (activity.clone(), is_syncing.clone());
            node.control.watch_disk(move || DiskSample {
                is_syncing: is_syncing.load(Ordering::Acquire),
                progress: activity.finished_syncs() + device.written_sectors().unwrap_or(0),
                overtaken: activity.overtaken(),
            });
        }
        let probe_loop = move || {
            activity.attach(node.mailboxes.len());
            let mut files = Vec::from_iter(dirs.iter().map(|_| None));
            while must_stop.recv_timeout(interval) == Err(RecvTimeoutError::Timeout) {
                probe_shards(&node);
                for (dir, file) in dirs.iter().zip(&mut files) {
                    let in_flight = InFlight::begin(0);
                    // A disk that returns an error is not hung, and the logs report such errors
                    // themselves.
                    *file = probe_disk(dir, file.take(), &is_syncing).ok();
                    in_flight.end_sync();
                    is_syncing.store(false, Ordering::Release);
                }
                node.control.note_progress(activity.overtaken());
            }
        };
        let builder = std::thread::Builder::new().name("watchdog".into());
        Ok(Self(Some((stop, builder.spawn(probe_loop)?))))
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.0.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}

/// The directories without which the node can do nothing. One of several in `log.dirs` is not among
/// them, unless it has the metadata.
fn essential_dirs(node: &Node) -> Vec<PathBuf> {
    let only_log_dir = node.log_dirs.iter().filter(|_| node.log_dirs.len() == 1);
    let mut dirs = Vec::from_iter(only_log_dir.map(|dir| dir.path.clone()));
    dirs.push(node.metadata_dir.clone());
    dirs.dedup();
    dirs
}

/// Returns once every shard, and each shard's file thread, has run a probe.
fn probe_shards(node: &Node) {
    let (probe, all_dropped) = mpsc::channel::<()>();
    for mailbox in &node.mailboxes {
        let probe = probe.clone();
        mailbox.post(move || runtime::spawn(runtime::unblock(move || drop(probe))));
    }
    drop(probe);
    let _ = all_dropped.recv();
}

/// Reuses the file, since overwriting it needs no commit of the file system's journal.
fn probe_disk(dir: &Path, file: Option<File>, is_syncing: &AtomicBool) -> io::Result<File> {
    let file = file.map_or_else(|| tempfile::tempfile_in(dir), Ok)?;
    file.write_all_at(&[0], 0)?;
    is_syncing.store(true, Ordering::Relaxed);
    file.sync_data().map(|()| file)
}

/// Reports each applied metadata image. Runs on the first shard, once the logs are open.
pub async fn report_images(shard: Rc<Shard>) {
    loop {
        let changed = shard.current_view.changed.notified();
        shard.node.control.note_applied(shard.image());
        changed.await;
    }
}
