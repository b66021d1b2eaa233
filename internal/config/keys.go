package config

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/agnivade/levenshtein"
)

const (
	envPrefix   = "TIERCEL_"
	maxKeyBytes = 100
)

// The table's rows in order, by every key that start-up accepts, and by the
// key that a topic uses.
var settings, byKey, byTopicKey = indexTable()

func indexTable() (all []*setting, keys, topicKeys map[string]*setting) {
	keys, topicKeys = map[string]*setting{}, map[string]*setting{}
	for _, section := range table {
		for _, s := range section.settings {
			all = append(all, s)
			keys[s.key] = s
			for _, other := range s.also {
				keys[other.key] = s
			}
			if s.topicKey != "" {
				topicKeys[s.topicKey] = s
			}
		}
	}
	return all, keys, topicKeys
}

func envName(key string) string {
	return envPrefix + strings.ToUpper(strings.ReplaceAll(key, ".", "_"))
}

// dotted undoes other ways to spell a key, such as STORE_URL.
func dotted(key string) string {
	return strings.NewReplacer("_", ".", "-", ".").Replace(strings.ToLower(strings.TrimPrefix(key, envPrefix)))
}

// nearest returns the key in known that an unknown key most likely meant.
func nearest(key string, known map[string]*setting) string {
	key = dotted(key[:min(len(key), maxKeyBytes)])
	if s := byTopicKey[key]; s != nil && known[s.key] != nil {
		return s.key
	}
	if s := byKey[key]; s != nil && known[s.topicKey] != nil {
		return s.topicKey
	}
	return slices.MinFunc(slices.Sorted(maps.Keys(known)), func(a, b string) int {
		return levenshtein.ComputeDistance(key, a) - levenshtein.ComputeDistance(key, b)
	})
}

// describeUnknown never shows the key's value, which may be a secret.
func describeUnknown(key, suggestion string) string {
	return fmt.Sprintf("unknown setting %.*q (did you mean %s?)", maxKeyBytes, key, suggestion)
}
