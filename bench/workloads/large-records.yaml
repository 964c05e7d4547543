# Each record is a batch of its own.
record-size: 300KiB
producers: 3
partitions: 6
batch-size: 16KiB
consumers: 2
