//! Kafka's broker and topic settings. No I/O.
