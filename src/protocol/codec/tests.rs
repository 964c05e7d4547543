//! Tests of codecs.
