package main

import (
	"context"
	"log"
	"time"

	"github.com/IBM/sarama"
)

type saramaDriver struct{}

func fromSarama(m *sarama.ConsumerMessage) record {
	out := record{m.Partition, m.Offset, m.Timestamp, m.Key, m.Value, nil}
	for _, h := range m.Headers {
		out.headers = append(out.headers, header{string(h.Key), h.Value})
	}
	return out
}

func (saramaDriver) write(j job, records []record) error {
	config := j.saramaConfig()
	config.Producer.Return.Successes = true
	config.Producer.Partitioner = sarama.NewManualPartitioner
	// With more in flight, sarama does not keep the records in order.
	config.Net.MaxOpenRequests = 1
	if err := config.Producer.Compression.UnmarshalText([]byte(j.options["codec"])); err != nil {
		return err
	}
	producer := must(sarama.NewSyncProducer([]string{j.broker}, config))
	defer producer.Close()
	var batch []*sarama.ProducerMessage
	for _, r := range records {
		out := &sarama.ProducerMessage{Topic: j.topic, Partition: int32(j.number("partition")),
			Timestamp: r.timestamp, Key: sarama.ByteEncoder(r.key), Value: sarama.ByteEncoder(r.value)}
		for _, h := range r.headers {
			out.Headers = append(out.Headers, sarama.RecordHeader{Key: []byte(h.key), Value: h.value})
		}
		batch = append(batch, out)
	}
	return producer.SendMessages(batch)
}

func (saramaDriver) transactions(j job) func([]byte, bool) error {
	config := j.saramaConfig()
	config.Producer.Return.Successes = true
	config.Producer.Partitioner = sarama.NewManualPartitioner
	config.Producer.Transaction.ID = j.options["id"]
	config.Producer.Idempotent = true
	config.Producer.RequiredAcks = sarama.WaitForAll
	config.Net.MaxOpenRequests = 1
	producer := must(sarama.NewSyncProducer([]string{j.broker}, config))
	return func(value []byte, commit bool) error {
		if err := producer.BeginTxn(); err != nil {
			return err
		}
		var batch []*sarama.ProducerMessage
		for partition := range int32(j.number("partitions")) {
			batch = append(batch, &sarama.ProducerMessage{Topic: j.topic, Partition: partition,
				Value: sarama.ByteEncoder(value)})
		}
		if err := producer.SendMessages(batch); err != nil {
			return err
		}
		if commit {
			return producer.CommitTxn()
		}
		return producer.AbortTxn()
	}
}

func (saramaDriver) read(ctx context.Context, j job, deliver func(record)) error {
	config := j.saramaConfig()
	config.Consumer.Fetch.Default = int32(j.number("fetch_bytes"))
	consumer := must(sarama.NewConsumer([]string{j.broker}, config))
	for partition := range int32(j.number("partitions")) {
		messages := must(consumer.ConsumePartition(j.topic, partition, sarama.OffsetOldest)).Messages()
		go func() {
			for m := range messages {
				deliver(fromSarama(m))
			}
		}()
	}
	<-ctx.Done()
	return nil
}

type cooperativeStrategy interface {
	sarama.RebalanceProtocolBalanceStrategy
	sarama.SubscriptionUserDataBalanceStrategy
	sarama.OnAssignmentBalanceStrategy
}

// reportingStrategy prints assignments, because a cooperative rebalance does not call Setup.
type reportingStrategy struct {
	cooperativeStrategy
	topic string
}

func (s reportingStrategy) OnAssignment(assignment *sarama.ConsumerGroupMemberAssignment, generation int32) {
	s.cooperativeStrategy.OnAssignment(assignment, generation)
	printOwned(generation, assignment.Topics[s.topic])
}

type saramaHandler struct{ topic string }

func (h saramaHandler) Setup(session sarama.ConsumerGroupSession) error {
	printOwned(session.GenerationID(), session.Claims()[h.topic])
	return nil
}

func (saramaHandler) Cleanup(sarama.ConsumerGroupSession) error { return nil }

func (saramaHandler) ConsumeClaim(session sarama.ConsumerGroupSession, claim sarama.ConsumerGroupClaim) error {
	for m := range claim.Messages() {
		printRecord(fromSarama(m))
		session.MarkMessage(m, "")
	}
	return nil
}

func (saramaDriver) member(ctx context.Context, j job) error {
	config := j.saramaConfig()
	config.Consumer.Offsets.Initial = sarama.OffsetOldest
	config.Consumer.Offsets.AutoCommit.Interval = commit
	config.Consumer.MaxWaitTime = fetchWait
	config.Consumer.Retry.Backoff = heartbeat
	config.Consumer.Group.Session.Timeout = j.session()
	config.Consumer.Group.Heartbeat.Interval = heartbeat
	config.Consumer.Group.Rebalance.Retry.Backoff = heartbeat
	config.Consumer.Group.InstanceId = j.options["instance"]
	if j.options["assignor"] == "cooperative" {
		strategy := sarama.NewBalanceStrategyCooperativeSticky().(cooperativeStrategy)
		config.Consumer.Group.Rebalance.GroupStrategies = []sarama.BalanceStrategy{reportingStrategy{strategy, j.topic}}
	}
	group := must(sarama.NewConsumerGroup([]string{j.broker}, j.options["group"], config))
	for ctx.Err() == nil {
		if err := group.Consume(ctx, []string{j.topic}, saramaHandler{j.topic}); err != nil {
			log.Print(err)
			time.Sleep(heartbeat)
		}
	}
	return group.Close()
}
