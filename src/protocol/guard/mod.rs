//! The frame guard, which every message passes before `kafka-protocol` decodes it.
//!
//! That crate reserves whatever an array's count claims, so four bytes could abort the process. The
//! guard walks a message's shape without allocating. It checks each length against the bytes left,
//! and the size of the decoded form against a budget that follows from the message's size.

#[cfg(feature = "unstable-internals")]
pub(crate) mod fuzz;
mod requests;
mod responses;
#[cfg(any(test, feature = "unstable-internals"))]
mod samples;
mod shape;
#[cfg(test)]
mod tests;

use bytes::Bytes;
use kafka_protocol::protocol::{Decodable, Message};

use super::frame::FrameError;
use shape::Kind;
pub use shape::{Field, Role};

/// The decoded form may take this much, plus a multiple of the message's size, up to a ceiling.
const BUDGET_FLOOR_BYTES: usize = 1 << 20;
const BUDGET_PER_BYTE: usize = 16;
const REQUEST_BUDGET_CEILING_BYTES: usize = 64 << 20;
/// Even a bare partition number in a request is answered with a whole structure.
const REQUEST_ELEMENT_MIN_BYTES: usize = 64;
/// An unknown tagged field can cost a whole node of a B-tree.
const UNKNOWN_TAG_BYTES: usize = 512;
/// A name is hashed, copied or stored once for each element listed under it. Past this length, which
/// no valid topic name reaches, each of those elements is charged for it.
const FREE_NAME_BYTES: usize = 255;

/// A message whose shape the guard knows.
pub trait Guarded: Decodable + Message {
    const ROLE: Role;
    const FIELDS: &'static [Field];
}

/// Decodes one message from the front of `bytes`. As in Kafka, what follows it is not looked at.
pub(super) fn decode<M: Guarded>(
    bytes: &mut Bytes,
    version: i16,
    flexible: bool,
) -> Result<M, FrameError> {
    decode_within(bytes, version, flexible, usize::MAX).map(|(message, _)| message)
}

/// Refuses a decoded form above `max_bytes` too, and also returns the most that it takes.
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

/// Returns the length of the message at the front of `bytes`, and the size of its decoded form.
fn measure<M: Guarded>(
    bytes: &[u8],
    version: i16,
    flexible: bool,
) -> Result<(usize, usize), FrameError> {
    if !(M::VERSIONS.min..=M::VERSIONS.max).contains(&version) {
        return Err(FrameError::Malformed("version"));
    }
    let budget_bytes = BUDGET_FLOOR_BYTES + BUDGET_PER_BYTE * bytes.len();
    let (budget_bytes, element_min_bytes) = match M::ROLE {
        Role::Response => (budget_bytes, 1),
        Role::Request | Role::Payload => (
            budget_bytes.min(REQUEST_BUDGET_CEILING_BYTES),
            REQUEST_ELEMENT_MIN_BYTES,
        ),
    };
    let mut walk = Walk {
        rest: bytes,
        version,
        flexible,
        budget_bytes,
        element_min_bytes,
        names_repeat: !matches!(M::ROLE, Role::Response),
        name_bytes: 0,
        error_code: None,
    };
    match walk.structure(M::FIELDS) {
        Ok(()) => Ok((
            bytes.len() - walk.rest.len(),
            budget_bytes - walk.budget_bytes,
        )),
        Err(Stop::Malformed(field)) => Err(FrameError::Malformed(field.unwrap_or("tagged fields"))),
        Err(Stop::OverBudget) => Err(FrameError::TooManyElements),
    }
}

/// Finds it by the fields' names, so that no API needs code of its own for this. 0 if there is none.
pub(super) fn first_error_code<M: Guarded>(bytes: &[u8], version: i16, flexible: bool) -> i16 {
    let mut walk = Walk {
        rest: bytes,
        version,
        flexible,
        budget_bytes: usize::MAX,
        element_min_bytes: 0,
        names_repeat: false,
        name_bytes: 0,
        error_code: Some(0),
    };
    let _ = walk.structure(M::FIELDS);
    walk.error_code.unwrap_or_default()
}

/// Passes a header's tagged fields, none of which means anything to us.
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

enum Stop {
    /// Holds the innermost field's name, once that is known.
    Malformed(Option<&'static str>),
    OverBudget,
}

const MALFORMED: Stop = Stop::Malformed(None);

struct Walk<'a> {
    rest: &'a [u8],
    version: i16,
    flexible: bool,
    budget_bytes: usize,
    element_min_bytes: usize,
    names_repeat: bool,
    /// The long strings so far in the structures around this place.
    name_bytes: usize,
    /// If it is looked for, the first that is not 0.
    error_code: Option<i16>,
}

impl<'a> Walk<'a> {
    fn structure(&mut self, fields: &[Field]) -> Result<(), Stop> {
        for field in fields {
            if field.tag.is_none() && field.is_in(self.version) {
                self.field(field)?;
            }
        }
        if !self.flexible {
            return Ok(());
        }
        for _ in 0..self.varint()? {
            let tag = self.varint()?;
            // The decoder would make it negative, and the encoder then count it and leave it out.
            if tag > i32::MAX as u32 {
                return Err(MALFORMED);
            }
            let size = self.varint()? as usize;
            let Some(field) = fields.iter().find(|field| field.tag == Some(tag)) else {
                self.take(size)?;
                self.spend(UNKNOWN_TAG_BYTES)?;
                continue;
            };
            // The decoder ignores the size of a tag that it knows. Were the size allowed to be
            // wrong, the decoder would go on from a place that the guard never saw.
            let before = self.rest.len();
            self.field(field)?;
            if !field.is_in(self.version) || before - self.rest.len() != size {
                return Err(Stop::Malformed(Some(field.name)));
            }
        }
        Ok(())
    }

    fn field(&mut self, field: &Field) -> Result<(), Stop> {
        if self.error_code == Some(0) && field.name.ends_with("error_code") {
            self.error_code = self.rest.first_chunk().copied().map(i16::from_be_bytes);
        }
        self.value(&field.kind).map_err(|stop| match stop {
            Stop::Malformed(None) => Stop::Malformed(Some(field.name)),
            named => named,
        })
    }

    fn value(&mut self, kind: &Kind) -> Result<(), Stop> {
        let skipped_bytes = match kind {
            Kind::Bool => 1,
            Kind::Fixed(bytes) => *bytes,
            Kind::String => self.string_length()?,
            Kind::Bytes => self.length(4)?,
            Kind::Struct(fields) => return self.structure(fields),
            Kind::Array(element) => return self.array(element),
            Kind::Nullable(inner) => match self.take(1)? {
                [1] => return self.value(inner),
                _ => 0,
            },
        };
        self.take(skipped_bytes).map(drop)
    }

    fn array(&mut self, element: &Kind) -> Result<(), Stop> {
        let count = self.length(4)?;
        if count > 0 {
            let each_bytes = element.inline_bytes().max(self.element_min_bytes) + self.name_bytes;
            self.spend(count * each_bytes)?;
        }
        let name_bytes = self.name_bytes;
        (0..count).try_for_each(|_| {
            self.value(element)?;
            self.name_bytes = name_bytes;
            Ok(())
        })
    }

    fn string_length(&mut self) -> Result<usize, Stop> {
        let length = self.length(2)?;
        // As in Kafka, though the flexible form could say more.
        if length > i16::MAX as usize {
            return Err(MALFORMED);
        }
        if self.names_repeat && length > FREE_NAME_BYTES {
            self.name_bytes += length;
        }
        Ok(length)
    }

    /// A length or count, with null as 0. Before flexible versions it takes `classic_bytes`.
    fn length(&mut self, classic_bytes: usize) -> Result<usize, Stop> {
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

    fn varint(&mut self) -> Result<u32, Stop> {
        varint(&mut self.rest).ok_or(MALFORMED)
    }

    fn take(&mut self, count: usize) -> Result<&'a [u8], Stop> {
        self.rest.split_off(..count).ok_or(MALFORMED)
    }

    fn spend(&mut self, bytes: usize) -> Result<(), Stop> {
        self.budget_bytes = self
            .budget_bytes
            .checked_sub(bytes)
            .ok_or(Stop::OverBudget)?;
        Ok(())
    }
}
