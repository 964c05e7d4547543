package main

import (
	"bufio"
	"bytes"
	"math/rand/v2"
	"os"
	"strconv"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
)

const largestRecord = 16 << 20

var fields = []string{"id", "user", "amount", "status", "created_at", "region", "session", "item"}

// appendText adds `size` bytes that compress about as well as JSON does.
func appendText(text []byte, random *rand.Rand, size int) []byte {
	end := len(text) + size
	for len(text) < end {
		text = append(append(append(text, '"'), fields[random.IntN(len(fields))]...), `":`...)
		text = append(strconv.AppendInt(text, random.Int64N(10<<random.IntN(16)), 10), ',')
	}
	return text[:end]
}

// printLines prints `count` lines, each within a fifth of `size`.
func printLines(j job) {
	output, random, size := bufio.NewWriter(os.Stdout), j.random(0), j.number("size")
	for range j.number("count") {
		line := appendText(output.AvailableBuffer(), random, size*4/5+random.IntN(size*2/5))
		must(output.Write(append(line, '\n')))
	}
	check(output.Flush())
}

func acknowledged(_ *kgo.Record, err error) {
	check(err)
}

func writeLines(j job) {
	options := []kgo.Opt{kgo.ProducerBatchCompression(map[string]kgo.CompressionCodec{
		"gzip":   kgo.GzipCompression(),
		"snappy": kgo.SnappyCompression(),
		"lz4":    kgo.Lz4Compression(),
		"zstd":   kgo.ZstdCompression(),
	}[j["codec"]])}
	if j["batch"] != "" {
		options = append(options, kgo.ProducerBatchMaxBytes(int32(j.number("batch"))))
	}
	client, lines := j.client(options...), bufio.NewScanner(os.Stdin)
	lines.Buffer(make([]byte, 1<<16), largestRecord)
	for lines.Scan() {
		client.Produce(ctx, &kgo.Record{Value: bytes.Clone(lines.Bytes())}, acknowledged)
	}
	check(lines.Err())
	check(client.Flush(ctx))
}

// read hands over the first `count` records of the topic.
func (j job) read(count int, deliver func(*kgo.Record), options ...kgo.Opt) {
	client := j.client(append(options, kgo.ConsumeTopics(j["topic"]), kgo.FetchMaxWait(100*time.Millisecond))...)
	for count > 0 {
		fetches := client.PollFetches(ctx)
		check(fetches.Err())
		fetches.EachRecord(deliver)
		count -= fetches.NumRecords()
	}
	expect("the number of records too many", -count, 0)
}

func readLines(j job) {
	output := bufio.NewWriterSize(os.Stdout, 1<<16)
	j.read(j.number("count"), func(record *kgo.Record) {
		must(output.Write(record.Value))
		check(output.WriteByte('\n'))
	})
	check(output.Flush())
}
