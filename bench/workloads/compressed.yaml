# Batches in lz4, which the broker must decompress to check.
record-size: 1KiB
batch-size: 256KiB
codec: lz4
compressibility: 0.75
partitions: 16
consumers: 4
