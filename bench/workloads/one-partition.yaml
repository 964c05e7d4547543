# The smallest records, in middling batches, all for one log.
record-size: 24
producers: 4
partitions: 1
batch-size: 48KiB
