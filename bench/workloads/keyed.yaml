# Keys scatter each request over many partitions: the cost per batch.
record-size: 100
keys: 100000
producers: 100
partitions: 1000
consumers: 4
linger: 1ms
batch-size: 16KiB
request-size: 16KiB
