//! Readers and writers for the fields of messages and of the internal topics' records, in Kafka's two encodings:
//! classic, with fixed-size lengths, and flexible, with varints and tagged fields.

use bytes::{BufMut, Bytes, BytesMut};
use kafka_protocol::protocol::StrBytes;

/// A record's encoded key and value. No value means a tombstone.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EncodedRecord {
    pub key: Bytes,
    pub value: Option<Bytes>,
}

impl EncodedRecord {
    /// An upper bound on the record's size in a batch.
    pub fn bound_bytes(&self) -> usize {
        const FRAMING_BYTES: usize = 24;
        FRAMING_BYTES + self.key.len() + self.value.as_ref().map_or(0, Bytes::len)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum FormatError {
    #[error("a field runs past the end of the record")]
    Truncated,
    #[error("a string is not UTF-8")]
    NotUtf8,
    #[error("a required field is null")]
    Null,
    #[error("a field is too long for the record format")]
    TooLong,
    #[error("record type {0} is not known to this version")]
    UnknownType(i16),
    #[error("value version {0} is not known to this version")]
    UnknownVersion(i16),
    #[error("member state {0} is not known to this version")]
    UnknownState(u8),
}

pub fn put_string(out: &mut BytesMut, text: Option<&str>) -> Result<(), FormatError> {
    let length = text.map_or(Ok(-1), |text| i16::try_from(text.len()));
    out.put_i16(length.map_err(|_| FormatError::TooLong)?);
    out.put_slice(text.unwrap_or_default().as_bytes());
    Ok(())
}

pub fn put_length(out: &mut BytesMut, length: usize) -> Result<(), FormatError> {
    out.put_i32(i32::try_from(length).map_err(|_| FormatError::TooLong)?);
    Ok(())
}

pub fn put_varint(out: &mut BytesMut, mut value: usize) {
    while value >= 0x80 {
        out.put_u8(value as u8 | 0x80);
        value >>= 7;
    }
    out.put_u8(value as u8);
}

pub fn put_compact_bytes(out: &mut BytesMut, bytes: &[u8]) {
    put_varint(out, bytes.len() + 1);
    out.put_slice(bytes);
}

pub fn put_compact_string(out: &mut BytesMut, text: Option<&str>) -> Result<(), FormatError> {
    match text {
        None => out.put_u8(0),
        // Kafka's readers limit compact strings to 32,767 bytes too.
        Some(text) if text.len() > i16::MAX as usize => return Err(FormatError::TooLong),
        Some(text) => put_compact_bytes(out, text.as_bytes()),
    }
    Ok(())
}

/// Ends a flexible struct, with `field` as tag 0 if there is one.
pub fn put_tagged_field(out: &mut BytesMut, field: Option<&[u8]>) {
    out.put_u8(field.is_some().into());
    if let Some(field) = field {
        out.put_u8(0);
        put_varint(out, field.len());
        out.put_slice(field);
    }
}

/// Reads fields in either of Kafka's two encodings. Never allocates from a length alone.
pub struct FieldReader<'a> {
    rest: &'a [u8],
    flexible: bool,
}

impl<'a> FieldReader<'a> {
    pub fn new(rest: &'a [u8]) -> Self {
        Self {
            rest,
            flexible: false,
        }
    }

    pub fn flexible(rest: &'a [u8]) -> Self {
        Self {
            rest,
            flexible: true,
        }
    }

    /// Reads a value's version. The `newest` of each record type is its only flexible one.
    pub fn versioned(value: &'a [u8], newest: i16) -> Result<(Self, i16), FormatError> {
        let mut reader = Self::new(value);
        let version = reader.i16()?;
        if !(0..=newest).contains(&version) {
            return Err(FormatError::UnknownVersion(version));
        }
        reader.flexible = version == newest;
        Ok((reader, version))
    }

    fn take(&mut self, length: usize) -> Result<&'a [u8], FormatError> {
        self.rest.split_off(..length).ok_or(FormatError::Truncated)
    }

    pub fn left_bytes(&self) -> usize {
        self.rest.len()
    }

    pub fn fixed<const N: usize>(&mut self) -> Result<[u8; N], FormatError> {
        self.take(N)?.try_into().map_err(|_| FormatError::Truncated)
    }

    pub fn i16(&mut self) -> Result<i16, FormatError> {
        self.fixed().map(i16::from_be_bytes)
    }

    pub fn i32(&mut self) -> Result<i32, FormatError> {
        self.fixed().map(i32::from_be_bytes)
    }

    pub fn i64(&mut self) -> Result<i64, FormatError> {
        self.fixed().map(i64::from_be_bytes)
    }

    /// A timestamp in milliseconds, with -1 as `None`.
    pub fn time(&mut self) -> Result<Option<i64>, FormatError> {
        Ok(Some(self.i64()?).filter(|&ms| ms != -1))
    }

    pub fn varint(&mut self) -> Result<usize, FormatError> {
        let mut value = 0;
        for shift in (0..35).step_by(7) {
            let [byte] = self.fixed()?;
            value |= usize::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok(value);
            }
        }
        Err(FormatError::TooLong)
    }

    /// The length of an array or of bytes.
    pub fn length(&mut self) -> Result<usize, FormatError> {
        let length = match self.flexible {
            true => self.varint()?.checked_sub(1),
            false => usize::try_from(self.i32()?).ok(),
        };
        length.ok_or(FormatError::Null)
    }

    pub fn bytes(&mut self) -> Result<Bytes, FormatError> {
        let length = self.length()?;
        self.take(length).map(Bytes::copy_from_slice)
    }

    /// A nullable string's bytes, not copied.
    pub fn nullable_text(&mut self) -> Result<Option<&'a [u8]>, FormatError> {
        let length = match self.flexible {
            true => self.varint()?.checked_sub(1),
            false => usize::try_from(self.i16()?).ok(),
        };
        length.map(|length| self.take(length)).transpose()
    }

    /// Nullable bytes, not copied.
    pub fn nullable_slice(&mut self) -> Result<Option<&'a [u8]>, FormatError> {
        match self.length() {
            Err(FormatError::Null) => Ok(None),
            length => self.take(length?).map(Some),
        }
    }

    pub fn nullable_string(&mut self) -> Result<Option<StrBytes>, FormatError> {
        let text = self.nullable_text()?.map(str::from_utf8).transpose();
        Ok((text.map_err(|_| FormatError::NotUtf8)?).map(|text| text.to_owned().into()))
    }

    pub fn string(&mut self) -> Result<StrBytes, FormatError> {
        self.nullable_string()?.ok_or(FormatError::Null)
    }

    pub fn array<T>(
        &mut self,
        mut element: impl FnMut(&mut Self) -> Result<T, FormatError>,
    ) -> Result<Vec<T>, FormatError> {
        (0..self.length()?).map(|_| element(self)).collect()
    }

    /// Calls `visit` with each of a struct's tagged fields.
    pub fn tags(
        &mut self,
        mut visit: impl FnMut(usize, FieldReader<'a>) -> Result<(), FormatError>,
    ) -> Result<(), FormatError> {
        let count = if self.flexible { self.varint()? } else { 0 };
        for _ in 0..count {
            let (tag, length) = (self.varint()?, self.varint()?);
            let rest = self.take(length)?;
            visit(tag, Self { rest, ..*self })?;
        }
        Ok(())
    }

    /// Skips a struct's tagged fields, and returns the one with tag 0.
    pub fn tagged_field(&mut self) -> Result<Option<&'a [u8]>, FormatError> {
        let mut found = None;
        self.tags(|tag, field| {
            found = found.or((tag == 0).then_some(field.rest));
            Ok(())
        })?;
        Ok(found)
    }
}
