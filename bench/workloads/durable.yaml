# Every write is synced before it is acknowledged: Hayase's default, which Kafka has to be asked for.
record-size: 1KiB
batch-size: 16KiB
request-size: 16KiB
producers: 16
partitions: 4
consumers: 4
topic-config:
  flush.messages: 1
