package config

import (
	"fmt"
	"slices"
	"strings"

	"github.com/agnivade/levenshtein"
)

// kafkaFamilies are the first words of the keys in a Kafka broker's server.properties.
var kafkaFamilies = strings.Fields(`
	add advertised allow alter authorizer auto background broker client compression connection connections control
	controlled controller create default delegation delete early fetch group initial inter leader listener listeners log
	max message metadata metric metrics min node num offset offsets password principal process producer queued quota
	remote replica replication request reserved rlmm rsm sasl security server share socket ssl super telemetry transaction
	transactional unclean zookeeper`)

// maxTypoEdits is how far a key may be from one of Tiercel's, and count as a typing mistake.
const maxTypoEdits = 2

// isKafkaKey reports whether an unknown key is more likely Kafka's than a mistyped one of Tiercel's.
func isKafkaKey(key string) bool {
	family, _, _ := strings.Cut(key, ".")
	return slices.Contains(kafkaFamilies, family) && len(key) <= maxKeyBytes && byTopicKey[key] == nil &&
		levenshtein.ComputeDistance(key, nearest(key, byKey)) > maxTypoEdits
}

// asksForCompaction is for an unknown key of the sidecar or of a topic.
func asksForCompaction(key, value string) bool {
	return strings.TrimPrefix(key, "log.") == "cleanup.policy" && strings.Contains(strings.ToLower(value), "compact")
}

func describeCompaction(key string) string {
	return fmt.Sprintf("%s: compact is not supported, since Tiercel never compacts a hosted log", key)
}

func describeKafkaKeys(keys []string) string {
	return "these settings of Kafka's do not apply to Tiercel, and are ignored: " + strings.Join(keys, ", ")
}

// IsTopicDefault reports whether a key of the sidecar is the default of a topic's key.
func IsTopicDefault(key string) bool { return byKey[key] != nil && byKey[key].topicKey != "" }
