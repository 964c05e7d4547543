//! The `schemas!` macro, in which the guard's message schemas are written.
//!
//! A field is `name: type`, then `= versions` unless it is in all of them. `name(3)` is a tagged
//! field. A type is a scalar, `[scalar]`, a structure `{..}`, an array of them `[{..}]`, or a nullable
//! one `({..})`.

/// Decides which limits apply to a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MessageKind {
    Request,
    Response,
    /// Carried as bytes inside a group request or response.
    Payload,
}

#[derive(Debug)]
pub struct FieldSchema {
    pub(super) name: &'static str,
    pub(super) kind: FieldType,
    pub(super) tag: Option<u32>,
    /// One bit for each version that has the field.
    pub(super) versions: u32,
}

impl FieldSchema {
    pub(super) fn is_in(&self, version: i16) -> bool {
        self.versions >> version & 1 != 0
    }
}

#[derive(Debug)]
pub(super) enum FieldType {
    Bool,
    /// A number or a UUID of this many bytes.
    Fixed(usize),
    String,
    Bytes,
    /// With the element's [`FieldType::inline_bytes`].
    Array(&'static FieldType, usize),
    Struct(&'static [FieldSchema]),
    Nullable(&'static FieldType),
}

impl FieldType {
    /// An upper bound on the size of the decoded value, without its heap allocations.
    pub(super) const fn inline_bytes(&self) -> usize {
        // Every structure has a map of unknown tags. It may also have padding, and an id that
        // only a later version uses.
        const STRUCT_OVERHEAD_BYTES: usize = 48;
        match self {
            Self::Bool => 1,
            Self::Fixed(bytes) => *bytes,
            Self::String | Self::Bytes => size_of::<bytes::Bytes>(),
            Self::Array(..) => size_of::<Vec<u8>>(),
            Self::Nullable(inner) => inner.inline_bytes(),
            Self::Struct([]) => STRUCT_OVERHEAD_BYTES,
            Self::Struct([first, rest @ ..]) => {
                first.kind.inline_bytes() + Self::Struct(rest).inline_bytes()
            }
        }
    }

    pub(super) const fn array_of(element: &'static Self) -> Self {
        Self::Array(element, element.inline_bytes())
    }
}

macro_rules! schemas {
    (for $role:ident; $($message:ident { $($fields:tt)* })*) => {
        $(impl super::Guarded for $message {
            const KIND: super::MessageKind = super::MessageKind::$role;
            const FIELDS: &'static [super::FieldSchema] = schemas!(@fields $($fields)*);
        })*
    };
    (@fields $($name:ident $(($tag:literal))?: $kind:tt $(= $versions:pat)?),* $(,)?) => {
        &[$(super::FieldSchema {
            name: stringify!($name),
            kind: schemas!(@kind $kind),
            tag: schemas!(@tag $($tag)?),
            versions: schemas!(@versions $($versions)?),
        }),*]
    };
    (@tag) => { None };
    (@tag $tag:literal) => { Some($tag) };
    (@versions) => { u32::MAX };
    (@versions $versions:pat) => { const {
        let (mut bits, mut version) = (0, 0);
        while version < u32::BITS {
            bits |= (matches!(version, $versions) as u32) << version;
            version += 1;
        }
        bits
    } };
    (@kind bool) => { super::FieldType::Bool };
    (@kind i8) => { super::FieldType::Fixed(1) };
    (@kind i16) => { super::FieldType::Fixed(2) };
    (@kind u16) => { super::FieldType::Fixed(2) };
    (@kind i32) => { super::FieldType::Fixed(4) };
    (@kind i64) => { super::FieldType::Fixed(8) };
    (@kind f64) => { super::FieldType::Fixed(8) };
    (@kind uuid) => { super::FieldType::Fixed(16) };
    (@kind string) => { super::FieldType::String };
    (@kind bytes) => { super::FieldType::Bytes };
    (@kind [$element:tt]) => { const { super::FieldType::array_of(&schemas!(@kind $element)) } };
    (@kind ($inner:tt)) => { super::FieldType::Nullable(&schemas!(@kind $inner)) };
    (@kind { $($fields:tt)* }) => { super::FieldType::Struct(schemas!(@fields $($fields)*)) };
}

pub(super) use schemas;
