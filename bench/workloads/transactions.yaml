# Transactions of 100 records over 4 partitions, read under read_committed. One in ten is aborted.
record-size: 100
producers: 16
partitions: 4
consumers: 2
transaction-records: 100
