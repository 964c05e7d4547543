package main

import (
	"fmt"
	"sync/atomic"

	"github.com/twmb/franz-go/pkg/kgo"
)

// transactions write one record to each partition, and one in ten is aborted.
func transactions(j job) {
	const committed, aborted = "committed", "aborted"
	admin, partitions := j.client(), j.number("partitions")
	j.createTopic(admin, partitions)
	var visible atomic.Int64
	j.repeat(8, func(worker int) func() {
		client := j.client(kgo.TransactionalID(fmt.Sprintf("%s-%d", j["topic"], worker)),
			kgo.RecordPartitioner(kgo.ManualPartitioner()))
		random := j.random(worker)
		step := func() {
			outcome := aborted
			if random.IntN(10) > 0 {
				outcome = committed
				visible.Add(int64(partitions))
			}
			check(client.BeginTransaction())
			var records []*kgo.Record
			for partition := range int32(partitions) {
				value := appendText(nil, random, 100)
				records = append(records, &kgo.Record{Partition: partition, Key: []byte(outcome), Value: value})
			}
			check(client.ProduceSync(ctx, records...).FirstErr())
			check(client.EndTransaction(ctx, outcome == committed))
		}
		step()
		return step
	})
	j.read(int(visible.Load()), func(record *kgo.Record) {
		expect("the transaction of a visible record", string(record.Key), committed)
	}, kgo.FetchIsolationLevel(kgo.ReadCommitted()))
	deleteTopic(admin, j["topic"])
}
