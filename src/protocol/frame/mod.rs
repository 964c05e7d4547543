//! Encodes and decodes frames: a length prefix, a header and a body. Every body passes the frame guard
//! before it is decoded.
//!
//! Decoded strings and bytes are slices of the frame. Copy any that outlive the request, or they keep
//! the whole receive buffer allocated.

mod produce;
mod splice;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use kafka_protocol::messages::{ApiKey, ApiVersionsResponse};
use kafka_protocol::protocol::{self, Encodable, HeaderVersion, StrBytes};

use super::fields::put_varint;
use super::guard::{self, Guarded};
use super::{ErrorCode, versions};

pub use super::frame_error::FrameError;
#[cfg(feature = "unstable-internals")]
pub(super) use produce::compare_decoders;
pub use produce::{ProduceBody, ProducedPartition, RequestTopic, encode_produce_success};
pub use splice::{encode_fetch_response, encode_share_fetch_response};

/// The size of a frame's length prefix. The length excludes the prefix.
pub const LENGTH_BYTES: usize = 4;

/// A request at a version that we serve, with its body still encoded.
#[derive(Clone, Debug)]
pub struct RawRequest {
    pub api: ApiKey,
    pub version: i16,
    pub correlation_id: i32,
    /// Empty if the client sent null.
    pub client_id: StrBytes,
    pub body: Bytes,
}

/// Parses the request header. `frame` starts after the length prefix.
pub fn parse_request(mut frame: Bytes) -> Result<RawRequest, FrameError> {
    const MALFORMED: FrameError = FrameError::Malformed("header");
    let mut rest = &frame[..];
    let mut fixed = rest.split_off(..8).ok_or(MALFORMED)?;
    let (key, version, correlation_id) = (fixed.get_i16(), fixed.get_i16(), fixed.get_i32());
    let served = versions::served(key).ok_or(FrameError::UnknownApi(key))?;
    let api = served.api;
    if !served.contains(version) {
        return Err(match api {
            ApiKey::ApiVersions => FrameError::NewerApiVersions { correlation_id },
            _ => FrameError::UnsupportedVersion { api, version },
        });
    }
    // The client id has an INT16 length in flexible headers too.
    let id_bytes = rest.try_get_i16().map_err(|_| MALFORMED)?.max(0) as usize;
    let id = rest.split_off(..id_bytes).ok_or(MALFORMED)?;
    let client_id = StrBytes::from_utf8(frame.slice_ref(id))
        .unwrap_or_else(|_| String::from_utf8_lossy(id).into_owned().into());
    if api.request_header_version(version) >= 2 {
        guard::skip_tagged_fields(&mut rest).ok_or(MALFORMED)?;
    }
    frame.advance(frame.len() - rest.len());
    Ok(RawRequest {
        api,
        version,
        correlation_id,
        client_id,
        body: frame,
    })
}

fn is_flexible<R: protocol::Request>(version: i16) -> bool {
    R::header_version(version) >= 2
}

/// Decodes a request's body. Bytes after it are ignored: librdkafka leaves some in Metadata.
pub fn decode_body<R: protocol::Request + Guarded>(request: &RawRequest) -> Result<R, FrameError> {
    decode_body_within(request, usize::MAX).map(|(body, _)| body)
}

/// Like [`decode_body`], but rejects a request that could allocate more than `max_bytes` when decoded.
/// Also returns the upper bound on its allocations, to charge to the memory budget.
pub fn decode_body_within<R: protocol::Request + Guarded>(
    request: &RawRequest,
    max_bytes: usize,
) -> Result<(R, usize), FrameError> {
    debug_assert_eq!(request.api as i16, R::KEY);
    let (mut body, version) = (request.body.clone(), request.version);
    guard::decode_within(&mut body, version, is_flexible::<R>(version), max_bytes)
}

/// Appends a whole response frame, or nothing if it fails.
pub fn encode_response<R: Encodable + HeaderVersion>(
    out: &mut BytesMut,
    correlation_id: i32,
    version: i16,
    response: &R,
) -> Result<(), FrameError> {
    encode_frame(out, |out| {
        put_response_header::<R>(out, correlation_id, version);
        response
            .encode(out, version)
            .map_err(FrameError::unencodable)?;
        Ok(0)
    })
}

/// The first error in a frame that [`encode_response`] wrote for `request`, or 0.
pub fn first_error_code<R: Guarded + HeaderVersion>(frame: &[u8], request: &RawRequest) -> i16 {
    let (api, version) = (request.api, request.version);
    let header_bytes = size_of::<i32>() + usize::from(R::header_version(version) >= 1);
    let flexible = api.request_header_version(version) >= 2;
    guard::first_error_code::<R>(&frame[LENGTH_BYTES + header_bytes..], version, flexible)
}

/// Appends the answer to [`FrameError::NewerApiVersions`], as version 0, which every client can read.
pub fn encode_newer_api_versions(
    out: &mut BytesMut,
    correlation_id: i32,
) -> Result<(), FrameError> {
    let ours = versions::served(ApiKey::ApiVersions as i16).map(|row| row.advertised());
    let response = ApiVersionsResponse::default()
        .with_error_code(ErrorCode::UnsupportedVersion.code())
        .with_api_keys(ours.into_iter().collect());
    encode_response(out, correlation_id, 0, &response)
}

/// Appends a request header, without the length prefix. The client id must be shorter than 32 KiB.
pub fn put_request_header<R: protocol::Request>(
    out: &mut impl BufMut,
    correlation_id: i32,
    version: i16,
    client_id: &str,
) {
    out.put_i16(R::KEY);
    out.put_i16(version);
    out.put_i32(correlation_id);
    out.put_i16(client_id.len() as i16);
    out.put_slice(client_id.as_bytes());
    if is_flexible::<R>(version) {
        out.put_u8(0);
    }
}

/// Appends a whole request frame, or nothing if it fails.
pub fn encode_request<R: protocol::Request>(
    out: &mut BytesMut,
    correlation_id: i32,
    version: i16,
    client_id: &str,
    request: &R,
) -> Result<(), FrameError> {
    encode_frame(out, |out| {
        put_request_header::<R>(out, correlation_id, version, client_id);
        request
            .encode(out, version)
            .map_err(FrameError::unencodable)?;
        Ok(0)
    })
}

/// Returns the correlation id and the response to an `R`. `frame` starts after the length prefix.
pub fn decode_response<R>(mut frame: Bytes, version: i16) -> Result<(i32, R::Response), FrameError>
where
    R: protocol::Request<Response: Guarded>,
{
    const MALFORMED: FrameError = FrameError::Malformed("header");
    let mut rest = &frame[..];
    let correlation_id = rest.try_get_i32().map_err(|_| MALFORMED)?;
    if R::Response::header_version(version) >= 1 {
        guard::skip_tagged_fields(&mut rest).ok_or(MALFORMED)?;
    }
    // A broker that lacks this version of ApiVersions sends the error as version 0.
    let refused = R::KEY == ApiKey::ApiVersions as i16
        && rest.starts_with(&ErrorCode::UnsupportedVersion.code().to_be_bytes());
    let version = if refused { 0 } else { version };
    frame.advance(frame.len() - rest.len());
    let response = guard::decode(&mut frame, version, is_flexible::<R>(version))?;
    Ok((correlation_id, response))
}

/// Decodes a consumer's subscription or assignment, and also returns its version. A version newer
/// than ours only adds fields at the end, so it is read as ours.
pub fn decode_consumer_payload<P: Guarded>(mut payload: Bytes) -> Result<(i16, P), FrameError> {
    let version = payload
        .try_get_i16()
        .map_err(|_| FrameError::Malformed("version"))?
        .min(P::VERSIONS.max);
    Ok((version, guard::decode(&mut payload, version, false)?))
}

/// Encodes a consumer's subscription or assignment, prefixed with its version.
pub fn encode_consumer_payload(
    version: i16,
    payload: &impl Encodable,
) -> Result<Bytes, FrameError> {
    let mut out = BytesMut::new();
    out.put_i16(version);
    payload
        .encode(&mut out, version)
        .map_err(FrameError::unencodable)?;
    Ok(out.freeze())
}

fn put_response_header<R: HeaderVersion>(out: &mut BytesMut, correlation_id: i32, version: i16) {
    out.put_i32(correlation_id);
    if R::header_version(version) >= 1 {
        out.put_u8(0);
    }
}

/// The length of an array, or of bytes.
fn put_length(out: &mut BytesMut, length: usize, flexible: bool) {
    match flexible {
        true => put_varint(out, length + 1),
        false => out.put_i32(length as i32),
    }
}

/// A topic's name is shorter than 32 KiB, as the request's guard has checked.
fn put_topic_name(out: &mut BytesMut, name: &str, flexible: bool) {
    match flexible {
        true => put_length(out, name.len(), true),
        false => out.put_i16(name.len() as i16),
    }
    out.put_slice(name.as_bytes());
}

/// Puts the length prefix in front of what `write` appends. `write` returns the number of bytes that
/// will be spliced into the frame from files.
fn encode_frame(
    out: &mut BytesMut,
    write: impl FnOnce(&mut BytesMut) -> Result<usize, FrameError>,
) -> Result<(), FrameError> {
    let start = out.len();
    out.put_i32(0);
    let length = write(out).and_then(|spliced_bytes| {
        i32::try_from(out.len() - start - LENGTH_BYTES + spliced_bytes)
            .map_err(|_| FrameError::unencodable("it is larger than 2 GiB"))
    });
    match length {
        Ok(length) => out[start..start + LENGTH_BYTES].copy_from_slice(&length.to_be_bytes()),
        Err(_) => out.truncate(start),
    }
    length.map(drop)
}

#[cfg(test)]
mod tests {
    use kafka_protocol::messages::{
        ApiVersionsRequest, ConsumerProtocolSubscription, MetadataRequest, ProduceResponse,
        produce_response::TopicProduceResponse,
    };

    use super::*;

    #[test]
    fn a_request_cut_inside_its_header_is_malformed() {
        let mut out = BytesMut::new();
        let request = MetadataRequest::default();
        encode_request(&mut out, 7, 12, "me", &request).unwrap();
        let frame = out.freeze().slice(LENGTH_BYTES..);
        let parsed = parse_request(frame.clone()).unwrap();
        assert_eq!((parsed.correlation_id, &*parsed.client_id), (7, "me"));
        assert_eq!(decode_body(&parsed), Ok(request));
        for cut in 0..frame.len() - parsed.body.len() {
            let refusal = parse_request(frame.slice(..cut)).unwrap_err();
            assert_eq!(refusal, FrameError::Malformed("header"));
        }
    }

    #[test]
    fn a_client_reads_unsupported_version_as_api_versions_0() {
        let mut out = BytesMut::new();
        encode_newer_api_versions(&mut out, 3).unwrap();
        let frame = out.freeze().slice(LENGTH_BYTES..);
        let (id, response) = decode_response::<ApiVersionsRequest>(frame, 4).unwrap();
        assert_eq!(
            (id, response.error_code, response.api_keys.len()),
            (3, 35, 1)
        );
    }

    #[test]
    fn a_response_that_cannot_be_encoded_leaves_no_bytes() {
        let name = StrBytes::from("x".repeat(40_000));
        let topic = TopicProduceResponse::default().with_name(name.into());
        let response = ProduceResponse::default().with_responses(vec![topic]);
        let mut out = BytesMut::from("earlier");
        assert!(encode_response(&mut out, 1, 3, &response).is_err());
        assert_eq!(out, "earlier");
    }

    #[test]
    fn a_newer_consumer_payload_is_read_as_ours() {
        let sent = ConsumerProtocolSubscription::default().with_topics(vec!["t".into()]);
        let ours = encode_consumer_payload(3, &sent).unwrap();
        let newer = [&[0, 9], &ours[2..], b"more"].concat();
        assert_eq!(decode_consumer_payload(newer.into()), Ok((3, sent)));
        for hostile in [&b"\xff\xff\0\0\0\0"[..], b"\0\0\x7f\xff\xff\xff", b"\0"] {
            assert!(
                decode_consumer_payload::<ConsumerProtocolSubscription>(hostile.into()).is_err()
            );
        }
    }
}
