//! Frames between nodes: what is read back, and what is refused.

use std::io;

use serde_json::json;

use crate::quorum::journal::Frame;
use crate::quorum::wire::{self, Call, Request};

async fn read(mut bytes: &[u8]) -> io::Result<(Request, Vec<Frame>)> {
    wire::read(&mut bytes).await
}

/// Spelled out, since later releases must go on reading it.
fn join() -> serde_json::Value {
    let from = json!({"node": 4, "directory": vec![7; 16]});
    json!({"cluster": "c", "from": from, "to": null, "call": {"Join": {"address": "h:1", "run": 9}}})
}

#[tokio::test]
async fn a_message_comes_back_with_its_parts_and_may_have_more_fields() {
    let parts = [1, 70_000].map(|length| Frame {
        kind: 3,
        body: vec![5; length],
    });
    let mut message = join();
    message["later"] = json!(1);
    message["call"]["Join"]["later"] = json!(1);
    let (request, attached) = read(&wire::encode(&message, &parts).unwrap())
        .await
        .unwrap();
    assert_eq!(attached, parts);
    assert_eq!(request.from.node.0, 4);
    assert!(matches!(request.call, Call::Join { run: 9, .. }));
}

#[tokio::test]
async fn what_cannot_be_understood_is_named() {
    let whole = wire::encode(&join(), &[]).unwrap();
    let edited = |at: usize, byte| {
        let mut bytes = whole.clone();
        bytes[at] = byte;
        bytes
    };
    let mut later_call = join();
    later_call["call"] = json!("Later");
    for (bytes, expected) in [
        (edited(0, 0), "clients use another port"),
        (edited(4, 2), "has version 2"),
        (edited(9, 0x7f), "above the limit"),
        (edited(30, b'?'), "damaged"),
        (wire::encode(&later_call, &[]).unwrap(), "unknown variant"),
    ] {
        let error = read(&bytes).await.unwrap_err();
        assert!(error.to_string().contains(expected), "{error}");
    }
    for length in 0..whole.len() {
        let error = read(&whole[..length]).await.unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::UnexpectedEof);
    }
}
