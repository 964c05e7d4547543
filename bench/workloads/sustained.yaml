# `bulk` for minutes, so that the disk and not the page cache sets the rate. About 9 GiB are kept, which is more than
# the kernel leaves unwritten.
record-size: 1KiB
batch-size: 1MiB
partitions: 16
consumers: 16
warmup: 10s
duration: 3m
topic-config:
  segment.bytes: 134217728
  retention.bytes: 536870912
  file.delete.delay.ms: 0
broker-config:
  log.retention.check.interval.ms: 500
