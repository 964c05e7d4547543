# Four readers each take every record.
record-size: 1KiB
batch-size: 1MiB
partitions: 16
consumers: 4
fan-out: 4
