package config

import (
	"cmp"
	"log/slog"
	"slices"
)

// Source is where a value comes from. The numbers are those of the API's
// ConfigSource.
type Source int32

// The sources, strongest first.
const (
	SourceTopic Source = iota + 1
	SourceBroker
	SourceStatic
	SourceDefault
)

// Synonym is the value that one source gives a setting.
type Synonym struct {
	Name, Value string
	Source      Source
}

// Entry describes a setting. A sensitive one's values are empty.
type Entry struct {
	Name, Value string
	Kind        Kind
	Source      Source
	Sensitive   bool
	ReadOnly    bool
	Synonyms    []Synonym // strongest first
}

// view holds the values from every source that applies to the sidecar, or to one topic.
type view struct {
	static        *Static
	broker, topic map[string]string // altered, canonical values
}

// values returns the value that each source gives a setting, strongest first.
func (v view) values(s *setting) []value {
	var values []value
	if text, ok := v.topic[s.topicKey]; ok {
		values = append(values, value{Synonym{s.topicKey, text, SourceTopic}, text})
	}
	if text, ok := v.broker[s.key]; ok {
		values = append(values, value{Synonym{s.key, text, SourceBroker}, text})
	}
	values = append(values, v.static.given[s]...)
	text := v.static.defaults[s]
	// A client's lookup must not create a hosted topic under a name that the cluster has not tiered yet.
	if s.key == "auto.create.topics.enable" &&
		v.inForce(byKey["store.aiven.url"]).canonical+v.inForce(byKey["cluster.bootstrap.servers"]).canonical != "" {
		text = "false"
	}
	return append(values, value{Synonym{s.key, text, SourceDefault}, text})
}

func (v view) inForce(s *setting) value { return v.values(s)[0] }

func (v view) config() Config {
	var c Config
	for _, s := range settings {
		s.field.assign(&c, v.inForce(s).canonical)
	}
	c.Store.IsDefault = v.inForce(byKey["store.url"]).Source == SourceDefault
	if c.Store.SSE == "none" {
		c.Store.SSE = ""
	}
	c.TopicDefaults = v.topicSettings()
	return c
}

func (v view) topicSettings() Topic {
	var c Config
	for _, s := range byTopicKey {
		s.field.assign(&c, v.inForce(s).canonical)
	}
	t := c.TopicDefaults
	// The default store is on the same disk, so a second copy there protects nothing.
	if v.inForce(byKey["store.url"]).Source == SourceDefault && v.inForce(byKey["log.remote.tail.ms"]).Source == SourceDefault {
		t.RemoteTailMs = unlimited
	}
	if t.LocalRetentionBytes == inherit || exceeds(t.LocalRetentionBytes, t.RetentionBytes) {
		t.LocalRetentionBytes = t.RetentionBytes
	}
	if t.LocalRetentionMs == inherit || exceeds(t.LocalRetentionMs, t.RetentionMs) {
		t.LocalRetentionMs = t.RetentionMs
	}
	return t
}

func exceeds(local, total int64) bool {
	return total != unlimited && (local == unlimited || local > total)
}

func (v view) describe(forTopic bool) []Entry {
	var entries []Entry
	for _, s := range settings {
		name := s.key
		if forTopic {
			name = s.topicKey
		}
		if name == "" {
			continue
		}
		values := v.values(s)
		entry := Entry{Name: name, Kind: s.field.kind, Source: values[0].Source, Sensitive: s.sensitive, ReadOnly: !s.alterable()}
		if !s.sensitive {
			entry.Value = values[0].canonical
		}
		for _, each := range values {
			if s.sensitive {
				each.Value = ""
			}
			entry.Synonyms = append(entry.Synonyms, each.Synonym)
		}
		entries = append(entries, entry)
	}
	slices.SortFunc(entries, func(a, b Entry) int { return cmp.Compare(a.Name, b.Name) })
	return entries
}

func (v view) logValue() slog.Value {
	var attrs []slog.Attr
	for _, s := range settings {
		text := v.inForce(s).canonical
		if s.sensitive && text != "" {
			text = hidden
		}
		attrs = append(attrs, slog.String(s.key, text))
	}
	return slog.GroupValue(attrs...)
}
