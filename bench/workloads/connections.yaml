# Many producers that each send a record now and then.
record-size: 300
producers: 2000
partitions: 6
linger: 0s
rate: 10000
