// The stock client of bench/operations: `franz OPERATION KEY=VALUE...`.
//
// A timed operation prepares, prints "ready", and waits for a line on standard input. It then works,
// prints how many units it has done, and waits for the input to end before it checks the result.
// Any wrong answer from the broker ends the program with an error.
package main

import (
	"bufio"
	"context"
	"fmt"
	"log"
	"math/rand/v2"
	"os"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
)

// The settings of one run.
type job map[string]string

var ctx = context.Background()

var operations = map[string]func(job){
	"create":       func(j job) { j.createTopic(j.client(), j.number("partitions")) },
	"delete":       func(j job) { deleteTopic(j.client(), j["topic"]) },
	"crowd":        crowd,
	"await-crowd":  awaitCrowd,
	"lines":        printLines,
	"write":        writeLines,
	"read":         readLines,
	"topics":       createAndDelete,
	"metadata":     metadata,
	"transactions": transactions,
	"commits":      commits,
	"rebalances":   rebalances,
	"list-offsets": listOffsets,
	"compaction":   compaction,
	"catch-up":     catchUp,
	"connections":  connections,
	"settings":     describeSettings,
	"follower":     readFromFollower,
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func succeeded(errorCode int16) {
	check(kerr.ErrorForCode(errorCode))
}

func expect[T comparable](what string, got, wanted T) {
	if got != wanted {
		log.Fatalf("%s is %v, and should be %v", what, got, wanted)
	}
}

func waitUntil(probe func() bool) {
	for !probe() {
		time.Sleep(10 * time.Millisecond)
	}
}

func (j job) number(name string) int {
	return must(strconv.Atoi(j[name]))
}

// random gives each stream its own numbers, which depend on the seed alone.
func (j job) random(stream int) *rand.Rand {
	return rand.New(rand.NewPCG(uint64(j.number("seed")), uint64(stream)))
}

func (j job) client(options ...kgo.Opt) *kgo.Client {
	usual := []kgo.Opt{
		kgo.SeedBrokers(strings.Split(j["brokers"], ",")...),
		kgo.DefaultProduceTopic(j["topic"]),
		kgo.ProducerBatchCompression(kgo.NoCompression()),
		// Or a retry, and not the broker, would set the pace.
		kgo.MetadataMinAge(10 * time.Millisecond),
		kgo.RetryBackoffFn(func(int) time.Duration { return 20 * time.Millisecond }),
		kgo.RequestRetries(10_000),
		kgo.RetryTimeout(0),
	}
	return must(kgo.NewClient(append(usual, options...)...))
}

func timed(work func() int) {
	input := bufio.NewScanner(os.Stdin)
	fmt.Println("ready")
	input.Scan()
	fmt.Println(work())
	input.Scan()
}

// repeat times `workers` loops for the job's duration. `prepare` gives each its step.
func (j job) repeat(workers int, prepare func(worker int) func()) {
	steps := make([]func(), workers)
	inParallel(workers, func(worker int) { steps[worker] = prepare(worker) })
	timed(func() int {
		var count atomic.Int64
		end := time.Now().Add(time.Duration(j.number("ms")) * time.Millisecond)
		inParallel(workers, func(worker int) {
			for more := true; more; more = time.Now().Before(end) {
				steps[worker]()
				count.Add(1)
			}
		})
		return int(count.Load())
	})
}

func inParallel(workers int, work func(worker int)) {
	var running sync.WaitGroup
	for worker := range workers {
		running.Go(func() { work(worker) })
	}
	running.Wait()
}

func main() {
	log.SetFlags(0)
	j := job{}
	for _, setting := range os.Args[2:] {
		key, value, _ := strings.Cut(setting, "=")
		j[key] = value
	}
	operations[os.Args[1]](j)
}
