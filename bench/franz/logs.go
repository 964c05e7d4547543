package main

import (
	"bytes"
	"slices"
	"strconv"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
)

// fill writes `records` records in the batches of Java's default size. `finish` completes each.
func (j job) fill(size int, finish func(index int, record *kgo.Record)) {
	client := j.client(kgo.ProducerBatchMaxBytes(16<<10), kgo.RecordPartitioner(kgo.ManualPartitioner()))
	defer client.Close()
	random := j.random(0)
	text := appendText(nil, random, 1<<20)
	for index := range j.number("records") {
		record := &kgo.Record{Value: text[random.IntN(len(text)-size):][:size]}
		finish(index, record)
		client.Produce(ctx, record, acknowledged)
	}
	check(client.Flush(ctx))
}

// listOffsets looks up random times in a log that has one record for each millisecond.
func listOffsets(j job) {
	admin, records := j.client(), j.number("records")
	j.createTopic(admin, 1, "segment.bytes=67108864")
	first := time.Now().Add(-time.Hour).UnixMilli()
	j.fill(100, func(index int, record *kgo.Record) {
		record.Timestamp = time.UnixMilli(first + int64(index))
	})
	j.repeat(4, func(worker int) func() {
		client, random, topic := j.client(), j.random(worker), newTopic(j["topic"], 1)
		awaitEnds(client, topic)
		return func() {
			wanted := random.Int64N(int64(records))
			got, isComplete := offsetsAt(client, first+wanted, topic)
			expect("whether ListOffsets worked", isComplete, true)
			expect("the offset for a time", got[0], wanted)
		}
	})
	deleteTopic(admin, j["topic"])
}

// compaction times one pass over a log in which each key has about four records.
func compaction(j job) {
	admin, records, random := j.client(), j.number("records"), j.random(1)
	id := j.createTopic(admin, 1, "segment.bytes=16777216", "segment.ms=3600000")
	newest, old := map[string]int64{}, time.Now().Add(-2*time.Hour)
	j.fill(100, func(index int, record *kgo.Record) {
		key := "key-" + strconv.Itoa(random.IntN(records/4))
		record.Timestamp = old
		// The last record replaces the one before it, whose removal therefore ends the pass.
		if index >= records-2 {
			key = "last"
		}
		record.Key, newest[key] = []byte(key), int64(index)
		if index == records-2 {
			record.Value = []byte("replaced")
		}
	})
	// Its time starts a new segment.
	check(admin.ProduceSync(ctx, &kgo.Record{Key: []byte("active")}).FirstErr())
	newest["active"] = int64(records)
	timed(func() int {
		alter := kmsg.IncrementalAlterConfigsRequest{Resources: []kmsg.IncrementalAlterConfigsRequestResource{{
			ResourceType: kmsg.ConfigResourceTypeTopic, ResourceName: j["topic"],
			Configs: []kmsg.IncrementalAlterConfigsRequestResourceConfig{
				{Name: "cleanup.policy", Value: kmsg.StringPtr("compact")},
			},
		}}}
		succeeded(must(alter.RequestWith(ctx, admin)).Resources[0].ErrorCode)
		waitUntil(func() bool { return !bytes.Contains(batchAt(admin, id, records-2), []byte("replaced")) })
		return records
	})
	j.read(len(newest), func(record *kgo.Record) {
		expect("the offset of "+string(record.Key), record.Offset, newest[string(record.Key)])
	})
	deleteTopic(admin, j["topic"])
}

func batchAt(client *kgo.Client, topicID [16]byte, offset int) []byte {
	request, partition := kmsg.NewFetchRequest(), kmsg.NewFetchRequestTopicPartition()
	partition.FetchOffset, partition.PartitionMaxBytes = int64(offset), 1
	request.Topics = []kmsg.FetchRequestTopic{
		{TopicID: topicID, Partitions: []kmsg.FetchRequestTopicPartition{partition}},
	}
	answer := must(request.RequestWith(ctx, client.Broker(1))).Topics[0].Partitions[0]
	succeeded(answer.ErrorCode)
	return answer.RecordBatches
}

// catchUp gives each partition a second replica, and waits until all are in sync.
func catchUp(j job) {
	const partitions = 4
	admin := j.client()
	j.createTopic(admin, partitions)
	j.fill(1000, func(index int, record *kgo.Record) { record.Partition = int32(index % partitions) })
	topic := kmsg.AlterPartitionAssignmentsRequestTopic{Topic: j["topic"]}
	for index := range int32(partitions) {
		topic.Partitions = append(topic.Partitions,
			kmsg.AlterPartitionAssignmentsRequestTopicPartition{Partition: index, Replicas: []int32{1, 2}})
	}
	request := kmsg.NewAlterPartitionAssignmentsRequest()
	request.Topics = append(request.Topics, topic)
	timed(func() int {
		response := must(request.RequestWith(ctx, admin))
		succeeded(response.ErrorCode)
		for _, partition := range response.Topics[0].Partitions {
			succeeded(partition.ErrorCode)
		}
		waitUntil(func() bool {
			return !slices.ContainsFunc(describe(admin, j["topic"])[0].Partitions,
				func(partition kmsg.MetadataResponseTopicPartition) bool { return len(partition.ISR) < 2 })
		})
		return j.number("records")
	})
	expect("the number of records", awaitEnds(admin, newTopic(j["topic"], partitions)), j.number("records"))
	deleteTopic(admin, j["topic"])
}
