package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
)

type shareWorker struct {
	client *kgo.Client
	// The records of the last poll, by their offsets in decimal.
	held     map[string]*kgo.Record
	refusals chan error
}

func newShareWorker(j job) *shareWorker {
	w := &shareWorker{held: map[string]*kgo.Record{}, refusals: make(chan error, 100)}
	w.client = j.franzClient(kgo.ConsumeTopics(j.topic), kgo.ShareGroup(j.options["group"]),
		kgo.ShareMaxRecords(int32(j.number("max_records"))), kgo.FetchMaxWait(fetchWait/2),
		kgo.ShareAckCallback(func(_ *kgo.Client, results kgo.ShareAckResults) {
			if !results.Ok() {
				w.refusals <- results.Error()
			}
		}))
	return w
}

func (w *shareWorker) poll(ctx context.Context) (answer []string) {
	ctx, cancel := context.WithTimeout(ctx, 100*time.Millisecond)
	defer cancel()
	fetches := w.client.PollFetches(ctx)
	fetches.EachError(func(_ string, _ int32, err error) {
		if !errors.Is(err, context.DeadlineExceeded) {
			answer = append(answer, err.Error())
		}
	})
	fetches.EachRecord(func(r *kgo.Record) {
		w.held[fmt.Sprint(r.Offset)] = r
		answer = append(answer, fmt.Sprintf("%d %d %s", r.Offset, r.DeliveryCount(), r.Value))
	})
	return answer
}

func (w *shareWorker) acknowledge(ctx context.Context, outcomes []string) (answer []string) {
	types := map[string]kgo.AckStatus{"accept": kgo.AckAccept, "release": kgo.AckRelease, "reject": kgo.AckReject}
	for _, outcome := range outcomes {
		offset, name, _ := strings.Cut(outcome, "=")
		w.held[offset].Ack(types[name])
	}
	if err := w.client.FlushAcks(ctx); err != nil {
		answer = append(answer, err.Error())
	}
	for len(w.refusals) > 0 {
		answer = append(answer, (<-w.refusals).Error())
	}
	return answer
}

func (franz) share(ctx context.Context, j job) error {
	workers := map[string]*shareWorker{}
	lines := bufio.NewScanner(os.Stdin)
	for lines.Scan() {
		words := strings.Fields(lines.Text())
		order, name := words[0], words[1]
		if workers[name] == nil {
			workers[name] = newShareWorker(j)
		}
		var answer []string
		switch order {
		case "poll":
			answer = workers[name].poll(ctx)
		case "ack":
			answer = workers[name].acknowledge(ctx, words[2:])
		case "close":
			workers[name].client.Close()
			delete(workers, name)
		}
		fmt.Println(strings.Join(answer, "\t"))
	}
	return lines.Err()
}
