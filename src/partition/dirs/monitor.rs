//! Probes each of several directories. It runs on the first manager.
//!
//! A directory whose disk fails or hangs is suspended, so that all operations on it fail at once, and
//! its logs are closed. It comes back once nothing from before is left in the kernel and a probe
//! passes. Its logs then go through recovery, as after a crash.

use std::cell::Cell;
use std::io;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use futures_lite::FutureExt;
use tracing::{error, info};

use crate::partition::env::{Environment, Managers};
use crate::partition::log_dir::{DirState, LogDir};
use crate::partition::manager::ReplicaManager;
use crate::partition::{checkpointer, folders};
use crate::runtime::{Disk, DiskFile, DiskSample, OpenMode};
use crate::storage::data_dir::names::{IDENTITY, PROBE};
use crate::storage::stall_timer::{DiskState, StallTimer};

const TICK: Duration = Duration::from_millis(250);
const PROBE_INTERVAL: Duration = Duration::from_millis(500);

pub(in crate::partition) fn start<E>(first: &Rc<ReplicaManager<E>>)
where
    E: Environment<Manager = ReplicaManager<E>>,
{
    for dir in first.context.dirs.iter().filter(|dir| dir.is_online()) {
        let (owned, index) = (first.clone(), dir.index);
        first.env().spawn(async move {
            let session_ms = owned.broker_config().broker_session_timeout_ms;
            let mut timer = StallTimer::new(Duration::from_millis(session_ms as u64));
            let monitor = Monitor {
                first: &owned,
                dir: &owned.context.dirs[index],
                is_syncing: Cell::new(false),
                probes: Cell::new(0),
            };
            monitor.run(&mut timer).await;
        });
    }
}

/// Tells all managers, and the replicas in the directory.
pub(in crate::partition) async fn set_state<E>(
    first: &ReplicaManager<E>,
    index: usize,
    state: DirState,
) where
    E: Environment<Manager = ReplicaManager<E>>,
{
    let tell = move |manager: Rc<ReplicaManager<E>>| async move {
        let dir = &manager.context.dirs[index];
        if !matches!(dir.state.get(), DirState::Unloaded { .. }) {
            dir.state.set(state);
        }
        // One that is left over must not be mistaken, in a later outage, for a new folder of its name.
        dir.left_folders.take();
        dir.state_changed.notify();
        (manager.partitions().iter())
            .filter(|it| it.dir().index == index)
            .for_each(|it| it.has_work.notify());
    };
    first.env().call_managers(Managers::All, tell).await;
}

struct Monitor<'a, E: Environment> {
    first: &'a ReplicaManager<E>,
    dir: &'a LogDir<E::Disk>,
    /// Stays set while an fsync that has hung is in the kernel, so that the timer learns its length.
    is_syncing: Cell<bool>,
    /// The probes that have ended, in whatever way.
    probes: Cell<u64>,
}

impl<E: Environment<Manager = ReplicaManager<E>>> Monitor<'_, E> {
    async fn run(&self, timer: &mut StallTimer) {
        let (dir, env) = (self.dir, self.first.env());
        loop {
            let cause = self
                .probe_until_failure()
                .or(self.wait_for_hang(timer))
                .await;
            dir.disk.suspend();
            error!("the directory {dir} is offline, with all its replicas: {cause}");
            let since_ms = env.steady_ms();
            set_state(self.first, dir.index, DirState::Offline { since_ms }).await;
            loop {
                self.wait_until_resumed(timer).await;
                if matches!(dir.state.get(), DirState::Unloaded { .. }) {
                    return dir.disk.suspend();
                }
                let has_hung = async { Err(self.wait_for_hang(timer).await) };
                if self.recover().or(has_hung).await.is_ok() {
                    break;
                }
                dir.disk.suspend();
            }
            info!("the directory {dir} works again");
            set_state(self.first, dir.index, DirState::Online).await;
        }
    }

    async fn tick(&self, timer: &mut StallTimer) -> DiskState {
        let (env, began) = (self.first.env(), self.first.env().instant());
        env.sleep(TICK).await;
        let sample = self.dir.disk.sample();
        let sample = DiskSample {
            progress: sample.progress + self.probes.get(),
            is_syncing: self.is_syncing.get(),
            ..sample
        };
        timer.advance(env.instant() - began, sample)
    }

    async fn wait_for_hang(&self, timer: &mut StallTimer) -> io::Error {
        while self.tick(timer).await != DiskState::Hung {}
        io::Error::other("its disk hangs")
    }

    /// A single error is left to the log that meets it.
    async fn probe_until_failure(&self) -> io::Error {
        let mut has_failed = false;
        loop {
            match self.probe().await {
                Err(error) if has_failed => return error,
                probed => has_failed = probed.is_err(),
            }
            self.first.env().sleep(PROBE_INTERVAL).await;
        }
    }

    async fn probe(&self) -> io::Result<()> {
        let probed = async {
            self.check_identity().await?;
            self.write_and_sync().await
        };
        let probed = probed.await;
        self.is_syncing.set(false);
        self.probes.update(|count| count + 1);
        probed.or_else(|error| {
            if is_shortage(&error) {
                Ok(())
            } else {
                Err(error)
            }
        })
    }

    /// After an unmount the path leads to another directory, which may well take writes. A copy will
    /// not do either: the journal and the lock would stay with the original.
    async fn check_identity(&self) -> io::Result<()> {
        let (disk, known) = (&self.dir.disk, &self.first.homes.space[self.dir.index]);
        let space = disk.space(self.dir.path()).await?;
        if known.get().is_some_and(|known| known.inode != space.inode) {
            return Err(io::Error::other("another directory has taken its place"));
        }
        known.set(Some(space));
        disk.open(&self.dir.path().join(IDENTITY), OpenMode::Existing)
            .await
            .map(drop)
    }

    /// Overwrites the file, since that needs no commit of the file system's journal.
    async fn write_and_sync(&self) -> io::Result<()> {
        let (disk, path) = (&self.dir.disk, self.dir.path().join(PROBE));
        let file = match disk.open(&path, OpenMode::Existing).await {
            Err(_) => disk.open(&path, OpenMode::Replace).await?,
            Ok(file) => file,
        };
        file.write_at(0, vec![Bytes::from_static(b"\n")]).await?;
        self.is_syncing.set(true);
        file.sync_data().await
    }

    async fn wait_until_resumed(&self, timer: &mut StallTimer) {
        let index = self.dir.index;
        let is_in_use =
            move |it: Rc<ReplicaManager<E>>| async move { it.context.dirs[index].is_in_use() };
        loop {
            for _ in 0..4 {
                self.tick(timer).await;
            }
            let in_use = self
                .first
                .env()
                .call_managers(Managers::All, is_in_use)
                .await;
            if !in_use.contains(&true) && self.dir.disk.try_resume() {
                break;
            }
        }
        self.is_syncing.set(false);
        self.probes.update(|count| count + 1);
    }

    /// Does what could not be done while the directory was offline, if its disk works.
    async fn recover(&self) -> io::Result<()> {
        self.check_identity().await?;
        self.probe().await?;
        let index = self.dir.index;
        let release = move |it: Rc<ReplicaManager<E>>| async move {
            let reached = |id| {
                Some(
                    it.partition(id)
                        .filter(|it| it.is_in_isr())?
                        .high_watermark(),
                )
            };
            folders::release_left(it.env(), &it.context.dirs[index], reached).await
        };
        let released = self.first.env().call_managers(Managers::All, release).await;
        released.into_iter().collect::<io::Result<()>>()?;
        match checkpointer::write_dir(self.first, index).await {
            Err(error) if !error.is_disk_full() => Err(io::Error::other(error)),
            _ => Ok(()),
        }
    }
}

/// A lack of space, memory or file descriptors is no fault of the disk.
fn is_shortage(error: &io::Error) -> bool {
    use io::ErrorKind::{OutOfMemory, QuotaExceeded, StorageFull};
    use rustix::io::Errno;
    matches!(error.kind(), StorageFull | QuotaExceeded | OutOfMemory)
        || matches!(
            Errno::from_io_error(error),
            Some(Errno::MFILE | Errno::NFILE)
        )
}
