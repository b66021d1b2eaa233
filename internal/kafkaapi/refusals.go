package kafkaapi

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/tiercel/tiercel/internal/config"
	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/hosted"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/producers"
	"github.com/tiercel/tiercel/internal/remote/catalog"
	"github.com/tiercel/tiercel/localog"
)

// maxMessageBytes keeps a reply with many errors near the memory that its entries were charged.
const maxMessageBytes = 400

// refusal is an error that is the client's doing, with the reason that it is told.
type refusal struct {
	code   *kerr.Error
	reason string
}

func refuse(code *kerr.Error, format string, args ...any) error {
	return &refusal{code, fmt.Sprintf(format, args...)}
}

func (r *refusal) Error() string { return r.reason }
func (r *refusal) Unwrap() error { return r.code }

// refusalCode returns the code for a change that the core refused, or nil if it failed for another reason.
func refusalCode(err error) *kerr.Error {
	switch {
	case errors.Is(err, producers.ErrOutOfOrder):
		return kerr.OutOfOrderSequenceNumber
	case errors.Is(err, producers.ErrOldEpoch):
		return kerr.InvalidProducerEpoch
	case errors.Is(err, localog.ErrTooLarge):
		return kerr.MessageTooLarge
	case errors.Is(err, localog.ErrInvalidBatch):
		return kerr.InvalidRecord
	case errors.Is(err, hosted.ErrNoTopic):
		return kerr.UnknownTopicOrPartition
	case errors.Is(err, hosted.ErrNoMorePartitions):
		return kerr.InvalidPartitions
	case errors.Is(err, config.ErrInvalid):
		return kerr.InvalidConfig
	case errkind.Exists.Has(err):
		return kerr.TopicAlreadyExists
	case errkind.Precondition.Has(err):
		// Clients give up on this code at once, and show the message.
		return kerr.PolicyViolation
	}
	return nil
}

// outcome is code for a request that changes something, whose reply also has a place for the reason.
func (s *Server) outcome(c *call, subject any, err error, outage *kerr.Error) (code int16, message *string) {
	if err == nil {
		return 0, nil
	}
	text := err.Error()
	message = new(strings.ToValidUTF8(text[:min(len(text), maxMessageBytes)], ""))
	if refused := refusalCode(err); refused != nil {
		err = &refusal{refused, text}
	}
	if errors.Is(err, kerr.PolicyViolation) || errors.Is(err, errTransactional) {
		// Some versions of requests carry no message, and some clients show none.
		s.noteProblem("a Kafka request was refused", fmt.Errorf("%s of %.300v: %w", c.request, subject, err))
	}
	code = s.code(c, subject, err, outage)
	if isFailure(err) {
		return outage.Code, message // CORRUPT_MESSAGE would blame the client's batch for damage here.
	}
	return code, message
}

// checkWritable fails unless a partition belongs to a hosted topic. Whether this sidecar may
// own its log is for the core to find out.
func (s *Server) checkWritable(ctx context.Context, p ids.Partition) error {
	if err := s.Tier.Catalog.Writable(); err != nil {
		return err
	}
	if p.Number < 0 || ids.CheckTopic(p.Topic) != nil || s.Logs.Deleting(p.Topic) {
		return kerr.UnknownTopicOrPartition
	}
	if log, err := s.Logs.Hosted(p); log != nil || err != nil {
		return err
	}
	layout, err := s.directory.Locating(ctx, p)
	if err == nil {
		err = checkHosted(p.Topic, layout)
	}
	if err == nil && int64(p.Number) >= layout.Partitions {
		err = kerr.UnknownTopicOrPartition
	}
	return err
}

func checkHosted(topic string, layout catalog.Layout) error {
	if layout.Partitions == 0 {
		return kerr.UnknownTopicOrPartition
	} else if !layout.Hosted {
		return refuse(kerr.PolicyViolation,
			"topic %s is a broker's history, which Tiercel only serves to readers: change it through that broker", topic)
	}
	return nil
}
