# Many quiet topics, each with three readers.
record-size: 700
topics: 60
partitions: 3
fan-out: 3
rate: 6000
