//! Produce without `kafka-protocol`'s structures, which cost several allocations for each request and
//! hundreds of bytes for each partition: the request, and a response with no error in it.

use std::ops::Range;

use bytes::{BufMut, Bytes, BytesMut};
use kafka_protocol::messages::{ProduceRequest, ProduceResponse};
use kafka_protocol::protocol::StrBytes;
use smallvec::SmallVec;
use uuid::Uuid;

use super::{
    FrameError, RawRequest, encode_frame, is_flexible, put_length, put_response_header,
    put_topic_name,
};
use crate::protocol::fields::{FieldReader, FormatError};
use crate::protocol::{TopicId, TopicRef, guard};

const FIRST_VERSION_WITH_LOG_START: i16 = 5;
const FIRST_VERSION_WITH_RECORD_ERRORS: i16 = 8;
const FIRST_VERSION_WITH_IDS: i16 = 13;

/// A topic, and how many of the request's partitions belong to it.
pub type RequestTopic = (TopicRef, usize);

#[derive(Debug)]
pub struct ProduceBody {
    pub transactional_id: Option<StrBytes>,
    pub acks: i16,
    pub timeout_ms: i32,
    pub topics: SmallVec<[RequestTopic; 1]>,
    /// Each partition's index, and where its records are in the request's body. Null records are empty.
    pub partitions: SmallVec<[(i32, Range<usize>); 1]>,
}

impl ProduceBody {
    /// Has the limits of [`super::decode_body_within`], and gives the same bound on memory.
    pub fn decode(request: &RawRequest, max_bytes: usize) -> Result<(Self, usize), FrameError> {
        let (body, version) = (&request.body, request.version);
        let flexible = is_flexible::<ProduceRequest>(version);
        let (_, decoded_bytes) = guard::measure::<ProduceRequest>(body, version, flexible)?;
        if decoded_bytes > max_bytes {
            return Err(FrameError::TooManyElements);
        }
        match Self::read(body, version, flexible) {
            Ok(decoded) => Ok((decoded, decoded_bytes)),
            Err(error) => Err(FrameError::Undecodable(error.to_string())),
        }
    }

    fn read(body: &Bytes, version: i16, flexible: bool) -> Result<Self, FormatError> {
        let mut fields = match flexible {
            true => FieldReader::flexible(body),
            false => FieldReader::new(body),
        };
        let text = |bytes| StrBytes::from_utf8(body.slice_ref(bytes)).or(Err(FormatError::NotUtf8));
        let mut request = Self {
            transactional_id: fields.nullable_text()?.map(text).transpose()?,
            acks: fields.i16()?,
            timeout_ms: fields.i32()?,
            topics: SmallVec::new(),
            partitions: SmallVec::new(),
        };
        for _ in 0..fields.length()? {
            let topic = match version >= FIRST_VERSION_WITH_IDS {
                true => TopicRef::Id(TopicId(Uuid::from_bytes(fields.fixed()?))),
                false => TopicRef::Name(text(fields.nullable_text()?.ok_or(FormatError::Null)?)?),
            };
            let count = fields.length()?;
            request.topics.push((topic, count));
            request.partitions.reserve(count);
            for _ in 0..count {
                let (index, records) = (fields.i32()?, fields.nullable_slice()?);
                let end = body.len() - fields.left_bytes();
                (request.partitions).push((index, end - records.unwrap_or_default().len()..end));
                fields.tagged_field()?;
            }
            fields.tagged_field()?;
        }
        Ok(request)
    }
}

/// The answer for a partition whose batch is stored.
#[derive(Clone, Copy)]
pub struct ProducedPartition {
    pub index: i32,
    pub base_offset: i64,
    pub log_append_time_ms: i64,
    pub log_start_offset: i64,
}

/// Appends a whole response frame. `partitions` are those of all `topics`, in order.
pub fn encode_produce_success(
    out: &mut BytesMut,
    correlation_id: i32,
    version: i16,
    throttle_time_ms: i32,
    topics: &[RequestTopic],
    mut partitions: impl Iterator<Item = ProducedPartition>,
) -> Result<(), FrameError> {
    let flexible = is_flexible::<ProduceRequest>(version);
    let no_tags = &[0][..usize::from(flexible)];
    // No record errors, a null message, and no tags.
    let partition_end: &[u8] = match version {
        _ if flexible => &[1, 0, 0],
        FIRST_VERSION_WITH_RECORD_ERRORS.. => &[0, 0, 0, 0, 0xff, 0xff],
        _ => &[],
    };
    encode_frame(out, |out| {
        put_response_header::<ProduceResponse>(out, correlation_id, version);
        put_length(out, topics.len(), flexible);
        for (topic, count) in topics {
            match topic {
                TopicRef::Id(id) => out.put_slice(id.0.as_bytes()),
                TopicRef::Name(name) => put_topic_name(out, name, flexible),
            }
            put_length(out, *count, flexible);
            for partition in partitions.by_ref().take(*count) {
                let mut fixed = [0; 22];
                fixed[..4].copy_from_slice(&partition.index.to_be_bytes());
                fixed[6..14].copy_from_slice(&partition.base_offset.to_be_bytes());
                fixed[14..].copy_from_slice(&partition.log_append_time_ms.to_be_bytes());
                out.extend_from_slice(&fixed);
                if version >= FIRST_VERSION_WITH_LOG_START {
                    out.extend_from_slice(&partition.log_start_offset.to_be_bytes());
                }
                out.extend_from_slice(partition_end);
            }
            out.extend_from_slice(no_tags);
        }
        out.put_i32(throttle_time_ms);
        out.extend_from_slice(no_tags);
        Ok(0)
    })
}

/// Panics unless [`ProduceBody`] and `kafka-protocol` read the same from a request's body.
#[cfg(any(test, feature = "unstable-internals"))]
pub(in crate::protocol) fn compare_decoders(body: Bytes, version: i16) {
    let request = RawRequest {
        api: kafka_protocol::messages::ApiKey::Produce,
        version,
        correlation_id: 0,
        client_id: StrBytes::default(),
        body,
    };
    let ours = ProduceBody::decode(&request, usize::MAX).map(|(it, _)| {
        let records = |(index, range)| (index, request.body.slice(range));
        let partitions = Vec::from_iter(it.partitions.into_iter().map(records));
        let head = (it.transactional_id, it.acks, it.timeout_ms);
        (head, it.topics.into_vec(), partitions)
    });
    let theirs = super::decode_body::<ProduceRequest>(&request).map(|it| {
        let (mut topics, mut partitions) = (Vec::new(), Vec::new());
        for data in it.topic_data {
            let by_id = version >= FIRST_VERSION_WITH_IDS;
            let topic = TopicRef::new(&data.name, data.topic_id, by_id);
            topics.push((topic, data.partition_data.len()));
            let listed = data.partition_data.into_iter();
            partitions.extend(listed.map(|it| (it.index, it.records.unwrap_or_default())));
        }
        let head = (it.transactional_id.map(|id| id.0), it.acks, it.timeout_ms);
        (head, topics, partitions)
    });
    assert_eq!(ours.ok(), theirs.ok(), "Produce v{version}");
}

#[cfg(test)]
mod tests {
    use kafka_protocol::messages::produce_response::{
        PartitionProduceResponse, TopicProduceResponse,
    };
    use kafka_protocol::protocol::Message;

    use super::*;
    use crate::protocol::frame::encode_response;
    use crate::protocol::guard::samples::{Generator, cases};

    #[test]
    fn good_and_damaged_requests_are_read_as_the_library_reads_them() {
        let cases = Vec::from_iter(
            cases()
                .into_iter()
                .filter(|it| it.name.ends_with("ProduceRequest")),
        );
        assert!(cases.len() > 10);
        for (case, seed) in cases
            .iter()
            .flat_map(|it| (0..300).map(move |seed| (it, seed)))
        {
            let mut body = Generator::message(case, seed).to_vec();
            compare_decoders(body.clone().into(), case.version);
            let mut rng = fastrand::Rng::with_seed(seed);
            let at = rng.usize(..body.len());
            body[at] = [0, 0xff, rng.u8(..)][rng.usize(..3)];
            compare_decoders(body.into(), case.version);
        }
    }

    #[test]
    fn a_success_has_the_bytes_that_the_library_gives_it() {
        for version in ProduceRequest::VERSIONS.min..=ProduceRequest::VERSIONS.max {
            let topics = [2, 0, 200].map(|count| {
                let (name, id) = (StrBytes::from("t".repeat(count)), Uuid::from_u128(9));
                let by_id = version >= FIRST_VERSION_WITH_IDS;
                (TopicRef::new(&name.into(), id, by_id), count)
            });
            let all = (0..).map(|index| ProducedPartition {
                index,
                base_offset: i64::from(index) << 33,
                log_append_time_ms: -1,
                log_start_offset: 7,
            });
            let mut answers = all.clone().map(|it| {
                PartitionProduceResponse::default()
                    .with_index(it.index)
                    .with_base_offset(it.base_offset)
                    .with_log_start_offset(it.log_start_offset)
            });
            let responses = topics.iter().map(|(topic, count)| {
                TopicProduceResponse::default()
                    .with_name(topic.to_wire().0)
                    .with_topic_id(topic.to_wire().1)
                    .with_partition_responses(answers.by_ref().take(*count).collect())
            });
            let response = ProduceResponse::default()
                .with_responses(responses.collect())
                .with_throttle_time_ms(5);
            let (mut ours, mut theirs) = (BytesMut::new(), BytesMut::new());
            encode_produce_success(&mut ours, 3, version, 5, &topics, all).unwrap();
            encode_response(&mut theirs, 3, version, &response).unwrap();
            assert_eq!(ours, theirs, "v{version}");
        }
    }
}
