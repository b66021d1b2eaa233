package kafkaapi

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/tiercel/tiercel/internal/auth"
	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/remote/catalog"
	"github.com/tiercel/tiercel/localog"
	"github.com/tiercel/tiercel/localog/batch"
)

// codeOf is the one place where errors get Kafka's codes. Whatever is not the client's
// doing is damage or an outage. A hole is damage: a client would skip what is out of range.
func codeOf(err error) *kerr.Error {
	if code, ok := errors.AsType[*kerr.Error](err); ok {
		return code
	}
	switch kind := errkind.KindOf(err); {
	case errors.Is(err, catalog.ErrHole), kind == errkind.DataLoss:
		return kerr.CorruptMessage
	case kind == errkind.OutOfRange:
		return kerr.OffsetOutOfRange
	case kind == "" && (errors.Is(err, localog.ErrCorrupt) || errors.Is(err, batch.ErrCorrupt)):
		return kerr.CorruptMessage
	}
	return kerr.KafkaStorageError
}

// isFailure reports whether an error is the sidecar's, and not the client's.
func isFailure(err error) bool {
	_, refused := errors.AsType[*refusal](err)
	return err != nil && !refused && (codeOf(err) == kerr.CorruptMessage || codeOf(err) == kerr.KafkaStorageError)
}

// code returns the code to send for the outcome of a topic or partition, and reports a failure.
// outage stands in for KAFKA_STORAGE_ERROR, which not every request and version may carry.
func (s *Server) code(c *call, subject any, err error, outage *kerr.Error) int16 {
	if err == nil {
		return 0
	}
	code := codeOf(err)
	if isFailure(err) && c.ctx.Err() == nil && !errors.Is(err, context.Canceled) {
		if errors.Is(err, context.DeadlineExceeded) {
			err = fmt.Errorf("the store has not answered in time: %w", err)
		}
		s.Metrics.Failed(code == kerr.CorruptMessage)
		s.noteProblem("a Kafka request failed", fmt.Errorf("%s of %v: %w", c.request, subject, err))
	}
	if code == kerr.KafkaStorageError {
		code = outage
	}
	s.Metrics.Answered(c.request, code.Message)
	return code.Code
}

// storageError returns the code for an outage. Versions before firstVersion do not know Kafka's own.
func storageError(version, firstVersion int16) *kerr.Error {
	if version < firstVersion {
		return kerr.NotLeaderForPartition
	}
	return kerr.KafkaStorageError
}

// may fails whether or not the topic exists, so that the answer gives nothing away.
func (s *Server) may(c *call, operation auth.Operation, topic string) error {
	if c.rights.Topic(operation, topic) {
		return nil
	}
	reason := fmt.Sprintf("%s needs the %s right to %.260q", c.request, operation, topic)
	s.Guard.LogDenial(c.connection.socket.RemoteAddr(), reason)
	return refuse(kerr.TopicAuthorizationFailed, "%s", reason)
}

// Problem is a failed request, or a fault that closed a connection.
type Problem struct {
	Err error
	At  time.Time
}

// noteProblem is the only way in which the cause gets out, since Kafka's replies carry just a code.
func (s *Server) noteProblem(message string, err error) {
	s.problem.Store(&Problem{err, time.Now()})
	s.warnings.Do(func() { s.Log.Warn(message, "error", err) })
}

// Status returns the number of open connections, and the last problem or nil.
func (s *Server) Status() (connections int64, last *Problem) {
	last = s.problem.Load()
	if at, err := s.Groups.LastFailure(); err != nil && (last == nil || at.After(last.At)) {
		last = &Problem{err, at}
	}
	return s.connections.Load(), last
}
