# Batches in zstd, which the broker must decompress to check.
record-size: 1KiB
batch-size: 256KiB
codec: zstd
compressibility: 0.75
partitions: 16
consumers: 4
