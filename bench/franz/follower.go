package main

import (
	"sync/atomic"

	"github.com/twmb/franz-go/pkg/kgo"
)

// fetchedFrom notes which broker sent the last batch.
type fetchedFrom struct{ node atomic.Int32 }

func (f *fetchedFrom) OnFetchBatchRead(broker kgo.BrokerMetadata, _ string, _ int32, _ kgo.FetchBatchMetrics) {
	f.node.Store(broker.NodeID)
}

// readFromFollower writes one record to node 1 and waits until it has read it from node 2, again and again.
func readFromFollower(j job) {
	producer, topic, from := j.client(kgo.ProducerLinger(0)), newTopic(j["topic"], 1), &fetchedFrom{}
	topic.ReplicaAssignment[0].Replicas = []int32{1, 2}
	createTopics(producer, topic)
	consumer := j.client(kgo.ConsumeTopics(j["topic"]), kgo.Rack("rack-2"), kgo.WithHooks(from))
	value := appendText(nil, j.random(0), j.number("size"))
	roundTrip := func() {
		written := must(producer.ProduceSync(ctx, kgo.SliceRecord(value)).First())
		fetches := consumer.PollFetches(ctx)
		check(fetches.Err())
		expect("the offset", fetches.Records()[0].Offset, written.Offset)
	}
	waitUntil(func() bool {
		roundTrip()
		return from.node.Load() == 2
	})
	j.repeat(1, func(int) func() { return roundTrip })
	expect("the broker that is read from", from.node.Load(), 2)
	deleteTopic(producer, j["topic"])
}
