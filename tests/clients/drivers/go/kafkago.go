package main

import (
	"context"
	"log"
	"time"

	"github.com/segmentio/kafka-go"
)

type kafkaGo struct{}

func fromKafkaGo(m kafka.Message) record {
	out := record{int32(m.Partition), m.Offset, m.Time, m.Key, m.Value, nil}
	for _, h := range m.Headers {
		out.headers = append(out.headers, header{h.Key, h.Value})
	}
	return out
}

func (kafkaGo) write(j job, records []record) error {
	writer := kafka.Writer{
		Addr: kafka.TCP(j.broker), Topic: j.topic, RequiredAcks: kafka.RequireAll, BatchTimeout: fetchWait,
		Balancer:  kafka.BalancerFunc(func(kafka.Message, ...int) int { return j.number("partition") }),
		Transport: &kafka.Transport{TLS: j.tls(), SASL: j.kafkaGoLogin()},
	}
	defer writer.Close()
	if err := writer.Compression.UnmarshalText([]byte(j.options["codec"])); err != nil {
		return err
	}
	var batch []kafka.Message
	for _, r := range records {
		out := kafka.Message{Time: r.timestamp, Key: r.key, Value: r.value}
		for _, h := range r.headers {
			out.Headers = append(out.Headers, kafka.Header{Key: h.key, Value: h.value})
		}
		batch = append(batch, out)
	}
	return writer.WriteMessages(context.Background(), batch...)
}

// follow delivers one partition's records from an offset until ctx ends.
func follow(ctx context.Context, j job, partition int, offset int64, fetchBytes int, deliver func(record)) {
	reader := kafka.NewReader(kafka.ReaderConfig{Brokers: []string{j.broker}, Topic: j.topic,
		Partition: partition, MaxBytes: fetchBytes, MaxWait: time.Second, Dialer: j.kafkaGoDialer()})
	defer reader.Close()
	if err := reader.SetOffset(offset); err != nil {
		log.Fatal(err)
	}
	for ctx.Err() == nil {
		if m, err := reader.ReadMessage(ctx); err != nil {
			log.Print(err)
		} else {
			deliver(fromKafkaGo(m))
		}
	}
}

func (kafkaGo) read(ctx context.Context, j job, deliver func(record)) error {
	for partition := range j.number("partitions") {
		go follow(ctx, j, partition, kafka.FirstOffset, j.number("fetch_bytes"), deliver)
	}
	<-ctx.Done()
	return nil
}

// member uses ConsumerGroup, on which Reader's group mode is built, because it shows generations.
func (kafkaGo) member(ctx context.Context, j job) error {
	group := must(kafka.NewConsumerGroup(kafka.ConsumerGroupConfig{
		ID: j.options["group"], Brokers: []string{j.broker}, Topics: []string{j.topic}, Dialer: j.kafkaGoDialer(),
		SessionTimeout: j.session(), HeartbeatInterval: heartbeat, JoinGroupBackoff: heartbeat,
	}))
	for ctx.Err() == nil {
		generation, err := group.Next(ctx)
		if err != nil {
			log.Print(err)
			continue
		}
		var owned []int32
		for _, assignment := range generation.Assignments[j.topic] {
			owned = append(owned, int32(assignment.ID))
			generation.Start(func(ctx context.Context) {
				follow(ctx, j, assignment.ID, assignment.Offset, 1<<20, func(r record) {
					printRecord(r)
					next := map[string]map[int]int64{j.topic: {assignment.ID: r.offset + 1}}
					if err := generation.CommitOffsets(next); err != nil {
						log.Print(err)
					}
				})
			})
		}
		printOwned(generation.ID, owned)
	}
	return group.Close()
}
