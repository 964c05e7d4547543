//! The notation of the guard's tables.
//!
//! A field is `name: type`, then `= versions` unless it is in all of them. `name(3)` is a tagged
//! field. A type is a scalar, `[scalar]`, a structure `{..}`, an array of them `[{..}]`, or a nullable
//! one `({..})`.

/// Who sent a message, which decides its header and its limits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Request,
    Response,
    /// Carried as bytes inside a group request or response.
    Payload,
}

#[derive(Debug)]
pub struct Field {
    pub(super) name: &'static str,
    pub(super) kind: Kind,
    pub(super) tag: Option<u32>,
    /// One bit for each version that has the field.
    pub(super) versions: u32,
}

impl Field {
    pub(super) fn is_in(&self, version: i16) -> bool {
        self.versions >> version & 1 != 0
    }
}

#[derive(Debug)]
pub(super) enum Kind {
    Bool,
    /// A number or a UUID of this many bytes.
    Fixed(usize),
    String,
    Bytes,
    Array(&'static Kind),
    Struct(&'static [Field]),
    Nullable(&'static Kind),
}

impl Kind {
    /// At least the size of the decoded value, without what it points to.
    pub(super) fn inline_bytes(&self) -> usize {
        // Every structure has a map of unknown tags. It may also have padding, and an id that
        // only a later version uses.
        const STRUCT_OVERHEAD_BYTES: usize = 48;
        match self {
            Self::Bool => 1,
            Self::Fixed(bytes) => *bytes,
            Self::String | Self::Bytes => size_of::<bytes::Bytes>(),
            Self::Array(_) => size_of::<Vec<u8>>(),
            Self::Nullable(inner) => inner.inline_bytes(),
            Self::Struct(fields) => fields
                .iter()
                .fold(STRUCT_OVERHEAD_BYTES, |sum, f| sum + f.kind.inline_bytes()),
        }
    }
}

macro_rules! shapes {
    (for $role:ident; $($message:ident { $($fields:tt)* })*) => {
        $(impl super::Guarded for $message {
            const ROLE: super::Role = super::Role::$role;
            const FIELDS: &'static [super::Field] = shapes!(@fields $($fields)*);
        })*
    };
    (@fields $($name:ident $(($tag:literal))?: $kind:tt $(= $versions:pat)?),* $(,)?) => {
        &[$(super::Field {
            name: stringify!($name),
            kind: shapes!(@kind $kind),
            tag: shapes!(@tag $($tag)?),
            versions: shapes!(@versions $($versions)?),
        }),*]
    };
    (@tag) => { None };
    (@tag $tag:literal) => { Some($tag) };
    (@versions) => { u32::MAX };
    (@versions $versions:pat) => {{
        let (mut bits, mut version) = (0, 0);
        while version < u32::BITS {
            bits |= (matches!(version, $versions) as u32) << version;
            version += 1;
        }
        bits
    }};
    (@kind bool) => { super::Kind::Bool };
    (@kind i8) => { super::Kind::Fixed(1) };
    (@kind i16) => { super::Kind::Fixed(2) };
    (@kind u16) => { super::Kind::Fixed(2) };
    (@kind i32) => { super::Kind::Fixed(4) };
    (@kind i64) => { super::Kind::Fixed(8) };
    (@kind f64) => { super::Kind::Fixed(8) };
    (@kind uuid) => { super::Kind::Fixed(16) };
    (@kind string) => { super::Kind::String };
    (@kind bytes) => { super::Kind::Bytes };
    (@kind [$element:tt]) => { super::Kind::Array(&shapes!(@kind $element)) };
    (@kind ($inner:tt)) => { super::Kind::Nullable(&shapes!(@kind $inner)) };
    (@kind { $($fields:tt)* }) => { super::Kind::Struct(shapes!(@fields $($fields)*)) };
}

pub(super) use shapes;
