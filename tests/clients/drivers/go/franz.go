package main

import (
	"context"
	"log"
	"slices"

	"github.com/twmb/franz-go/pkg/kgo"
)

type franz struct{}

func fromFranz(r *kgo.Record) record {
	out := record{r.Partition, r.Offset, r.Timestamp, r.Key, r.Value, nil}
	for _, h := range r.Headers {
		out.headers = append(out.headers, header{h.Key, h.Value})
	}
	return out
}

func (franz) write(j job, records []record) error {
	codec := map[string]kgo.CompressionCodec{
		"none":   kgo.NoCompression(),
		"gzip":   kgo.GzipCompression(),
		"snappy": kgo.SnappyCompression(),
		"lz4":    kgo.Lz4Compression(),
		"zstd":   kgo.ZstdCompression(),
	}[j.options["codec"]]
	client := j.franzClient(kgo.ProducerBatchCompression(codec),
		kgo.RecordPartitioner(kgo.ManualPartitioner()))
	defer client.Close()
	var batch []*kgo.Record
	for _, r := range records {
		out := &kgo.Record{Topic: j.topic, Partition: int32(j.number("partition")),
			Timestamp: r.timestamp, Key: r.key, Value: r.value}
		for _, h := range r.headers {
			out.Headers = append(out.Headers, kgo.RecordHeader{Key: h.key, Value: h.value})
		}
		batch = append(batch, out)
	}
	return client.ProduceSync(context.Background(), batch...).FirstErr()
}

func (franz) transactions(j job) func([]byte, bool) error {
	client := j.franzClient(kgo.TransactionalID(j.options["id"]),
		kgo.RecordPartitioner(kgo.ManualPartitioner()))
	return func(value []byte, commit bool) error {
		if err := client.BeginTransaction(); err != nil {
			return err
		}
		var batch []*kgo.Record
		for partition := range int32(j.number("partitions")) {
			batch = append(batch, &kgo.Record{Topic: j.topic, Partition: partition, Value: value})
		}
		if err := client.ProduceSync(context.Background(), batch...).FirstErr(); err != nil {
			return err
		}
		return client.EndTransaction(context.Background(), kgo.TransactionEndTry(commit))
	}
}

func (franz) read(ctx context.Context, j job, deliver func(record)) error {
	starts := map[int32]kgo.Offset{}
	for partition := range int32(j.number("partitions")) {
		starts[partition] = kgo.NewOffset().AtStart()
	}
	client := j.franzClient(kgo.FetchMaxPartitionBytes(int32(j.number("fetch_bytes"))),
		kgo.ConsumePartitions(map[string]map[int32]kgo.Offset{j.topic: starts}))
	defer client.Close()
	for {
		fetches := client.PollFetches(ctx)
		if ctx.Err() != nil {
			return nil
		}
		if err := fetches.Err(); err != nil {
			return err
		}
		fetches.EachRecord(func(r *kgo.Record) { deliver(fromFranz(r)) })
	}
}

func (franz) member(ctx context.Context, j job) error {
	// The client never runs two of these callbacks at once.
	var owned []int32
	release := func(_ context.Context, _ *kgo.Client, gone map[string][]int32) {
		owned = slices.DeleteFunc(owned, func(p int32) bool { return slices.Contains(gone[j.topic], p) })
	}
	balancer := kgo.RangeBalancer()
	if j.options["assignor"] == "cooperative" {
		balancer = kgo.CooperativeStickyBalancer()
	}
	options := []kgo.Opt{
		kgo.ConsumeTopics(j.topic), kgo.ConsumerGroup(j.options["group"]),
		kgo.Balancers(balancer), kgo.SessionTimeout(j.session()), kgo.HeartbeatInterval(heartbeat),
		kgo.AutoCommitMarks(), kgo.AutoCommitInterval(commit), kgo.FetchMaxWait(fetchWait),
		kgo.OnPartitionsRevoked(release), kgo.OnPartitionsLost(release),
		kgo.OnPartitionsAssigned(func(_ context.Context, client *kgo.Client, added map[string][]int32) {
			owned = append(owned, added[j.topic]...)
			_, generation := client.GroupMetadata()
			printOwned(generation, owned)
		}),
	}
	if instance, ok := j.options["instance"]; ok {
		options = append(options, kgo.InstanceID(instance))
	}
	client := j.franzClient(options...)
	defer client.Close()
	for ctx.Err() == nil {
		fetches := client.PollFetches(ctx)
		fetches.EachError(func(_ string, _ int32, err error) { log.Print(err) })
		fetches.EachRecord(func(r *kgo.Record) {
			printRecord(fromFranz(r))
			client.MarkCommitRecords(r)
		})
	}
	return nil
}
