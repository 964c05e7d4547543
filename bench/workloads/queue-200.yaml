# `queue` with 200 workers. Each takes one batch at a time, so that the 50 on a partition fit
# within its 2,000 locks.
record-size: 512
batch-size: 16KiB
request-size: 64KiB
producers: 4
partitions: 4
consume: share
consumers: 200
max-records: 30
max-lag: 16MiB
