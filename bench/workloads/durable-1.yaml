# The load of `durable` on 1 partition.
record-size: 1KiB
batch-size: 16KiB
request-size: 16KiB
producers: 16
partitions: 1
consumers: 1
topic-config:
  flush.messages: 1
