//! The frame guard: bounds the memory that decoding a message can allocate, before it is decoded.
//!
//! `kafka-protocol` checks each count against the bytes left, but one byte on the wire can still
//! allocate a structure of over 200 bytes. So the guard scans the message by its schema, without
//! allocating, and computes an upper bound on the decoded size. It rejects a message whose bound is
//! out of proportion to its length, and a request's bound is charged to the broker's memory budget.
//!
//! A new API needs its schemas in `requests.rs` and `responses.rs`, and an entry in `samples.rs`.

mod requests;
mod responses;
#[cfg(any(test, feature = "unstable-internals"))]
pub(super) mod samples;
mod schema;
#[cfg(test)]
mod tests;

use bytes::Bytes;
use kafka_protocol::protocol::{Decodable, Message};

use super::frame_error::FrameError;
use schema::FieldType;
pub use schema::{FieldSchema, MessageKind};

/// The decoded message may allocate this much, plus `BUDGET_PER_BYTE` for each byte on the wire.
const BUDGET_FLOOR_BYTES: usize = 1 << 20;
const BUDGET_PER_BYTE: usize = 16;
const REQUEST_BUDGET_CEILING_BYTES: usize = 64 << 20;
/// The minimum charge for an array element: even a bare partition index needs a structure in the response.
const REQUEST_ELEMENT_MIN_BYTES: usize = 64;
/// An unknown tagged field can cost a whole node of a B-tree.
const UNKNOWN_TAG_BYTES: usize = 512;
/// A name is hashed, copied or stored once for each element listed under it. Past this length, which
/// no valid topic name reaches, each of those elements is charged for it.
const FREE_NAME_BYTES: usize = 255;
const ERROR_CODE_BYTES: usize = size_of::<i16>();

/// A message whose schema the guard knows.
pub trait Guarded: Decodable + Message {
    const KIND: MessageKind;
    const FIELDS: &'static [FieldSchema];
}

/// Decodes one message from the front of `bytes`. As in Kafka, trailing bytes are ignored.
pub(super) fn decode<M: Guarded>(
    bytes: &mut Bytes,
    version: i16,
    flexible: bool,
) -> Result<M, FrameError> {
    decode_within(bytes, version, flexible, usize::MAX).map(|(message, _)| message)
}

/// Also rejects a message whose decoded size could exceed `max_bytes`, and returns the bound on that size.
pub(super) fn decode_within<M: Guarded>(
    bytes: &mut Bytes,
    version: i16,
    flexible: bool,
    max_bytes: usize,
) -> Result<(M, usize), FrameError> {
    let (_, decoded_bytes) = measure::<M>(bytes, version, flexible)?;
    if decoded_bytes > max_bytes {
        return Err(FrameError::TooManyElements);
    }
    match M::decode(bytes, version) {
        Ok(message) => Ok((message, decoded_bytes)),
        Err(error) => Err(FrameError::Undecodable(error.to_string())),
    }
}

#[cfg(any(test, feature = "unstable-internals"))]
fn check<M: Guarded>(bytes: &[u8], version: i16, flexible: bool) -> Result<usize, FrameError> {
    measure::<M>(bytes, version, flexible).map(|(length, _)| length)
}

/// Returns the length of the message at the front of `bytes`, and an upper bound on its decoded size.
pub(super) fn measure<M: Guarded>(
    bytes: &[u8],
    version: i16,
    flexible: bool,
) -> Result<(usize, usize), FrameError> {
    if !(M::VERSIONS.min..=M::VERSIONS.max).contains(&version) {
        return Err(FrameError::Malformed("version"));
    }
    let budget_bytes = BUDGET_FLOOR_BYTES + BUDGET_PER_BYTE * bytes.len();
    let (budget_bytes, element_min_bytes) = match M::KIND {
        MessageKind::Response => (budget_bytes, 1),
        MessageKind::Request | MessageKind::Payload => (
            budget_bytes.min(REQUEST_BUDGET_CEILING_BYTES),
            REQUEST_ELEMENT_MIN_BYTES,
        ),
    };
    let mut scanner = Scanner {
        budget_bytes,
        element_min_bytes,
        charges_names: !matches!(M::KIND, MessageKind::Response),
        ..Scanner::unlimited(bytes, version, flexible)
    };
    match scanner.structure(M::FIELDS) {
        Ok(()) => Ok((
            bytes.len() - scanner.rest.len(),
            budget_bytes - scanner.budget_bytes,
        )),
        Err(ScanError::Malformed(field)) => {
            Err(FrameError::Malformed(field.unwrap_or("tagged fields")))
        }
        Err(ScanError::OverBudget) => Err(FrameError::TooManyElements),
    }
}

/// The first non-zero error code in an encoded response, or 0. Error codes are recognised by their
/// field names, so that no API needs code of its own for the error metrics.
pub(super) fn first_error_code<M: Guarded>(bytes: &[u8], version: i16, flexible: bool) -> i16 {
    let mut scanner = Scanner {
        error_code: Some(0),
        ..Scanner::unlimited(bytes, version, flexible)
    };
    let _ = scanner.structure(M::FIELDS);
    scanner.error_code.unwrap_or_default()
}

/// Skips a header's tagged fields. Kafka defines none.
pub(super) fn skip_tagged_fields(bytes: &mut &[u8]) -> Option<()> {
    for _ in 0..varint(bytes)? {
        varint(bytes)?;
        let size = varint(bytes)?;
        bytes.split_off(..size as usize)?;
    }
    Some(())
}

fn varint(bytes: &mut &[u8]) -> Option<u32> {
    let mut value = 0u64;
    for shift in [0, 7, 14, 21, 28] {
        let byte = *bytes.split_off_first()?;
        value |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return value.try_into().ok();
        }
    }
    None
}

enum ScanError {
    /// Holds the innermost field's name, once that is known.
    Malformed(Option<&'static str>),
    OverBudget,
}

const MALFORMED: ScanError = ScanError::Malformed(None);

struct Scanner<'a> {
    rest: &'a [u8],
    version: i16,
    flexible: bool,
    budget_bytes: usize,
    element_min_bytes: usize,
    /// Whether array elements are charged for long names: see [`FREE_NAME_BYTES`].
    charges_names: bool,
    /// The total length of the long names read so far in the enclosing structures.
    name_bytes: usize,
    /// `None` unless error codes are being collected. Then the first non-zero one, or 0.
    error_code: Option<i16>,
}

impl<'a> Scanner<'a> {
    fn unlimited(rest: &'a [u8], version: i16, flexible: bool) -> Self {
        Self {
            rest,
            version,
            flexible,
            budget_bytes: usize::MAX,
            element_min_bytes: 1,
            charges_names: false,
            name_bytes: 0,
            error_code: None,
        }
    }

    fn structure(&mut self, fields: &[FieldSchema]) -> Result<(), ScanError> {
        for field in fields {
            match field.kind {
                _ if field.tag.is_some() || !field.is_in(self.version) => {}
                // Most fields are of this kind, and need no call.
                FieldType::Fixed(bytes)
                    if bytes != ERROR_CODE_BYTES && bytes <= self.rest.len() =>
                {
                    self.rest = &self.rest[bytes..];
                }
                _ => self.field(field)?,
            }
        }
        if !self.flexible {
            return Ok(());
        }
        for _ in 0..self.varint()? {
            let tag = self.varint()?;
            // The decoder would store this tag as a negative number. The encoder would then
            // include it in the count but omit it, which makes a malformed message.
            if tag > i32::MAX as u32 {
                return Err(MALFORMED);
            }
            let size = self.varint()? as usize;
            let Some(field) = fields.iter().find(|field| field.tag == Some(tag)) else {
                self.take(size)?;
                self.charge(UNKNOWN_TAG_BYTES)?;
                continue;
            };
            // The decoder ignores the size of a known tag. With a wrong size, the guard and the
            // decoder could disagree on where the next field starts.
            let before = self.rest.len();
            self.field(field)?;
            if !field.is_in(self.version) || before - self.rest.len() != size {
                return Err(ScanError::Malformed(Some(field.name)));
            }
        }
        Ok(())
    }

    fn field(&mut self, field: &FieldSchema) -> Result<(), ScanError> {
        if self.error_code == Some(0) && field.name.ends_with("error_code") {
            self.error_code = self.rest.first_chunk().copied().map(i16::from_be_bytes);
        }
        self.value(&field.kind).map_err(|stop| match stop {
            ScanError::Malformed(None) => ScanError::Malformed(Some(field.name)),
            named => named,
        })
    }

    fn value(&mut self, kind: &FieldType) -> Result<(), ScanError> {
        let skipped_bytes = match kind {
            FieldType::Bool => 1,
            FieldType::Fixed(bytes) => *bytes,
            FieldType::String => self.string_length()?,
            FieldType::Bytes => self.length(4)?,
            FieldType::Struct(fields) => return self.structure(fields),
            FieldType::Array(element, inline_bytes) => return self.array(element, *inline_bytes),
            FieldType::Nullable(inner) => match self.take(1)? {
                [1] => return self.value(inner),
                _ => 0,
            },
        };
        self.take(skipped_bytes).map(drop)
    }

    fn array(&mut self, element: &FieldType, inline_bytes: usize) -> Result<(), ScanError> {
        let count = self.length(4)?;
        if count > 0 {
            let each_bytes = inline_bytes.max(self.element_min_bytes) + self.name_bytes;
            self.charge(count * each_bytes)?;
        }
        let name_bytes = self.name_bytes;
        (0..count).try_for_each(|_| {
            self.value(element)?;
            self.name_bytes = name_bytes;
            Ok(())
        })
    }

    fn string_length(&mut self) -> Result<usize, ScanError> {
        let length = self.length(2)?;
        // Kafka's limit, although a varint length could be larger. The decoder has no limit.
        if length > i16::MAX as usize {
            return Err(MALFORMED);
        }
        if self.charges_names && length > FREE_NAME_BYTES {
            self.name_bytes += length;
        }
        Ok(length)
    }

    /// A length or count, with null as 0. Before flexible versions it takes `classic_bytes`.
    fn length(&mut self, classic_bytes: usize) -> Result<usize, ScanError> {
        let length = if self.flexible {
            i64::from(self.varint()?) - 1
        } else {
            match *self.take(classic_bytes)? {
                [a, b] => i16::from_be_bytes([a, b]).into(),
                [a, b, c, d] => i32::from_be_bytes([a, b, c, d]).into(),
                _ => return Err(MALFORMED),
            }
        };
        if !(-1..=self.rest.len() as i64).contains(&length) {
            return Err(MALFORMED);
        }
        Ok(length.max(0) as usize)
    }

    fn varint(&mut self) -> Result<u32, ScanError> {
        varint(&mut self.rest).ok_or(MALFORMED)
    }

    fn take(&mut self, count: usize) -> Result<&'a [u8], ScanError> {
        self.rest.split_off(..count).ok_or(MALFORMED)
    }

    fn charge(&mut self, bytes: usize) -> Result<(), ScanError> {
        self.budget_bytes = self
            .budget_bytes
            .checked_sub(bytes)
            .ok_or(ScanError::OverBudget)?;
        Ok(())
    }
}
