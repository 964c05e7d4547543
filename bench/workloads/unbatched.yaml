# One record in each request: the cost per request.
record-size: 100
batch-size: 0
linger: 0s
producers: 64
in-flight: 5
partitions: 16
