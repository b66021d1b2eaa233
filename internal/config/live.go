package config

import (
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/tiercel/tiercel/internal/ids"
)

// Live is the settings in force: those of start-up, and those altered since.
// It is a slog.LogValuer of the sidecar's values, with secrets left out.
type Live struct {
	static  *Static
	path    string
	current atomic.Pointer[snapshot]

	mu        sync.Mutex // orders changes; readers never take it
	listeners []func()
}

// snapshot is never changed once published.
type snapshot struct {
	altered alteredFile
	config  Config
	topics  map[string]Topic // those with overrides
}

// OpenLive reads the altered settings in data.dir. It writes nothing until
// Alter is called, which only the process that holds data.dir may do.
func OpenLive(static *Static) (*Live, error) {
	l := &Live{static: static, path: filepath.Join(static.config.DataDir, alteredFileName)}
	altered, err := readAltered(l.path)
	if err != nil {
		return nil, err
	}
	l.publish(altered)
	return l, nil
}

func (l *Live) publish(altered alteredFile) {
	next := &snapshot{altered: altered, config: l.view(altered, "").config(), topics: map[string]Topic{}}
	for name := range altered.Topics {
		next.topics[name] = l.view(altered, name).topicSettings()
	}
	l.current.Store(next)
}

func (l *Live) view(altered alteredFile, topic string) view {
	return view{static: l.static, broker: altered.Broker, topic: altered.Topics[topic]}
}

// Config returns the sidecar's settings. It is cheap enough to call per request.
func (l *Live) Config() Config { return l.current.Load().config }

// Topic returns a topic's settings. It is cheap enough to call per request.
func (l *Live) Topic(name string) Topic {
	now := l.current.Load()
	if topic, ok := now.topics[name]; ok {
		return topic
	}
	return now.config.TopicDefaults
}

// Describe lists a topic's settings by name, or the sidecar's for "".
func (l *Live) Describe(topic string) []Entry {
	return l.view(l.current.Load().altered, topic).describe(topic != "")
}

// LogValue returns the sidecar's values as one group.
func (l *Live) LogValue() slog.Value { return l.view(l.current.Load().altered, "").logValue() }

// Overrides returns the altered keys of a topic, or of the sidecar for "", with
// canonical values.
func (l *Live) Overrides(topic string) map[string]string {
	altered := l.current.Load().altered
	if topic == "" {
		return maps.Clone(altered.Broker)
	}
	return maps.Clone(altered.Topics[topic])
}

// AlteredTopics returns the topics that have overrides, by name.
func (l *Live) AlteredTopics() []string {
	return slices.Sorted(maps.Keys(l.current.Load().altered.Topics))
}

// OnChange has listener called after each change, before Alter returns. Calls
// never overlap. A listener may read the settings, but not alter them.
func (l *Live) OnChange(listener func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.listeners = append(l.listeners, listener)
}

// Alter sets and deletes keys of a topic, or of the sidecar for "": all of
// them, or none. Deleting a key that is not set succeeds.
func (l *Live) Alter(topic string, set map[string]string, del []string, validateOnly bool) (warnings []string, err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if topic != "" {
		if err := ids.CheckTopic(topic); err != nil {
			return nil, invalidf("%w", err)
		}
	}
	before := l.Overrides(topic)
	after, err := applyChanges(topic != "", before, set, del)
	if err != nil {
		return nil, err
	}
	next := l.current.Load().altered.with(topic, after)
	changed := l.view(next, topic)
	// Retention is checked only when a retention key changes. A restart with other settings can leave local retention
	// above total retention. That is capped when it is used, and must not block changes to other keys.
	touched := slices.AppendSeq(slices.Clone(del), maps.Keys(set))
	if len(after) > 0 && slices.ContainsFunc(touched, func(key string) bool { return strings.Contains(key, "retention") }) {
		if err := changed.checkRetention(); err != nil {
			return nil, err
		}
	}
	for key := range set {
		if key == "segment.bytes" || key == "log.segment.bytes" {
			warnings = smallSegments(key, changed.topicSettings())
		}
	}
	if validateOnly || maps.Equal(before, after) {
		return warnings, nil
	}
	if err := next.write(l.path); err != nil {
		return nil, fmt.Errorf("saving the settings: %w", err)
	}
	l.publish(next)
	for _, listener := range l.listeners {
		listener()
	}
	return warnings, nil
}

// applyChanges returns a changed copy of a topic's or the sidecar's overrides.
func applyChanges(forTopic bool, before, set map[string]string, del []string) (map[string]string, error) {
	after := map[string]string{}
	maps.Copy(after, before)
	for _, key := range slices.Sorted(maps.Keys(set)) {
		if asksForCompaction(key, set[key]) {
			return nil, invalidf("%s", describeCompaction(key))
		}
		if isFixed(key) {
			if err := checkFixed(key, set[key]); err != nil {
				return nil, err
			}
			continue
		}
		s, err := findAlterable(forTopic, key)
		if err != nil {
			return nil, err
		}
		if after[key], err = s.field.check(key, set[key], s.sensitive); err != nil {
			return nil, err
		}
	}
	for _, key := range del {
		if _, err := findAlterable(forTopic, key); err != nil && !isFixed(key) {
			return nil, err
		}
		if _, ok := set[key]; ok {
			return nil, invalidf("%s is both set and deleted", key)
		}
		delete(after, key)
	}
	return after, nil
}

func findAlterable(forTopic bool, key string) (*setting, error) {
	known := byKey
	if forTopic {
		known = byTopicKey
	}
	switch s := known[key]; {
	case s == nil && byKey[key] != nil && byKey[key].topicKey == "":
		return nil, invalidf("%s is a setting of the sidecar, not of a topic", key)
	case s == nil && !forTopic && isKafkaKey(key):
		return nil, invalidf("%s is a setting of Kafka's, which does not apply to Tiercel", key)
	case s == nil:
		return nil, invalidError{errors.New(describeUnknown(key, nearest(key, known)))}
	case !s.alterable():
		return nil, invalidf("%s cannot change at run time: set it at start-up", key)
	case !forTopic && key != s.key:
		return nil, invalidf("%s cannot change at run time: alter %s", key, s.key)
	default:
		return s, nil
	}
}
