# The load of `keyed` on ten times the partitions. The warm-up gives each its first writes.
record-size: 100
keys: 100000
topics: 10
producers: 10
partitions: 1000
consumers: 1
linger: 1ms
batch-size: 16KiB
request-size: 16KiB
warmup: 20s
duration: 10s
