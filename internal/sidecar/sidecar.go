package sidecar

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"sync/atomic"

	"github.com/gofrs/flock"

	"github.com/tiercel/tiercel/internal/cluster"
	"github.com/tiercel/tiercel/internal/config"
	"github.com/tiercel/tiercel/internal/durable"
	"github.com/tiercel/tiercel/internal/envelope"
	"github.com/tiercel/tiercel/internal/fetch"
	"github.com/tiercel/tiercel/internal/groups"
	"github.com/tiercel/tiercel/internal/hosted"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/keyring"
	"github.com/tiercel/tiercel/internal/limit"
	"github.com/tiercel/tiercel/internal/metrics"
	"github.com/tiercel/tiercel/internal/remote"
	"github.com/tiercel/tiercel/internal/remote/catalog"
	"github.com/tiercel/tiercel/internal/segment"
	"github.com/tiercel/tiercel/internal/tail"
	"github.com/tiercel/tiercel/metadata"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

var identityFormat = envelope.Format{Name: "sidecar identity", Version: 1, MaxBytes: 4096}

var readableFormats = map[string]int32{
	"segment":          int32(segment.Format.Version),
	"hosted_state":     int32(catalog.StateFormat.Version),
	"hosted_claim":     int32(hosted.ClaimFormat.Version),
	"hosted_topic":     int32(catalog.TopicFormat.Version),
	"topic_deletions":  int32(hosted.DeletionsFormat.Version),
	"cluster_snapshot": int32(cluster.Format.Version),
	"identity":         int32(identityFormat.Version),
	"metadata":         metadata.Version,
	"settings":         config.Version,
	"keyring":          keyring.Version,
	"group_offsets":    groups.Version,
	"tail":             tail.Version,
	"summary":          int32(catalog.SummaryFormat.Version),
}

// sidecar holds the parts that have been opened.
type sidecar struct {
	log       *slog.Logger
	metrics   *metrics.Metrics
	settings  *config.Live
	id        string
	spoolDir  string
	budget    *limit.Budget
	priority  *limit.Priority
	tier      *remote.Tier
	logs      *hosted.Logs
	reader    *fetch.Reader
	snapshots *cluster.Stored
	// recorder is nil unless cluster.bootstrap.servers is set.
	recorder *cluster.Recorder
	groups   *groups.Coordinator
	// kafkaStatus is nil unless kafka.listen is set.
	kafkaStatus func() *pb.KafkaListenerStatus

	// stopping ends when shutdown begins.
	stopping context.Context
	ready    atomic.Bool
	closers  []func() error
}

func (s *sidecar) onClose(closer func() error) { s.closers = append(s.closers, closer) }

func (s *sidecar) close() (err error) {
	for _, closer := range slices.Backward(s.closers) {
		err = errors.Join(err, closer())
	}
	return err
}

func (s *sidecar) open(static *config.Static, faults faults) (err error) {
	if err := s.openDataDir(static.Config().DataDir); err != nil {
		return fmt.Errorf("data.dir: %w", err)
	}
	s.settings, err = config.OpenLive(static)
	if err != nil {
		return err
	}
	s.log.Info("settings in force", slog.Any("", s.settings))
	if err := s.serveHTTP(); err != nil {
		return fmt.Errorf("metrics.listen: %w", err)
	}
	s.budget, s.priority = limit.NewBudget(s.settings.Config().MemoryBudgetBytes), limit.NewPriority()
	if err := s.openTier(faults); err != nil {
		return err
	}
	if err := s.checkStore(); err != nil {
		return err
	}
	options := hosted.Options{Settings: s.settings, Tier: s.tier, SidecarID: s.id, Log: s.log}
	if err := s.openGroups(); err == nil {
		options.Groups = s.groups
	} else if s.settings.Config().Kafka.Listen != "" {
		return err
	} else {
		s.log.Warn("consumer groups' offsets are neither shipped nor adopted", "error", err)
	}
	s.logs, err = hosted.Open(options)
	if err != nil {
		return fmt.Errorf("log.dirs: %w", err)
	}
	s.onClose(s.logs.Close)
	s.reader = fetch.New(s.logs, s.tier, s.budget, s.priority)
	s.onClose(s.reader.Close)
	s.metrics.Watch(s.logs, s.tier, s.budget, s.priority)
	return s.openCluster()
}

func (s *sidecar) openDataDir(dir string) error {
	s.spoolDir = filepath.Join(dir, "spool")
	if err := os.MkdirAll(s.spoolDir, 0o700); err != nil {
		return err
	}
	lock := flock.New(filepath.Join(dir, "sidecar.lock"))
	if locked, err := lock.TryLock(); err != nil {
		return err
	} else if !locked {
		return fmt.Errorf("%q is in use by another sidecar", dir)
	}
	s.onClose(lock.Close)

	var identity struct {
		ID ids.ID `json:"id"`
	}
	path := filepath.Join(dir, "sidecar.json")
	text, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		identity.ID = ids.NewID()
		text, err = identityFormat.Encode(identity)
		if err == nil {
			err = errors.Join(durable.WriteFile(path, text), durable.SyncDir(filepath.Dir(dir)))
		}
	} else if err == nil {
		err = identityFormat.Decode(path, text, &identity)
	}
	s.id = identity.ID.String()
	return err
}
