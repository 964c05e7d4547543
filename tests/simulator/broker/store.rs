//! A process's client of the remote store. Each request takes time, and meets the store's faults.

use std::ops::Range;
use std::rc::{Rc, Weak};

use bytes::Bytes;
use hayase::remote::{RemoteError, Store};

use super::Process;
use crate::progress::Step;
use crate::sim::{Event, Sim};
use crate::tiering::{Objects, StoreFault, TieringEvent, Write};

pub struct SimStore {
    objects: Objects,
    process: Option<Weak<Process>>,
}

fn failure(sim: &mut Sim, fault: StoreFault) -> Result<(), RemoteError> {
    if !fault.strikes(sim) {
        return Ok(());
    }
    sim.progress.note(Step::StoreFailed);
    Err(RemoteError::Failed(format!("{fault:?}")))
}

fn lies(sim: &mut Sim, fault: StoreFault) -> bool {
    let strikes = fault.strikes(sim);
    if strikes {
        sim.progress.note(Step::StoreLied);
    }
    strikes
}

/// Cuts the bytes short, or flips a bit. Reads and writes flip different bits, so they never cancel out.
fn changed(sim: &mut Sim, fault: StoreFault, bytes: Bytes) -> Bytes {
    if bytes.is_empty() || !lies(sim, fault) {
        return bytes;
    }
    let (at, mut bytes) = (sim.rng.usize(..bytes.len()), Vec::from(bytes));
    match sim.rng.bool() {
        true => bytes.truncate(at),
        false => bytes[at] ^= 1 << u8::from(fault == StoreFault::ChangesReads),
    }
    bytes.into()
}

fn latency_ms(sim: &mut Sim) -> i64 {
    let longest_ms = match StoreFault::Slow.strikes(sim) {
        true => 2_000,
        false => 10,
    };
    sim.rng.i64(1..=longest_ms)
}

impl SimStore {
    /// `None` in a run without tiering.
    pub(super) fn new(process: &Rc<Process>) -> Option<Self> {
        let sim = process.machine.sim.borrow();
        sim.plan.tiering.is_some().then(|| Self {
            process: Some(Rc::downgrade(process)),
            ..Self::for_checks(&sim)
        })
    }

    /// It only reads, at once and without faults.
    pub fn for_checks(sim: &Sim) -> Self {
        Self {
            objects: sim.store.objects.clone(),
            process: None,
        }
    }

    fn process(&self) -> Rc<Process> {
        self.process.as_ref().and_then(Weak::upgrade).unwrap()
    }

    fn with_sim<T>(&self, work: impl FnOnce(&mut Sim) -> T) -> T {
        work(&mut self.process().machine.sim.borrow_mut())
    }

    async fn sleep(&self, duration_ms: i64) {
        let sleep = self.process().executor.sleep(duration_ms);
        sleep.await;
    }

    /// The way of a request or an answer that changes nothing.
    async fn travel(&self) -> Result<(), RemoteError> {
        if self.process.is_none() {
            return Ok(());
        }
        self.sleep(self.with_sim(latency_ms)).await;
        self.with_sim(|sim| failure(sim, StoreFault::Down))
    }

    async fn write(&self, write: Write) -> Result<(), RemoteError> {
        let (answer_ms, result) = self.with_sim(|sim| {
            let mut effect_ms = latency_ms(sim);
            let answer_ms = effect_ms + latency_ms(sim);
            if let Err(error) = failure(sim, StoreFault::Down) {
                return (answer_ms, Err(error));
            }
            let on_time = failure(sim, StoreFault::WritesLate);
            if on_time.is_err() {
                effect_ms = answer_ms + sim.rng.i64(1..3_000);
            }
            sim.store.writes_in_flight += 1;
            let event = Event::Tiering(TieringEvent::Write(write));
            sim.schedule(sim.now_ms + effect_ms, event);
            let result = on_time.and_then(|()| failure(sim, StoreFault::LosesAnswers));
            (answer_ms, result)
        });
        self.sleep(answer_ms).await;
        result
    }

    /// The keys under `folder`.
    async fn list(&self, folder: &str) -> Result<Vec<String>, RemoteError> {
        self.travel().await?;
        let prefix = format!("{folder}/");
        let mut keys = Vec::from_iter(self.objects.borrow().keys().cloned());
        keys.retain(|it| it.starts_with(&prefix));
        self.travel().await.map(|()| keys)
    }

    async fn read(&self, key: &str, range: Range<u64>) -> Result<Bytes, RemoteError> {
        self.travel().await?;
        let object = self.objects.borrow().get(key).cloned();
        let object = object.ok_or_else(|| RemoteError::NotFound(key.into()))?;
        let within = |position: u64| object.len().min(position as usize);
        let bytes = object.slice(within(range.start)..within(range.end));
        Ok(match self.process {
            Some(_) => self.with_sim(|sim| changed(sim, StoreFault::ChangesReads, bytes)),
            None => bytes,
        })
    }
}

impl Store for SimStore {
    async fn put(&self, key: &str, bytes: Bytes) -> Result<(), RemoteError> {
        if self.with_sim(|sim| lies(sim, StoreFault::LosesWrites)) {
            return self.travel().await;
        }
        let bytes = self.with_sim(|sim| changed(sim, StoreFault::ChangesWrites, bytes));
        self.write(Write::Put(key.into(), bytes)).await
    }

    /// Each piece is a part. As in a real store, an unfinished upload leaves the object with its id.
    async fn put_pieces<E: From<RemoteError>>(
        &self,
        key: &str,
        _: usize,
        mut next: impl AsyncFnMut() -> Result<Option<Bytes>, E>,
    ) -> Result<(), E> {
        let (id_key, mut parts) = (format!("{key}.upload-id"), Vec::new());
        self.put(&id_key, Bytes::new()).await?;
        while let Some(part) = next().await? {
            self.travel().await?;
            self.with_sim(|sim| failure(sim, StoreFault::CutsRequests))?;
            parts.push(part);
        }
        self.put(key, parts.concat().into()).await?;
        Ok(self.write(Write::Delete(vec![id_key])).await?)
    }

    async fn get(&self, key: &str) -> Result<Bytes, RemoteError> {
        self.read(key, 0..u64::MAX).await
    }

    async fn get_pieces<E: From<RemoteError>>(
        &self,
        key: &str,
        range: Range<u64>,
        mut each: impl AsyncFnMut(Vec<Bytes>) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut rest = self.read(key, range).await?;
        let thirds = [rest.len() / 3; 2].map(|length| rest.split_to(length));
        each(thirds.into()).await?;
        if self.process.is_some() {
            self.with_sim(|sim| failure(sim, StoreFault::CutsRequests))?;
        }
        each(vec![rest]).await
    }

    async fn copy(&self, from: &str, to: &str) -> Result<(), RemoteError> {
        self.put(to, self.get(from).await?).await
    }

    async fn list_folders(&self, folder: &str) -> Result<Vec<String>, RemoteError> {
        let name = |key: &String| Some(key[folder.len() + 1..].split_once('/')?.0.to_owned());
        let mut names = Vec::from_iter(self.list(folder).await?.iter().filter_map(name));
        names.dedup();
        Ok(names)
    }

    async fn remove_folder(&self, folder: &str) -> Result<(), RemoteError> {
        let mut keys = self.list(folder).await?;
        let whole = self.with_sim(|sim| {
            failure(sim, StoreFault::CutsRequests).inspect_err(|_| keys.retain(|_| sim.rng.bool()))
        });
        self.write(Write::Delete(keys)).await.and(whole)
    }
}
