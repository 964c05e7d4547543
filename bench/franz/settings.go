package main

import (
	"slices"

	"github.com/twmb/franz-go/pkg/kmsg"
)

// describeSettings asks for every setting of broker 1, as consoles do.
func describeSettings(j job) {
	request := kmsg.DescribeConfigsRequest{IncludeSynonyms: true, Resources: []kmsg.DescribeConfigsRequestResource{
		{ResourceType: kmsg.ConfigResourceTypeBroker, ResourceName: "1"},
	}}
	j.repeat(j.number("clients"), func(int) func() {
		client := j.client()
		return func() {
			described := must(request.RequestWith(ctx, client)).Resources[0]
			expect("that node.id is described", slices.ContainsFunc(described.Configs,
				func(it kmsg.DescribeConfigsResponseResourceConfig) bool { return it.Name == "node.id" }), true)
		}
	})
}
