# A light, fixed rate with no lingering: the time that one record takes.
record-size: 1KiB
rate: 5000
linger: 0s
partitions: 4
