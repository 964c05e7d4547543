package main

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
)

// commit stores one offset for each partition, from outside any generation.
func commit(client *kgo.Client, group, topic string, topicID [16]byte, offsets []int64) {
	request := kmsg.NewOffsetCommitRequest()
	request.Group = group
	request.Topics = []kmsg.OffsetCommitRequestTopic{{Topic: topic, TopicID: topicID}}
	for index, offset := range offsets {
		partition := kmsg.NewOffsetCommitRequestTopicPartition()
		partition.Partition, partition.Offset = int32(index), offset
		request.Topics[0].Partitions = append(request.Topics[0].Partitions, partition)
	}
	for _, partition := range must(request.RequestWith(ctx, client)).Topics[0].Partitions {
		succeeded(partition.ErrorCode)
	}
}

// committed gives each group's offsets in its one topic, once all their coordinators have loaded.
func committed(client *kgo.Client, groups ...string) map[string][]int64 {
	request := kmsg.NewOffsetFetchRequest()
	for _, group := range groups {
		request.Groups = append(request.Groups, kmsg.OffsetFetchRequestGroup{Group: group, MemberEpoch: -1})
	}
	found := map[string][]int64{}
	waitUntil(func() bool {
		response, _ := request.RequestWith(ctx, client)
		for _, group := range response.Groups {
			if kerr.IsRetriable(kerr.ErrorForCode(group.ErrorCode)) {
				continue
			}
			succeeded(group.ErrorCode)
			expect("the number of topics of "+group.Group, len(group.Topics), 1)
			found[group.Group] = make([]int64, len(group.Topics[0].Partitions))
			for _, partition := range group.Topics[0].Partitions {
				found[group.Group][partition.Partition] = partition.Offset
			}
		}
		return len(found) == len(groups)
	})
	return found
}

func commits(j job) {
	const groups = 16
	admin, partitions := j.client(), j.number("partitions")
	topicID := j.createTopic(admin, partitions)
	name := func(group int) string { return fmt.Sprintf("%s-%s-%d", j["topic"], j["seed"], group) }
	var offsets [groups][]int64
	j.repeat(groups, func(group int) func() {
		client, random := j.client(), j.random(group)
		offsets[group] = make([]int64, partitions)
		step := func() {
			for index := range offsets[group] {
				offsets[group][index] += random.Int64N(1000)
			}
			commit(client, name(group), j["topic"], topicID, offsets[group])
		}
		step()
		return step
	})
	for group, wanted := range offsets {
		got := committed(admin, name(group))[name(group)]
		expect("the offsets of "+name(group), fmt.Sprint(got), fmt.Sprint(wanted))
	}
	deleteTopic(admin, j["topic"])
}

// The members of one group, and who has which partition.
type group struct {
	job     job
	members []*kgo.Client
	lock    sync.Mutex
	owners  map[int32]*kgo.Client
}

func (g *group) join() {
	topic := g.job["topic"]
	release := func(_ context.Context, member *kgo.Client, gone map[string][]int32) {
		g.lock.Lock()
		defer g.lock.Unlock()
		for _, partition := range gone[topic] {
			if g.owners[partition] == member {
				delete(g.owners, partition)
			}
		}
	}
	options := []kgo.Opt{
		kgo.ConsumerGroup(topic), kgo.ConsumeTopics(topic), kgo.Balancers(kgo.CooperativeStickyBalancer()),
		kgo.HeartbeatInterval(time.Duration(g.job.number("heartbeat-ms")) * time.Millisecond),
		kgo.OnPartitionsRevoked(release), kgo.OnPartitionsLost(release),
		kgo.OnPartitionsAssigned(func(_ context.Context, member *kgo.Client, added map[string][]int32) {
			g.lock.Lock()
			defer g.lock.Unlock()
			for _, partition := range added[topic] {
				expect("the last owner of an assigned partition", g.owners[partition], nil)
				g.owners[partition] = member
			}
		}),
	}
	if g.job["protocol"] == "consumer" {
		options = append(options, kgo.ServerSideBalancer())
	}
	g.members = append(g.members, g.job.client(options...))
}

// awaitBalance waits until every partition has an owner, and every member a partition.
func (g *group) awaitBalance(partitions int) {
	waitUntil(func() bool {
		g.lock.Lock()
		defer g.lock.Unlock()
		busy := map[*kgo.Client]bool{}
		for _, owner := range g.owners {
			busy[owner] = true
		}
		return len(g.owners) == partitions && len(busy) == len(g.members)
	})
}

// rebalances restarts one member after another, as a rolling deployment does.
func rebalances(j job) {
	admin, members := j.client(), j.number("members")
	partitions := 2 * members
	j.createTopic(admin, partitions)
	g := group{job: j, owners: map[int32]*kgo.Client{}}
	j.repeat(1, func(int) func() {
		for range members {
			g.join()
		}
		g.awaitBalance(partitions)
		random := j.random(0)
		return func() {
			leaving := random.IntN(members)
			g.members[leaving].Close()
			g.members = append(g.members[:leaving], g.members[leaving+1:]...)
			g.awaitBalance(partitions)
			g.join()
			g.awaitBalance(partitions)
		}
	})
	listed := must(kmsg.NewPtrListGroupsRequest().RequestWith(ctx, admin))
	for _, one := range listed.Groups {
		if one.Group == j["topic"] {
			expect("the group's protocol", one.GroupType, j["protocol"])
		}
	}
	inParallel(members, func(member int) { g.members[member].Close() })
	deleteTopic(admin, j["topic"])
}
