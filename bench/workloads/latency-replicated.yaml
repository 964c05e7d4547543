# `latency` on three brokers, at a rate that leaves room when they share a core.
record-size: 1KiB
rate: 500
linger: 0s
partitions: 3
acks: all
replication-factor: 3
topic-config:
  min.insync.replicas: 2
