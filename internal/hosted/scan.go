package hosted

import (
	"context"
	"time"
)

// stateScan is the slow check of the logs that have a journal. It finds an adoption by a release that
// writes no fence. It lists one page of one topic's states in each pass, however many logs there are.
type stateScan struct {
	topic, token string
	// before has each log's state number when the topic's listing began, and newest what that has shown.
	before map[*Log]int64
	newest map[int32]int64
	// done has the time at which each topic was last listed.
	done map[string]time.Time
}

func (ls *Logs) scanStates(ctx context.Context) (err error) {
	scan := &ls.scan
	if scan.token == "" && !ls.startScan() {
		return nil
	}
	token, err := ls.catalog.ListStates(ctx, scan.topic, scan.token, func(partition int32, number int64) {
		scan.newest[partition] = max(scan.newest[partition], number)
	})
	if scan.token = token; err != nil || token != "" {
		return err
	}
	scan.done[scan.topic] = ls.tails.Now()
	for l, before := range scan.before {
		if newest := scan.newest[l.Partition.Number]; newest < before || newest > l.state().Number {
			l.suspect.Store(true)
			l.watching.Kick()
		}
	}
	return nil
}

// startScan picks the topic that has waited longest. Time counts idlePasses-fold for one that has grown.
func (ls *Logs) startScan() bool {
	scan, now := &ls.scan, ls.tails.Now()
	byTopic, grown := map[string][]*Log{}, map[string]bool{}
	for _, l := range ls.All() {
		if c := l.claim.Load(); c.Owning() && !c.State.Journal.IsZero() && l.checkedOnce.Load() && !l.removed() {
			byTopic[l.Partition.Topic] = append(byTopic[l.Partition.Topic], l)
			grown[l.Partition.Topic] = grown[l.Partition.Topic] || l.local.Offsets().End != l.scannedEnd
		}
	}
	done, longest := map[string]time.Time{}, time.Duration(-1)
	for topic := range byTopic {
		if done[topic] = scan.done[topic]; done[topic].IsZero() {
			done[topic] = now
		}
		waited := now.Sub(done[topic])
		if grown[topic] {
			waited = (waited + 1) * idlePasses
		}
		if waited > longest {
			scan.topic, longest = topic, waited
		}
	}
	scan.done, scan.before, scan.newest = done, map[*Log]int64{}, map[int32]int64{}
	for _, l := range byTopic[scan.topic] {
		scan.before[l], l.scannedEnd = l.state().Number, l.local.Offsets().End
	}
	return len(scan.before) > 0
}
