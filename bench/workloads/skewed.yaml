# Records of mixed sizes, most of them under a few hot keys, read by a group.
record-size: 30x180+9x900+1x12KiB
keys: 50000
key-skew: 0.8
producers: 24
partitions: 48
batch-size: 16KiB
consume: group
consumers: 6
