//! The runtime against the real kernel.

use std::io::Read;
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_lite::future::poll_once;

use super::*;

const MODES: [IoMode; 3] = [IoMode::Auto, IoMode::Uring, IoMode::Syscall];

fn pattern(length: usize) -> Bytes {
    (0..length).map(|i| (i % 251) as u8).collect()
}

async fn file_of(directory: &Path, bytes: Bytes) -> SharedFile {
    let file = RingDisk
        .open(&directory.join("f"), OpenMode::Replace)
        .await
        .unwrap();
    file.write_at(0, vec![bytes]).await.unwrap();
    file
}

fn connected_pair() -> (TcpStream, TcpStream) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    (client, listener.accept().unwrap().0)
}

#[test]
fn a_write_of_more_parts_than_one_call_takes_is_whole_and_reads_back_cold() {
    for mode in MODES {
        run_on_shard(mode, || async {
            let directory = tempfile::tempdir().unwrap();
            let all = pattern(3000 * 50);
            let file = file_of(directory.path(), Bytes::new()).await;
            let parts = (0..3000).map(|i| all.slice(i * 50..(i + 1) * 50)).collect();
            file.write_at(0, parts).await.unwrap();
            file.reserve(0, 1 << 20).await.unwrap();
            file.sync_data().await.unwrap();
            evict_from_page_cache(file.std()).unwrap();
            assert_eq!(file.size_bytes().await.unwrap(), all.len() as u64);
            assert_eq!(file.read_at(7, 1 << 20).await.unwrap(), all.slice(7..));
        });
    }
}

#[test]
fn readers_that_never_read_leave_a_pipe_for_one_that_does() {
    for mode in MODES {
        let all = pattern(16 << 20);
        let expected = all.slice(13..);
        let (stuck_clients, stuck): (Vec<_>, Vec<_>) = (0..40).map(|_| connected_pair()).unzip();
        let (mut client, server) = connected_pair();
        let reader = std::thread::spawn(move || {
            let mut received = Vec::new();
            client.read_to_end(&mut received).unwrap();
            received
        });
        run_on_shard(mode, move || async move {
            let directory = tempfile::tempdir().unwrap();
            let length = all.len() as u64 - 13;
            let file = file_of(directory.path(), all).await;
            for stream in stuck {
                let (socket, file) = (Socket::new(stream).unwrap(), file.clone());
                spawn(async move { drop(socket.send_file(&file, 13, length).await) });
            }
            yield_now().await;
            let socket = Socket::new(server).unwrap();
            socket.send_file(&file, 13, length).await.unwrap();
        });
        assert!(reader.join().unwrap() == expected, "{mode:?}");
        drop(stuck_clients);
    }
}

#[test]
fn a_range_past_the_end_of_its_file_is_an_error() {
    for mode in MODES {
        let (_client, server) = connected_pair();
        run_on_shard(mode, || async {
            let directory = tempfile::tempdir().unwrap();
            let file = file_of(directory.path(), pattern(5000)).await;
            let socket = Socket::new(server).unwrap();
            assert!(socket.send_file(&file, 0, 9000).await.is_err());
        });
    }
}

#[test]
fn no_wake_up_is_lost_between_two_shards() {
    let cores = allowed_cores();
    let other = ShardThread::start("other".into(), cores[cores.len() - 1], IoMode::Auto).unwrap();
    let mailbox = other.mailbox().clone();
    run_on_shard(IoMode::Auto, || async move {
        for round in 0..2000 {
            let (reply, answer) = reply();
            mailbox.post(move || reply.send(round));
            assert_eq!(answer.await, Some(round));
        }
        let (reply, answer) = reply::<()>();
        mailbox.post(move || drop(reply));
        assert_eq!(answer.await, None);
    });
}

#[test]
fn a_shard_that_went_back_to_sleep_within_the_senders_turn_is_woken_again() {
    let other = ShardThread::start("other".into(), allowed_cores()[0], IoMode::Auto).unwrap();
    let mailbox = other.mailbox().clone();
    run_on_shard(IoMode::Auto, || async move {
        let mut answers = Vec::new();
        for round in 0..20 {
            let (reply, answer) = reply();
            mailbox.post(move || reply.send(round));
            answers.push(answer);
            // Blocks without ending the turn.
            std::thread::sleep(Duration::from_millis(2));
        }
        for (round, answer) in answers.into_iter().enumerate() {
            assert_eq!(answer.await, Some(round));
        }
    });
}

#[test]
fn a_timer_fires_beside_a_task_that_never_sleeps() {
    run_on_shard(IoMode::Auto, || async {
        spawn(async {
            loop {
                yield_if_needed().await;
            }
        });
        let start = Instant::now();
        sleep(Duration::from_millis(5)).await;
        assert!(start.elapsed() >= Duration::from_millis(5));
    });
}

#[test]
fn a_waiter_that_gives_up_passes_its_permit_on() {
    run_on_shard(IoMode::Auto, || async {
        let semaphore = Semaphore::new(4);
        let held = semaphore.acquire(100).await;
        assert!(poll_once(semaphore.acquire(3)).await.is_none());
        let mut patient = Box::pin(semaphore.acquire(4));
        assert!(poll_once(&mut patient).await.is_none());
        drop(held);
        assert!(poll_once(patient).await.is_some());
    });
}

#[test]
fn a_future_woken_by_another_thread_completes() {
    let (send, receive) = tokio::sync::oneshot::channel();
    let value = run_on_shard(IoMode::Auto, || async {
        let mut waiting = Box::pin(bridge(receive));
        assert!(poll_once(&mut waiting).await.is_none());
        std::thread::spawn(|| send.send(7));
        waiting.await
    });
    assert_eq!(value, Ok(7));
}
