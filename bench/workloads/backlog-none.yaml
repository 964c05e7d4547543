# The live traffic of `backlog`, with no backlog to drain.
record-size: 1KiB
batch-size: 256KiB
partitions: 16
consumers: 4
rate: 20000
