# Readers catch up from a cold page cache while writes go on.
record-size: 1KiB
batch-size: 256KiB
partitions: 16
consumers: 4
backlog: 1GiB
rate: 20000
