# `retention` at a fixed rate, so that it has a latency. Deleting begins after about 2 s.
record-size: 1KiB
batch-size: 1MiB
partitions: 4
consumers: 4
rate: 150000
warmup: 2500ms
topic-config:
  segment.bytes: 16777216
  retention.bytes: 67108864
  file.delete.delay.ms: 0
broker-config:
  log.retention.check.interval.ms: 500
