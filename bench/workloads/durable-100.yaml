# The load of `durable` on 100 partitions.
record-size: 1KiB
batch-size: 16KiB
request-size: 16KiB
producers: 16
partitions: 100
consumers: 4
topic-config:
  flush.messages: 1
