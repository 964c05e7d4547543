//! The runtime against the real kernel.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_lite::future::poll_once;

use super::file_ops::FileHandle;
use super::*;

const MODES: [IoMode; 4] = [IoMode::Auto, IoMode::Uring, IoMode::Syscall, IoMode::Epoll];
const DRIVERS: [IoMode; 2] = [IoMode::Auto, IoMode::Epoll];

fn pattern(length: usize) -> Bytes {
    (0..length).map(|i| (i % 251) as u8).collect()
}

async fn file_of(directory: &Path, bytes: Bytes) -> SharedFile {
    let file = RingDisk::default()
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
                spawn(async move { drop(socket.send_file(&file, 13..13 + length, false).await) });
            }
            yield_now().await;
            let socket = Socket::new(server).unwrap();
            socket
                .send_file(&file, 13..13 + length, false)
                .await
                .unwrap();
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
            assert!(socket.send_file(&file, 0..9000, false).await.is_err());
        });
    }
}

#[test]
fn a_shard_sends_a_range_itself_only_if_all_of_it_is_cached() {
    let (mut client, server) = connected_pair();
    let reader = std::thread::spawn(move || std::io::copy(&mut client, &mut std::io::sink()));
    run_on_shard(IoMode::Auto, || async {
        // A tmpfs, as /tmp may be, has no bytes that are not cached.
        let directory = tempfile::tempdir_in(std::env::current_exe().unwrap().parent().unwrap());
        let directory = directory.unwrap();
        let socket = Socket::new(server).unwrap();
        let file = file_of(directory.path(), pattern(900_000)).await;
        file.sync_data().await.unwrap();
        evict_from_page_cache(file.std()).unwrap();
        for at in [0, 899_999] {
            file.write_at(at, vec![pattern(1)]).await.unwrap();
        }
        socket.send_file(&file, 0..900_000, false).await.unwrap();
        let cold = counters();
        assert!(cold.ring_splice_bytes > 0);

        socket.send_file(&file, 7..900_000, false).await.unwrap();
        assert_eq!(counters().sendfile_bytes - cold.sendfile_bytes, 899_993);
    });
    assert_eq!(reader.join().unwrap().unwrap(), 1_799_993);
}

#[test]
fn bytes_below_the_low_water_mark_are_read_after_its_timeout() {
    for mode in DRIVERS {
        let (mut client, server) = connected_pair();
        run_on_shard(mode, || async move {
            let socket = Socket::new(server).unwrap();
            let mut buffer = bytes::BytesMut::with_capacity(1 << 20);
            for (sent, announced) in [(10, 1 << 20), (1, 1), (50_000, 1 << 20), (1, 1)] {
                // Raises `SO_RCVLOWAT` before the bytes arrive.
                poll_once(socket.readable_for(1 << 20)).await;
                client.write_all(&pattern(sent)).unwrap();
                buffer.clear();
                while buffer.len() < sent {
                    socket.readable_for(announced).await;
                    socket.try_receive(&mut buffer, 1 << 19).unwrap();
                }
                assert_eq!(buffer, pattern(sent));
            }
        });
    }
}

#[test]
fn every_task_that_waits_on_a_socket_is_woken() {
    for mode in DRIVERS {
        let (mut client, server) = connected_pair();
        run_on_shard(mode, || async move {
            let socket = std::rc::Rc::new(Socket::new(server).unwrap());
            let (reader, (sender, receiver)) = (socket.clone(), oneshot());
            spawn(async move {
                reader.readable().await;
                sender.send(());
            });
            // Registers after the reader, and waits for an event that does not come.
            spawn(async move { socket.hung_up().await });
            yield_now().await;
            client.write_all(b"x").unwrap();
            let timeout = async {
                sleep(Duration::from_secs(30)).await;
                None
            };
            assert_eq!(futures_lite::future::or(receiver, timeout).await, Some(()));
        });
    }
}

#[test]
fn no_wake_up_is_lost_between_two_shards() {
    for mode in DRIVERS {
        let cores = allowed_cores();
        let other = ShardThread::start("other", cores[cores.len() - 1], mode).unwrap();
        let mailbox = other.mailbox().clone();
        run_on_shard(mode, || async move {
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
}

#[test]
fn a_shard_that_went_back_to_sleep_within_the_senders_turn_is_woken_again() {
    for mode in DRIVERS {
        let other = ShardThread::start("other", allowed_cores()[0], mode).unwrap();
        let mailbox = other.mailbox().clone();
        run_on_shard(mode, || async move {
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
}

#[test]
fn a_timer_fires_beside_a_task_that_never_sleeps() {
    for mode in DRIVERS {
        run_on_shard(mode, || async {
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
}

#[test]
fn a_cancelled_waiter_passes_its_permit_on() {
    run_on_shard(IoMode::Auto, || async {
        let semaphore = Semaphore::new(4);
        let held = semaphore.acquire(100).await;
        assert!(poll_once(semaphore.acquire(3)).await.is_none());
        let mut second = Box::pin(semaphore.acquire(4));
        assert!(poll_once(&mut second).await.is_none());
        drop(held);
        assert!(poll_once(second).await.is_some());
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
