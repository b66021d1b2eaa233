package catalog

import (
	"context"
	"fmt"

	"github.com/tiercel/tiercel/internal/envelope"
	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/hosted/logstate"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/store"
)

// StateFormat is that of a hosted log's state. Only a log with remote.tail.ack is written in version 2,
// which differs in nothing else. That keeps a release which knows no tail from adopting it.
var StateFormat = envelope.Format{Name: "hosted log state", Version: 2, MaxBytes: 8 << 20}

// LogState is what the bucket knows of a hosted log.
type LogState = logstate.State

const hostedDir = "hosted"

func statesOf(name ids.Partition) series {
	return series(fmt.Sprintf("%s/%s/%d/", name.Topic, hostedDir, name.Number))
}

// GetState reads and checks the state at one key of the log of that name.
func GetState(ctx context.Context, bucket store.Bucket, name ids.Partition, key string) (*LogState, error) {
	state := new(LogState)
	if err := StateFormat.Get(ctx, bucket, key, state); err != nil {
		return nil, err
	}
	if key != statesOf(name).key(state.Number) || len(state.Epochs) == 0 || !state.Epochs.Ascends() ||
		state.StartOffset < 0 {
		return nil, errkind.DataLoss.Errorf("%s is damaged: its number, epochs or start offset are impossible", key)
	}
	return state, nil
}

// ReadState returns the newest state of the log of that name, or nil.
func (c *Catalog) ReadState(ctx context.Context, name ids.Partition) (state *LogState, err error) {
	err = c.readNewest(ctx, statesOf(name), func(key string) (err error) {
		state, err = GetState(ctx, c.bucket, name, key)
		return err
	})
	return state, err
}

// CheckState fails with ErrConflict unless number is that of the newest state.
func (c *Catalog) CheckState(ctx context.Context, name ids.Partition, number int64) error {
	_, err := c.checkNewest(ctx, statesOf(name), number)
	return err
}

// WriteState adds a state to the series. After ErrConflict, or any other error,
// ReadState tells whether it was written.
func (c *Catalog) WriteState(ctx context.Context, name ids.Partition, state *LogState) error {
	defer c.directory.Load().noteState(name, state)
	format := StateFormat
	if !state.RemoteAck {
		format.Version = 1
	}
	return c.add(ctx, statesOf(name), state.Number, format, state)
}

// reap has a background pass delete what is left of the logs that a state lists as deleted.
func (c *Catalog) reap(name ids.Partition, state *LogState) error {
	if state == nil || c.options.ReadOnly {
		return nil
	}
	for _, name.TopicID = range state.Deleted {
		summary, err := c.meta.Summary(KeyOf(name, true))
		if err == nil && summary.Segments > 0 {
			err = c.Write(func() error { return c.meta.StartPartitionDelete(summary.Partition) })
			c.options.Writer.Kick()
		}
		if err != nil {
			return err
		}
	}
	return nil
}
