# The batch size and linger of Java's producer, read by a group.
record-size: 500
producers: 8
partitions: 12
batch-size: 16KiB
consume: group
consumers: 3
