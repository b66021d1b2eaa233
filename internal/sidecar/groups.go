package sidecar

import (
	"fmt"
	"path/filepath"
	"time"

	"github.com/tiercel/tiercel/internal/groups"
	"github.com/tiercel/tiercel/internal/kafkaapi"
)

const offsetsFileName = "group-offsets"

// openGroups opens the consumer groups of the Kafka listener. It does so without a listener too,
// since an adoption may bring offsets that a later one needs.
func (s *sidecar) openGroups() (err error) {
	s.groups, err = groups.Open(groups.Options{
		Path:             filepath.Join(s.settings.Config().DataDir, offsetsFileName),
		Retention:        func() time.Duration { return s.settings.Config().Kafka.OffsetsRetention },
		SubscribedTopics: kafkaapi.SubscribedTopics,
		Log:              s.log,
	})
	if err != nil {
		return fmt.Errorf("consumer groups' offsets: %w", err)
	}
	s.onClose(s.groups.Close)
	return nil
}
