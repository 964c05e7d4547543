//! Every message type at every version, and random messages of each, for the tests and the fuzzer.

use std::any::type_name;

use bytes::{BufMut, Bytes, BytesMut};
use fastrand::Rng;
use kafka_protocol::messages::*;
use kafka_protocol::protocol::{Encodable, Request};

use super::{FieldSchema, FieldType, FrameError, Guarded, check};
use crate::protocol::fields::put_varint;
use crate::protocol::versions::SERVED;

/// Decodes without the guard. Returns the bytes left over, and the message encoded again.
type RoundTrip = fn(Bytes, i16) -> Option<(usize, Vec<u8>)>;

/// One message type at one version.
pub struct Case {
    pub name: &'static str,
    pub fields: &'static [FieldSchema],
    pub version: i16,
    pub flexible: bool,
    pub check: fn(&[u8], i16, bool) -> Result<usize, FrameError>,
    pub round_trip: RoundTrip,
    /// Decodes without the guard, and returns the bytes left over.
    pub decode: fn(Bytes, i16) -> Option<usize>,
}

fn cases_of<M: Guarded + Encodable>(flexible: fn(i16) -> bool) -> impl Iterator<Item = Case> {
    (M::VERSIONS.min..=M::VERSIONS.max).map(move |version| Case {
        name: type_name::<M>(),
        fields: M::FIELDS,
        version,
        flexible: flexible(version),
        check: check::<M>,
        round_trip: |mut bytes, version| {
            let mut out = Vec::new();
            M::decode(&mut bytes, version)
                .ok()?
                .encode(&mut out, version)
                .ok()?;
            Some((bytes.len(), out))
        },
        decode: |mut bytes, version| M::decode(&mut bytes, version).ok().map(|_| bytes.len()),
    })
}

fn add_api<R>(cases: &mut Vec<Case>)
where
    R: Request<Response: Guarded> + Guarded,
{
    if let Some(row) = SERVED.iter().find(|row| row.api as i16 == R::KEY) {
        assert_eq!(
            (row.min, row.max),
            (R::VERSIONS.min, R::VERSIONS.max),
            "{row:?}"
        );
    }
    let flexible = |version| R::header_version(version) >= 2;
    cases.extend(cases_of::<R>(flexible).chain(cases_of::<R::Response>(flexible)));
}

pub fn cases() -> Vec<Case> {
    let mut cases = Vec::new();
    macro_rules! add {
        ($($request:ty)*) => {
            $(add_api::<$request>(&mut cases);)*
            let keys = [$(<$request>::KEY),*];
            assert!(SERVED.iter().all(|row| keys.contains(&(row.api as i16))));
        };
    }
    add! {
        ProduceRequest FetchRequest ListOffsetsRequest MetadataRequest OffsetCommitRequest
        OffsetFetchRequest FindCoordinatorRequest JoinGroupRequest HeartbeatRequest
        LeaveGroupRequest SyncGroupRequest DescribeGroupsRequest ListGroupsRequest
        ApiVersionsRequest CreateTopicsRequest DeleteTopicsRequest DeleteRecordsRequest
        AddPartitionsToTxnRequest AddOffsetsToTxnRequest EndTxnRequest DescribeTransactionsRequest
        ListTransactionsRequest DescribeClientQuotasRequest AlterClientQuotasRequest SaslHandshakeRequest SaslAuthenticateRequest
        CreateAclsRequest DeleteAclsRequest
        DescribeUserScramCredentialsRequest AlterUserScramCredentialsRequest
        InitProducerIdRequest OffsetForLeaderEpochRequest DescribeAclsRequest
        DescribeConfigsRequest AlterConfigsRequest DescribeLogDirsRequest CreatePartitionsRequest
        DeleteGroupsRequest IncrementalAlterConfigsRequest ListPartitionReassignmentsRequest
        OffsetDeleteRequest DescribeClusterRequest DescribeQuorumRequest
        DescribeTopicPartitionsRequest ElectLeadersRequest AlterPartitionReassignmentsRequest
        UnregisterBrokerRequest WriteTxnMarkersRequest DescribeProducersRequest
        TxnOffsetCommitRequest ConsumerGroupHeartbeatRequest ConsumerGroupDescribeRequest
        UpdateFeaturesRequest ListConfigResourcesRequest AddRaftVoterRequest RemoveRaftVoterRequest
        AlterReplicaLogDirsRequest EnvelopeRequest ShareGroupHeartbeatRequest
        ShareGroupDescribeRequest ShareFetchRequest ShareAcknowledgeRequest
        DescribeShareGroupOffsetsRequest AlterShareGroupOffsetsRequest DeleteShareGroupOffsetsRequest
    }
    cases.extend(cases_of::<ConsumerProtocolSubscription>(|_| false));
    cases.extend(cases_of::<ConsumerProtocolAssignment>(|_| false));
    cases
}

/// Writes random messages from the schemas alone.
pub struct Generator {
    pub rng: Rng,
    pub version: i16,
    pub flexible: bool,
    pub unknown_tags: bool,
}

impl Generator {
    pub fn message(case: &Case, seed: u64) -> Bytes {
        let mut generator = Self {
            rng: Rng::with_seed(seed),
            version: case.version,
            flexible: case.flexible,
            unknown_tags: true,
        };
        let mut out = BytesMut::new();
        generator.structure(case.fields, &mut out);
        out.freeze()
    }

    pub fn structure(&mut self, fields: &[FieldSchema], out: &mut BytesMut) {
        let mut tagged = Vec::new();
        for field in fields {
            match field.tag {
                _ if !field.is_in(self.version) => {}
                None => self.value(&field.kind, out, 0),
                Some(_) if self.rng.bool() => {}
                Some(tag) => {
                    // An empty value may be the default, which the encoder would leave out.
                    let mut value = BytesMut::new();
                    self.value(&field.kind, &mut value, 1);
                    tagged.push((tag, value));
                }
            }
        }
        if !self.flexible {
            return;
        }
        if self.unknown_tags && self.rng.bool() {
            // Just above the known tags, to catch one that the decoder knows and the schema lacks.
            let first_unknown = fields
                .iter()
                .filter_map(|f| f.tag)
                .max()
                .map_or(0, |t| t + 1);
            tagged.push((first_unknown + self.rng.u32(..3), BytesMut::from("\x7f?")));
        }
        put_varint(out, tagged.len());
        for (tag, value) in tagged {
            put_varint(out, tag as usize);
            put_varint(out, value.len());
            out.put(value);
        }
    }

    fn value(&mut self, kind: &FieldType, out: &mut BytesMut, min_length: usize) {
        match kind {
            FieldType::Bool => out.put_u8(self.rng.u8(min_length as u8..2)),
            FieldType::Fixed(bytes) => out.extend((0..*bytes).map(|_| self.rng.u8(..))),
            FieldType::String | FieldType::Bytes => {
                let length = [min_length, 1, 5, 9, 130][self.rng.usize(..5)];
                self.length(length, matches!(kind, FieldType::String), out);
                out.extend((0..length).map(|_| self.rng.alphanumeric() as u8));
            }
            FieldType::Array(element, _) => {
                let count = self.rng.usize(min_length..4);
                self.length(count, false, out);
                (0..count).for_each(|_| self.value(element, out, 0));
            }
            FieldType::Struct(fields) => self.structure(fields, out),
            FieldType::Nullable(_) if self.rng.bool() => out.put_i8(-1),
            FieldType::Nullable(inner) => {
                out.put_i8(1);
                self.value(inner, out, 0);
            }
        }
    }

    fn length(&self, length: usize, short: bool, out: &mut BytesMut) {
        match (self.flexible, short) {
            (true, _) => put_varint(out, length + 1),
            (false, true) => out.put_i16(length as i16),
            (false, false) => out.put_i32(length as i32),
        }
    }
}
