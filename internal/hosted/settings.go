package hosted

import (
	"maps"
	"slices"

	"github.com/tiercel/tiercel/internal/config"
	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/hosted/logstate"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/localog"
)

func retentionOf(t config.Topic) logstate.Retention {
	return logstate.Retention{Ms: t.RetentionMs, Bytes: t.RetentionBytes}
}

func (ls *Logs) localConfig(topic string) localog.Config {
	t := ls.Settings.Topic(topic)
	return localog.Config{
		SegmentBytes: t.SegmentBytes, SegmentMs: t.SegmentMs, SegmentJitterMs: t.SegmentJitterMs,
		SegmentIndexBytes: t.SegmentIndexBytes, IndexIntervalBytes: t.IndexIntervalBytes,
		MaxMessageBytes: t.MaxMessageBytes, FlushMessages: t.FlushMessages, FlushMs: t.FlushMs,
	}
}

func (ls *Logs) applySettings() {
	for _, l := range ls.All() {
		l.applySettings()
	}
	ls.Kick()
}

func (l *Log) applySettings() {
	if err := l.local.SetConfig(l.logs.localConfig(l.Partition.Topic)); err != nil && l.local.Err() == nil {
		l.report(err)
	}
	l.applyTailSettings()
}

// recoverSettings is for a new data.dir: the altered settings were lost with the old one.
func (l *Log) recoverSettings(state *logstate.State) error {
	if state == nil || state.Owner == l.logs.SidecarID {
		return nil
	}
	// A damaged log beside this one had the same settings.
	return l.logs.importSettings(l.Partition, state, l.logs.hostsOthers(l.Partition, false))
}

// checkRetention refuses to bring a log under a topic setting that would delete its records.
func (ls *Logs) checkRetention(p ids.Partition, state *logstate.State) error {
	own := ls.Settings.Overrides(p.Topic)
	for key, before := range retentionOf(ls.Settings.Topic(p.Topic)).ShorterThan(state.Retention) {
		if value, set := own[key]; set {
			return errkind.Precondition.Errorf("%s has been kept under %s=%s, and the topic has %s here, "+
				"which would delete its records: raise that first", p, key, before, value)
		}
	}
	return nil
}

// hostsOthers reports whether the topic's settings here apply to another log than p.
// The owner of a damaged log is not known, so for such a log the answer is ifDamaged.
func (ls *Logs) hostsOthers(p ids.Partition, ifDamaged bool) bool {
	return slices.ContainsFunc(ls.disk.Partitions(), func(other localog.Partition) bool {
		if other.Topic != p.Topic || other.Index == p.Number {
			return false
		}
		l := ls.find(nameOf(other))
		if l == nil || l.claim.Load().damage != nil {
			return ifDamaged
		}
		c := l.claim.Load()
		return c.State != nil && c.State.Owner == ls.SidecarID && !l.removed()
	})
}

// importSettings gives a topic the settings that a log had elsewhere. It never
// shortens the retention of that log, or of another that is here.
func (ls *Logs) importSettings(p ids.Partition, state *logstate.State, hostsOthers bool) error {
	own, wanted := ls.Settings.Overrides(p.Topic), map[string]string{}
	if !hostsOthers {
		wanted = state.Settings()
	}
	maps.Copy(wanted, retentionOf(ls.Settings.Topic(p.Topic)).ShorterThan(state.Retention))
	// Producers that were promised the bucket keep that promise, also if it came from the former owner's default.
	if state.RemoteAck && !ls.Settings.Topic(p.Topic).RemoteTailAck {
		wanted["remote.tail.ack"] = "true"
	}
	maps.DeleteFunc(wanted, func(key, _ string) bool { _, set := own[key]; return set })
	if len(wanted) == 0 {
		return nil
	}
	if _, err := ls.Settings.Alter(p.Topic, wanted, nil, false); err != nil {
		return errkind.Precondition.Errorf("the stored settings of topic %s do not fit this sidecar's: %w",
			p.Topic, err)
	}
	ls.Log.Info("topic settings taken from the store", "topic", p.Topic, "settings", wanted)
	return nil
}

// forgetSettings drops a topic's altered settings with its last log, as Kafka does.
func (ls *Logs) forgetSettings(p ids.Partition) error {
	keys := slices.Collect(maps.Keys(ls.Settings.Overrides(p.Topic)))
	for _, other := range ls.disk.Partitions() {
		if other.Topic == p.Topic && other.Index != p.Number {
			return nil
		}
	}
	if len(keys) == 0 {
		return nil
	}
	_, err := ls.Settings.Alter(p.Topic, nil, keys, false)
	return err
}
