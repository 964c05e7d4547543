//! KRaft's control records. The key is a version and a type. The value starts with a version, and
//! ends with a count of tagged fields.

use bytes::{BufMut, Bytes, BytesMut};

use super::decode::text;
use super::encode::put_text;
use crate::metadata::record::Id;
use crate::protocol::fields::{FieldReader, FormatError, put_varint};

pub(super) const SNAPSHOT_HEADER: i16 = 3;
pub(super) const SNAPSHOT_FOOTER: i16 = 4;
pub(super) const KRAFT_VERSION: i16 = 5;
pub(super) const VOTERS: i16 = 6;

/// The `kraft.version` of a dynamic quorum.
const DYNAMIC: i16 = 1;

/// A voter of a dynamic quorum.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KraftVoter {
    pub node: i32,
    /// The `directory.id` of its metadata directory.
    pub directory: Id,
    /// Each controller listener's name, host and port.
    pub endpoints: Vec<(String, String, u16)>,
}

pub(super) fn type_of(key: &[u8]) -> Result<i16, FormatError> {
    let mut key = FieldReader::new(key);
    key.i16().and_then(|_version| key.i16())
}

pub(super) fn key(control_type: i16) -> [u8; 4] {
    i32::from(control_type).to_be_bytes()
}

pub(super) fn read_voters(value: &[u8]) -> Result<Vec<KraftVoter>, FormatError> {
    let (mut fields, _) = FieldReader::versioned(value, 0)?;
    fields.array(|fields| {
        let (node, directory) = (fields.i32()?, fields.fixed()?);
        let endpoints = fields.array(|fields| {
            let endpoint = (text(fields)?, text(fields)?, fields.i16()?.cast_unsigned());
            fields.tagged_field().map(|_| endpoint)
        })?;
        let _supported_kraft_versions = (fields.fixed::<4>()?, fields.tagged_field()?);
        fields.tagged_field()?;
        Ok(KraftVoter {
            node,
            directory,
            endpoints,
        })
    })
}

/// The values of the records in the first batch of a dynamic quorum's snapshot, by type.
pub(super) fn header_records(voters: &[KraftVoter]) -> Result<[(i16, Bytes); 3], FormatError> {
    let mut listed = BytesMut::new();
    put_varint(&mut listed, voters.len() + 1);
    for voter in voters {
        listed.put_i32(voter.node);
        listed.put_slice(&voter.directory);
        put_varint(&mut listed, voter.endpoints.len() + 1);
        for (name, host, port) in &voter.endpoints {
            put_text(&mut listed, name)?;
            put_text(&mut listed, host)?;
            listed.put_u16(*port);
            listed.put_u8(0);
        }
        // The range of `kraft.version` that it supports, and no tagged field in that or in the voter.
        listed.put_i16(0);
        listed.put_i16(DYNAMIC);
        listed.put_slice(&[0, 0]);
    }
    let last_timestamp_ms = 0_i64;
    Ok([
        (SNAPSHOT_HEADER, value(&last_timestamp_ms.to_be_bytes())),
        (KRAFT_VERSION, value(&DYNAMIC.to_be_bytes())),
        (VOTERS, value(&listed)),
    ])
}

/// A value of version 0 with these fields.
pub(super) fn value(fields: &[u8]) -> Bytes {
    [&[0, 0], fields, &[0]].concat().into()
}
