# The load of `keyed` on three brokers. The warm-up gives each partition its first writes.
record-size: 100
keys: 100000
producers: 100
partitions: 1000
consumers: 4
linger: 1ms
batch-size: 16KiB
request-size: 16KiB
warmup: 15s
duration: 10s
acks: all
replication-factor: 3
topic-config:
  min.insync.replicas: 2
