"""What the tests share: brokers, client drivers, groups and a view of stored batches."""
