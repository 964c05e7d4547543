# Segments roll and are deleted during the run.
record-size: 1KiB
batch-size: 1MiB
partitions: 4
consumers: 4
# Below retention.bytes, so that nothing is deleted before it is read.
max-lag: 32MiB
topic-config:
  segment.bytes: 16777216
  retention.bytes: 67108864
  file.delete.delay.ms: 0
broker-config:
  log.retention.check.interval.ms: 500
