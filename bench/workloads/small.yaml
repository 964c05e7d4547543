# Small records in large batches: the cost per record.
record-size: 100
batch-size: 1MiB
partitions: 16
consumers: 4
