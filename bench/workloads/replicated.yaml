# The load of `bulk` on three brokers, acknowledged once all three have it.
record-size: 1KiB
batch-size: 1MiB
partitions: 18
consumers: 18
acks: all
replication-factor: 3
topic-config:
  min.insync.replicas: 2
