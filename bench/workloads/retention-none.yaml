# `retention-paced` with nothing deleted.
record-size: 1KiB
batch-size: 1MiB
partitions: 4
consumers: 4
rate: 150000
warmup: 2500ms
topic-config:
  segment.bytes: 16777216
  file.delete.delay.ms: 0
broker-config:
  log.retention.check.interval.ms: 500
