//! A Kafka client for ordinary programs.
