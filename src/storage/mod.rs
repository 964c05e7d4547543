//! Partition logs in Kafka's file format.
