# Large batches as fast as they go: the cost per byte.
record-size: 1KiB
batch-size: 1MiB
partitions: 16
consumers: 16
