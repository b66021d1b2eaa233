package hosted

import (
	"maps"
	"slices"
	"strconv"

	"github.com/tiercel/tiercel/internal/config"
	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/remote/catalog"
	"github.com/tiercel/tiercel/localog"
)

func retentionOf(t config.Topic) catalog.Retention {
	return catalog.Retention{Ms: t.RetentionMs, Bytes: t.RetentionBytes}
}

// shorter returns the settings by which here would delete what before kept, with
// the values that they had.
func shorter(here, before catalog.Retention) map[string]string {
	keys := map[string]string{}
	for key, limits := range map[string][2]int64{"retention.ms": {here.Ms, before.Ms}, "retention.bytes": {here.Bytes, before.Bytes}} {
		if limits[0] >= 0 && (limits[1] < 0 || limits[0] < limits[1]) {
			keys[key] = strconv.FormatInt(limits[1], 10)
		}
	}
	return keys
}

// checkRetention refuses to bring a log under a topic setting that would cut it.
func (ls *Logs) checkRetention(p ids.Partition, state *catalog.LogState) error {
	own := ls.Settings.Overrides(p.Topic)
	for key, before := range shorter(retentionOf(ls.Settings.Topic(p.Topic)), state.Retention) {
		if value, set := own[key]; set {
			return errkind.Precondition.Errorf("%s has been kept under %s=%s, and the topic has %s here, which would delete its records: raise that first", p, key, before, value)
		}
	}
	return nil
}

// hostsOthers reports whether the topic's settings here govern another log. For one
// that is damaged, whose owner cannot be told, the caller gives the answer.
func (ls *Logs) hostsOthers(p ids.Partition, ifDamaged bool) bool {
	return slices.ContainsFunc(ls.manager.Partitions(), func(other localog.Partition) bool {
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
func (ls *Logs) importSettings(p ids.Partition, state *catalog.LogState, hostsOthers bool) error {
	own, wanted := ls.Settings.Overrides(p.Topic), map[string]string{}
	if !hostsOthers {
		maps.Copy(wanted, state.Overrides)
	}
	maps.Copy(wanted, shorter(retentionOf(ls.Settings.Topic(p.Topic)), state.Retention))
	maps.DeleteFunc(wanted, func(key, _ string) bool { _, set := own[key]; return set })
	if len(wanted) == 0 {
		return nil
	}
	if _, err := ls.Settings.Alter(p.Topic, wanted, nil, false); err != nil {
		return errkind.Precondition.Errorf("the stored settings of topic %s do not fit this sidecar's: %w", p.Topic, err)
	}
	ls.Log.Info("topic settings taken from the store", "topic", p.Topic, "settings", wanted)
	return nil
}

// forgetSettings drops a topic's altered settings with its last log, as Kafka does.
func (ls *Logs) forgetSettings(p ids.Partition) error {
	keys := slices.Collect(maps.Keys(ls.Settings.Overrides(p.Topic)))
	for _, other := range ls.manager.Partitions() {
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
