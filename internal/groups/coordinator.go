// Package groups coordinates consumer groups by Kafka's classic protocol, and keeps their committed offsets.
// It knows no wire format.
//
// Members live in memory, so they join again after a restart. A commit or a deletion that returns nil has been synced
// to the offsets file, and is not visible before that. One that fails may still be found there after a restart.
//
// A Coordinator is safe for concurrent use. It copies the bytes that it keeps. Callers must not change the bytes that
// it returns.
package groups

import (
	"cmp"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"golang.org/x/time/rate"

	"github.com/tiercel/tiercel/internal/durable"
	"github.com/tiercel/tiercel/internal/vfs"
)

// Options are the arguments of Open.
type Options struct {
	// Path names the offsets file.
	Path string
	// Retention returns how long unused offsets are kept.
	Retention func() time.Duration
	// SubscribedTopics reads the topics from a consumer's protocol metadata, and reports whether it could.
	SubscribedTopics func(metadata []byte) (topics []string, ok bool)
	Log              *slog.Logger
}

// Coordinator holds all the groups of a sidecar.
type Coordinator struct {
	retention              func() time.Duration
	subscribedTopics       func([]byte) ([]string, bool)
	log                    *slog.Logger
	logRefusal, logFailure rate.Sometimes
	limits                 limits
	file                   *offsetsFile
	writer                 sync.WaitGroup

	// mu guards the rest, and every group. It is never held while the file is written.
	mu     sync.Mutex
	closed bool
	groups map[string]*group
	expiry alarm
	// members and memberBytes include pending members. offsetBytes includes commits that are being written.
	members                  int
	memberBytes, offsetBytes int64
	queue                    []*write
	writing                  bool
	failure                  error
	failedAt                 time.Time
	onChange                 func()

	commits, failedCommits, rebalances int64
}

// Open reads the offsets file, if there is one yet. It refuses one that is damaged or of a newer version.
func Open(options Options) (*Coordinator, error) { return openIn(durable.Disk, options) }

func openIn(disk vfs.FS, options Options) (*Coordinator, error) {
	c := &Coordinator{
		retention: options.Retention, subscribedTopics: options.SubscribedTopics, log: options.Log,
		logRefusal: rate.Sometimes{Interval: 10 * time.Second}, logFailure: rate.Sometimes{Interval: 10 * time.Second},
		limits: defaultLimits, groups: map[string]*group{}, onChange: func() {},
	}
	file, err := readOffsetsFile(disk, options.Path, c.load)
	if err != nil {
		return nil, fmt.Errorf("%q: %w", options.Path, err)
	}
	c.file = file
	c.mu.Lock()
	defer c.mu.Unlock()
	// The first check waits as long as any other, so that members can return before their offsets expire.
	c.setAlarm(&c.expiry, expiryInterval, c.expire)
	return c, nil
}

func (c *Coordinator) load(stored change) {
	g := c.groups[stored.group]
	if g == nil {
		g = c.addGroup(stored.group)
	}
	g.apply(stored)
	if stored.drop {
		delete(c.groups, g.id)
		return
	}
	g.protocolType = g.saved.protocolType
	// A group that had members when the sidecar stopped counts as empty from now.
	g.emptySince = cmp.Or(g.saved.emptySince, time.Now().UnixMilli())
}

// Close answers the members that are waiting, finishes the writes that have begun, and closes the file.
func (c *Coordinator) Close() error {
	c.mu.Lock()
	c.closed = true
	c.expiry.stop()
	for _, g := range c.groups {
		g.deadline.stop()
		for id := range g.pending {
			g.removePending(id)
		}
		for _, m := range g.members {
			m.session.stop()
			m.failWaiting(ErrClosed)
		}
	}
	c.mu.Unlock()
	c.writer.Wait()
	return c.file.close()
}

// Stats describes a Coordinator. The totals count from Open.
type Stats struct {
	Groups, Members int64
	// Commits counts the commits that were synced, and FailedCommits those that met a limit or a failing disk.
	Commits, FailedCommits int64
	Rebalances             int64
}

// Stats returns the current figures.
func (c *Coordinator) Stats() Stats {
	c.mu.Lock()
	defer c.mu.Unlock()
	stats := Stats{
		Groups: int64(len(c.groups)), Commits: c.commits, FailedCommits: c.failedCommits, Rebalances: c.rebalances,
	}
	for _, g := range c.groups {
		stats.Members += int64(len(g.members))
	}
	return stats
}

// LastFailure returns the last write that failed or commit that met a limit, if there has been one.
func (c *Coordinator) LastFailure() (at time.Time, _ error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.failedAt, c.failure
}

// find returns the group, or the error given if there is none. The caller holds mu.
func (c *Coordinator) find(id string, ifMissing error) (*group, error) {
	if c.closed {
		return nil, ErrClosed
	}
	if g := c.groups[id]; g != nil {
		return g, nil
	}
	return nil, ifMissing
}

// findOrAdd returns an error of the given kind if there is no room for a new group. The caller holds mu.
func (c *Coordinator) findOrAdd(id string, ifFull error) (*group, error) {
	if len(id) > maxNameBytes {
		return nil, ErrInvalidGroupID
	}
	if g, err := c.find(id, nil); g != nil || err != nil {
		return g, err
	}
	if len(c.groups) >= c.limits.groups {
		for _, g := range c.groups {
			g.forgetIfUnused()
		}
	}
	if len(c.groups) >= c.limits.groups {
		return nil, c.refuse(ifFull, id, "there may be %d groups", c.limits.groups)
	}
	return c.addGroup(id), nil
}

// alarm is a timer whose work runs under the coordinator's lock, and never after it was stopped or set again.
type alarm struct{ timer *time.Timer }

func (a *alarm) stop() {
	if a.timer != nil {
		a.timer.Stop()
		a.timer = nil
	}
}

// setAlarm replaces the alarm's time and work. The caller holds mu.
func (c *Coordinator) setAlarm(a *alarm, after time.Duration, work func()) {
	a.stop()
	var timer *time.Timer
	timer = time.AfterFunc(after, func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		if a.timer == timer {
			a.timer = nil
			work()
		}
	})
	a.timer = timer
}
