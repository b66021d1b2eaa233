package sidecar

import (
	"fmt"
	"path/filepath"
	"time"

	"github.com/tiercel/tiercel/internal/groups"
	"github.com/tiercel/tiercel/internal/kafkaapi"
)

const offsetsFileName = "group-offsets"

// openGroups opens the consumer groups of the Kafka listener.
func (s *sidecar) openGroups() (*groups.Coordinator, error) {
	coordinator, err := groups.Open(groups.Options{
		Path:             filepath.Join(s.settings.Config().DataDir, offsetsFileName),
		Retention:        func() time.Duration { return s.settings.Config().Kafka.OffsetsRetention },
		SubscribedTopics: kafkaapi.SubscribedTopics,
		Log:              s.log,
	})
	if err != nil {
		return nil, fmt.Errorf("consumer groups' offsets: %w", err)
	}
	s.onClose(coordinator.Close)
	s.metrics.WatchGroups(coordinator)
	return coordinator, nil
}
