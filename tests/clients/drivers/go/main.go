// Drivers for franz-go, sarama and kafka-go. The first argument names the client, and the rest is
// the command line that ../README.md describes.
package main

import (
	"bufio"
	"context"
	"fmt"
	"log"
	"os"
	"os/signal"
	"strconv"
	"strings"
	"sync/atomic"
	"syscall"
	"time"
)

const (
	null      = "NULL"
	heartbeat = 300 * time.Millisecond
	commit    = 200 * time.Millisecond
	fetchWait = 100 * time.Millisecond
)

type header struct {
	key   string
	value []byte
}

type record struct {
	partition  int32
	offset     int64
	timestamp  time.Time
	key, value []byte
	headers    []header
}

type job struct {
	broker, topic string
	options       map[string]string
}

type driver interface {
	write(j job, records []record) error
	// read hands over records until ctx ends.
	read(ctx context.Context, j job, deliver func(record)) error
	member(ctx context.Context, j job) error
}

type transactor interface {
	// transactions gives a function that writes a value to every partition in one transaction.
	transactions(j job) func(value []byte, commit bool) error
}

func (j job) number(name string) int {
	return int(must(strconv.ParseInt(j.options[name], 10, 32)))
}

func (j job) session() time.Duration {
	return time.Duration(j.number("session_ms")) * time.Millisecond
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func field(text string) []byte {
	if text == null {
		return nil
	}
	return []byte(text)
}

func text(field []byte) string {
	if field == nil {
		return null
	}
	return string(field)
}

func readInput() []record {
	var records []record
	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		fields := strings.Split(lines.Text(), "\t")
		r := record{
			timestamp: time.UnixMilli(must(strconv.ParseInt(fields[0], 10, 64))),
			key:       field(fields[1]),
			value:     field(fields[2]),
		}
		for _, pair := range strings.Split(fields[3], ",") {
			if key, value, ok := strings.Cut(pair, "="); ok {
				r.headers = append(r.headers, header{key, field(value)})
			}
		}
		records = append(records, r)
	}
	return records
}

func printRecord(r record) {
	var headers []string
	for _, h := range r.headers {
		headers = append(headers, h.key+"="+text(h.value))
	}
	fmt.Printf("record\t%d\t%d\t%d\t%s\t%s\t%s\n", r.partition, r.offset, r.timestamp.UnixMilli(),
		text(r.key), text(r.value), strings.Join(headers, ","))
}

func printOwned(generation int32, partitions []int32) {
	fmt.Printf("owns\t%d\t%s\n", generation, strings.Trim(fmt.Sprint(partitions), "[]"))
}

func main() {
	d := map[string]driver{"franz-go": franz{}, "sarama": saramaDriver{}, "kafka-go": kafkaGo{}}[os.Args[1]]
	j := job{broker: os.Args[3], topic: os.Args[4], options: map[string]string{}}
	for _, option := range os.Args[5:] {
		name, value, _ := strings.Cut(option, "=")
		j.options[name] = value
	}
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()

	var err error
	switch os.Args[2] {
	case "write":
		err = d.write(j, readInput())
	case "read":
		var seen atomic.Int64
		err = d.read(ctx, j, func(r record) {
			printRecord(r)
			if seen.Add(1) == int64(j.number("count")) {
				stop()
			}
		})
	case "member":
		err = d.member(ctx, j)
	case "share":
		err = d.(franz).share(ctx, j)
	case "transact":
		transact := d.(transactor).transactions(j)
		for lines := bufio.NewScanner(os.Stdin); err == nil && lines.Scan(); {
			outcome, value, _ := strings.Cut(lines.Text(), "\t")
			err = transact([]byte(value), outcome == "commit")
		}
	}
	if err != nil {
		log.Fatal(err)
	}
}
