//! One of a simulated machine's several disks: a directory that can fail, fill up or hang by itself.

use std::cell::Cell;
use std::io;
use std::path::PathBuf;
use std::rc::Rc;

use futures_lite::FutureExt;

use crate::runtime::Signal;
use crate::storage::error::EIO;

#[derive(Default)]
pub struct Volume {
    pub root: PathBuf,
    pub capacity_bytes: Cell<Option<u64>>,
    /// Every operation gets EIO.
    pub is_broken: Cell<bool>,
    is_hung: Cell<bool>,
    is_suspended: Cell<bool>,
    suspensions: Cell<u64>,
    pub(super) syncs: Cell<u64>,
    changed: Signal,
}

impl Volume {
    pub fn new(root: PathBuf) -> Rc<Self> {
        Rc::new(Self {
            root,
            ..Self::default()
        })
    }

    /// No operation ends while the disk hangs.
    pub fn set_hung(&self, is_hung: bool) {
        self.is_hung.set(is_hung);
        self.changed.notify();
    }

    pub fn is_working(&self) -> bool {
        !self.is_broken.get() && !self.is_hung.get() && self.capacity_bytes.get().is_none()
    }

    /// A suspension ends with the process that made it.
    pub fn restart(&self) {
        self.is_suspended.set(false);
    }

    pub fn is_suspended(&self) -> bool {
        self.is_suspended.get()
    }

    pub(super) fn suspend(&self) {
        self.is_suspended.set(true);
        self.suspensions.update(|count| count + 1);
        self.changed.notify();
    }

    pub(super) fn try_resume(&self) -> bool {
        self.is_suspended
            .update(|is_suspended| is_suspended && self.is_hung.get());
        !self.is_suspended.get()
    }

    /// Waits for `latency` and for the end of a hang, unless the disk is suspended first.
    pub(super) async fn admit(
        &self,
        is_sync: bool,
        latency: impl Future<Output = ()>,
    ) -> io::Result<()> {
        let suspensions = self.suspensions.get();
        let suspended = async {
            let is_cancelled = || self.is_suspended.get() || self.suspensions.get() != suspensions;
            self.changed.wait_until(is_cancelled).await;
            Err(io::Error::other("the directory is offline"))
        };
        let admitted = async {
            latency.await;
            self.changed.wait_until(|| !self.is_hung.get()).await;
            self.syncs.update(|count| count + u64::from(is_sync));
            match self.is_broken.get() {
                true => Err(io::Error::from_raw_os_error(EIO)),
                false => Ok(()),
            }
        };
        suspended.or(admitted).await
    }
}
