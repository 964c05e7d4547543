package main

import (
	"fmt"
	"log"
	"slices"
	"strings"

	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
)

const (
	adminTimeoutMs = 120_000
	latest         = -1
)

// newTopic has one replica of each partition, on node 1. Settings are KEY=VALUE.
func newTopic(name string, partitions int, settings ...string) kmsg.CreateTopicsRequestTopic {
	topic := kmsg.CreateTopicsRequestTopic{Topic: name, NumPartitions: -1, ReplicationFactor: -1}
	for index := range int32(partitions) {
		topic.ReplicaAssignment = append(topic.ReplicaAssignment,
			kmsg.CreateTopicsRequestTopicReplicaAssignment{Partition: index, Replicas: []int32{1}})
	}
	for _, setting := range settings {
		key, value, _ := strings.Cut(setting, "=")
		topic.Configs = append(topic.Configs, kmsg.CreateTopicsRequestTopicConfig{Name: key, Value: &value})
	}
	return topic
}

// createTopics returns the first one's id, once every partition answers requests.
func createTopics(client *kgo.Client, topics ...kmsg.CreateTopicsRequestTopic) [16]byte {
	request := kmsg.CreateTopicsRequest{Topics: topics, TimeoutMillis: adminTimeoutMs}
	created := must(request.RequestWith(ctx, client)).Topics
	for _, topic := range created {
		succeeded(topic.ErrorCode)
	}
	awaitEnds(client, topics...)
	return created[0].TopicID
}

func (j job) createTopic(client *kgo.Client, partitions int, settings ...string) [16]byte {
	settings = append(settings, strings.Fields(j["settings"])...)
	return createTopics(client, newTopic(j["topic"], partitions, settings...))
}

func deleteTopic(client *kgo.Client, name string) {
	request := kmsg.DeleteTopicsRequest{
		Topics: []kmsg.DeleteTopicsRequestTopic{{Topic: &name}}, TimeoutMillis: adminTimeoutMs,
	}
	succeeded(must(request.RequestWith(ctx, client)).Topics[0].ErrorCode)
}

// offsetsAt asks node 1 about every partition of the topics.
func offsetsAt(client *kgo.Client, timestamp int64, topics ...kmsg.CreateTopicsRequestTopic) (
	offsets []int64, isComplete bool,
) {
	request := kmsg.NewListOffsetsRequest()
	for _, topic := range topics {
		asked := kmsg.ListOffsetsRequestTopic{Topic: topic.Topic}
		for index := range int32(len(topic.ReplicaAssignment)) {
			partition := kmsg.NewListOffsetsRequestTopicPartition()
			partition.Partition, partition.Timestamp = index, timestamp
			asked.Partitions = append(asked.Partitions, partition)
		}
		request.Topics = append(request.Topics, asked)
	}
	response, err := request.RequestWith(ctx, client.Broker(1))
	if err != nil {
		return nil, false
	}
	for _, topic := range response.Topics {
		for _, partition := range topic.Partitions {
			if partition.ErrorCode != 0 {
				return nil, false
			}
			offsets = append(offsets, partition.Offset)
		}
	}
	return offsets, true
}

// awaitEnds waits until all partitions answer, and returns the sum of their end offsets.
func awaitEnds(client *kgo.Client, topics ...kmsg.CreateTopicsRequestTopic) (sum int) {
	waitUntil(func() bool {
		ends, isComplete := offsetsAt(client, latest, topics...)
		for _, end := range ends {
			sum += int(end)
		}
		return isComplete
	})
	return sum
}

func createAndDelete(j job) {
	j.repeat(1, func(int) func() {
		client, random := j.client(), j.random(0)
		check(client.Ping(ctx))
		return func() {
			name := fmt.Sprintf("%s-%x", j["topic"], random.Uint64())
			createTopics(client, newTopic(name, j.number("partitions")))
			deleteTopic(client, name)
		}
	})
}

func crowdName(index int) string {
	return fmt.Sprintf("crowd-%d", index)
}

func crowdTopics(from, to int) (topics []kmsg.CreateTopicsRequestTopic) {
	for index := from; index < to; index++ {
		topics = append(topics, newTopic(crowdName(index), 1))
	}
	return topics
}

// crowd adds the topics `from` up to `to`, each with one record and some groups that have read it.
func crowd(j job) {
	const workers = 16
	from, to, groups := j.number("from"), j.number("to"), j.number("groups")
	client := j.client()
	var ids [][16]byte
	for topics := range slices.Chunk(crowdTopics(from, to), 500) {
		createTopics(client, topics...)
		var names []string
		var records []*kgo.Record
		for _, topic := range topics {
			names = append(names, topic.Topic)
			records = append(records, &kgo.Record{Topic: topic.Topic, Value: []byte(topic.Topic)})
		}
		writer := j.client()
		check(writer.ProduceSync(ctx, records...).FirstErr())
		writer.Close()
		known := map[string][16]byte{}
		for _, topic := range describe(client, names...) {
			known[*topic.Topic] = topic.TopicID
		}
		for _, name := range names {
			ids = append(ids, known[name])
		}
	}
	inParallel(workers, func(worker int) {
		client := j.client()
		for group := from*groups + worker; group < to*groups; group += workers {
			commit(client, crowdName(group), crowdName(group/groups), ids[group/groups-from], []int64{1})
		}
	})
}

// awaitCrowd returns when a restarted broker serves all that `crowd` left.
func awaitCrowd(j job) {
	client, topics, groups := j.client(), j.number("to"), j.number("groups")
	expect("the number of records", awaitEnds(client, crowdTopics(0, topics)...), topics)
	// So many are all but sure to cover the 50 coordinators.
	var asked []string
	for group := range min(500, topics*groups) {
		asked = append(asked, crowdName(group))
	}
	for _, offsets := range committed(client, asked...) {
		expect("a group's offsets", fmt.Sprint(offsets), "[1]")
	}
}

// describe gives all topics if none is named. It goes past the client's cache.
func describe(client *kgo.Client, names ...string) []kmsg.MetadataResponseTopic {
	request := kmsg.NewMetadataRequest()
	for _, name := range names {
		request.Topics = append(request.Topics, kmsg.MetadataRequestTopic{Topic: &name})
	}
	topics := must(request.RequestWith(ctx, client.SeedBrokers()[0])).Topics
	for _, topic := range topics {
		succeeded(topic.ErrorCode)
	}
	return topics
}

func metadata(j job) {
	topics := j.number("to")
	j.repeat(4, func(worker int) func() {
		client, random := j.client(), j.random(worker)
		check(client.Ping(ctx))
		return func() {
			if j["all"] == "" {
				name := crowdName(random.IntN(topics))
				expect("the topic described", *describe(client, name)[0].Topic, name)
			} else if got := len(describe(client)); got < topics {
				log.Fatalf("%d of %d topics are described", got, topics)
			}
		}
	})
}
