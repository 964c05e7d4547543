"""bench/operations: each thing that users call, timed beside Apache Kafka."""
