package catalog

import (
	"context"
	"path"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/storeclient"
	"github.com/tiercel/tiercel/store"
)

// ListStates lists one page of the states of a topic's logs, and returns the token of the next, or "".
func (c *Catalog) ListStates(
	ctx context.Context, topic, token string, each func(partition int32, number int64),
) (next string, _ error) {
	listing, err := c.bucket.List(ctx, store.ListRequest{Prefix: topic + "/" + hostedDir + "/", Token: token})
	for _, object := range listing.Objects {
		partition, ok := partitionNumber(path.Base(path.Dir(object.Key)))
		number, err := strconv.ParseInt(strings.TrimSuffix(path.Base(object.Key), ".json"), 10, 64)
		if ok && err == nil {
			each(partition, number)
		}
	}
	return listing.Next, err
}

// AllHostedNames returns, in order, the partitions that have states: those of one topic, or with "" of every topic.
func (c *Catalog) AllHostedNames(ctx context.Context, topic string) (all []ids.Partition, err error) {
	topics := []string{topic}
	if topic == "" {
		if topics, err = c.listDirs(ctx, ""); err != nil {
			return nil, err
		}
	}
	topics = slices.DeleteFunc(topics, func(name string) bool { return ids.CheckTopic(name) != nil })
	var mu sync.Mutex
	err = storeclient.InParallel(topics, func(topic string) error {
		names, err := c.HostedNames(ctx, topic)
		mu.Lock()
		defer mu.Unlock()
		all = append(all, names...)
		return err
	})
	slices.SortStableFunc(all, func(a, b ids.Partition) int { return strings.Compare(a.Topic, b.Topic) })
	return all, err
}
