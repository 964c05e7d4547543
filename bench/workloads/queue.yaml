# Eight workers of a share group take jobs from four partitions, and acknowledge each. The sizes of
# batches and of fetches are those of Java's clients.
record-size: 512
batch-size: 16KiB
request-size: 64KiB
producers: 4
partitions: 4
consume: share
consumers: 8
max-records: 500
max-lag: 16MiB
