package server

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/gofrs/flock"

	"github.com/tiercel/tiercel/internal/cache"
	"github.com/tiercel/tiercel/internal/config"
	"github.com/tiercel/tiercel/internal/durable"
	"github.com/tiercel/tiercel/internal/envelope"
	"github.com/tiercel/tiercel/internal/fetch"
	"github.com/tiercel/tiercel/internal/hosted"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/keyring"
	"github.com/tiercel/tiercel/internal/limit"
	"github.com/tiercel/tiercel/internal/metrics"
	"github.com/tiercel/tiercel/internal/remote"
	"github.com/tiercel/tiercel/internal/segment"
	"github.com/tiercel/tiercel/internal/storeclient"
	"github.com/tiercel/tiercel/metadata"
	"github.com/tiercel/tiercel/store"
)

// storeCheckPatience is how long start-up waits for a store that does not answer.
const storeCheckPatience = 10 * time.Second

var identityFormat = envelope.Format{Name: "sidecar identity", Version: 1, MaxBytes: 4096}

// sidecar is what the services share.
type sidecar struct {
	log      *slog.Logger
	metrics  *metrics.Metrics
	settings *config.Live
	id       string
	spoolDir string
	budget   *limit.Budget
	tier     *remote.Tier
	logs     *hosted.Logs
	reader   *fetch.Reader

	// stopping ends when shutdown begins.
	stopping context.Context
	ready    atomic.Bool
	streams  atomic.Int64
	watches  atomic.Int64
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
	if s.settings, err = config.OpenLive(static); err != nil {
		return err
	}
	s.log.Info("settings in force", slog.Any("", s.settings))
	if err := s.serveHTTP(); err != nil {
		return fmt.Errorf("metrics.listen: %w", err)
	}
	s.budget = limit.NewBudget(s.settings.Config().MemoryBudgetBytes)
	if err := s.openTier(faults); err != nil {
		return err
	}
	if err := s.checkStore(); err != nil {
		return err
	}
	if s.logs, err = hosted.Open(hosted.Options{Settings: s.settings, Tier: s.tier, SidecarID: s.id, Log: s.log}); err != nil {
		return fmt.Errorf("log.dirs: %w", err)
	}
	s.onClose(s.logs.Close)
	s.reader = &fetch.Reader{Logs: s.logs, Tier: s.tier, Budget: s.budget}
	s.metrics.Watch(s.logs, s.tier, s.budget)
	return nil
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
		if text, err = identityFormat.Encode(identity); err == nil {
			err = errors.Join(durable.WriteFile(path, text), durable.SyncDir(filepath.Dir(dir)))
		}
	} else if err == nil {
		err = identityFormat.Decode(path, text, &identity)
	}
	s.id = identity.ID.String()
	return err
}

func (s *sidecar) openTier(faults faults) error {
	c, health := s.settings.Config(), new(remote.Health)
	keys, err := keyring.Open(c.Store.Keyring)
	if err != nil {
		return fmt.Errorf("store.encryption.keyring: %w", err)
	}
	options := storeclient.OptionsOf(c.Store)
	options.Observe = func(operation string, bytes int64, took time.Duration, err error) {
		health.Observe(err)
		s.metrics.StoreRequest(operation, bytes, took, err)
	}
	opened, err := storeclient.Open(s.stopping, options)
	if err != nil {
		return err
	}
	if closer, ok := opened.(io.Closer); ok {
		s.onClose(closer.Close)
	}
	objects := opened
	if faults.wrapBucket != nil {
		objects = faults.wrapBucket(opened)
	}

	// The default store moves with data.dir, and is then still the same.
	source := strings.TrimRight(c.Store.URL, "/")
	if c.Store.URL == "file://"+filepath.Join(c.DataDir, "remote") {
		source = "default"
	}
	meta, err := metadata.Open(metadata.Options{Path: filepath.Join(c.DataDir, "metadata.db"), Source: source, Log: s.log})
	if err != nil {
		return err
	}
	s.onClose(meta.Close)

	copyQuota, fetchQuota := new(limit.Quota), new(limit.Quota)
	setQuotas := func() {
		copyQuota.Set(s.settings.Config().CopyBytesPerSecond)
		fetchQuota.Set(s.settings.Config().FetchBytesPerSecond)
	}
	setQuotas()
	s.settings.OnChange(setQuotas)
	// A copy of the disk has the same sidecar id, but is on another host or path.
	host, _ := os.Hostname()
	uploaderID := ids.HashID(fmt.Appendf(nil, "%q %q %q", s.id, host, c.DataDir))
	s.tier, err = remote.New(remote.Options{
		Uploader: segment.Uploader{
			Bucket: objects, Compression: c.Store.Compression, Keyring: keys, PartBytes: c.Store.PartBytes,
			Concurrency: c.Store.UploadConcurrency, SpoolDir: s.spoolDir, Quota: copyQuota, ID: uploaderID,
		},
		Cache: cache.Options{
			Budget: s.budget, Quota: fetchQuota, MemoryBytes: c.CacheMemoryBytes, DiskBytes: c.CacheDiskBytes,
			DiskDir: c.CacheDir, ReadAheadBytes: c.ReadAheadBytes,
		},
		Metadata: meta, ReadOnly: c.Store.ReadOnly, Health: health, CopyThreads: c.CopyThreads, RefreshPages: c.RefreshPages,
		Check: func(ctx context.Context) (bool, error) {
			report, err := storeclient.Check(ctx, opened, options)
			if err == nil && !report.ConditionalWrites && !c.Store.ReadOnly {
				s.log.Warn("the store lacks conditional writes, so two sidecars that write one key at the same moment are not kept apart")
			}
			return report.ConditionalWrites, err
		},
		Interval: func() time.Duration { return s.settings.Config().TaskInterval },
		OnCopy:   s.metrics.Copied, OnDelete: s.metrics.Deleted, Log: s.log, AroundWrite: faults.aroundMetadataWrite,
	})
	if err != nil {
		return err
	}
	s.onClose(func() error { s.tier.Close(); return nil })
	return nil
}

// checkStore fails for a store that is set up wrongly, and not for one that is down.
func (s *sidecar) checkStore() error {
	if c := s.settings.Config().Store; c.IsDefault {
		s.log.Warn("the store is a directory that shares the local disk, so it is no second copy: set store.url=s3://bucket/prefix for real use", "store.url", c.URL)
	}
	ctx, cancel := context.WithTimeout(s.stopping, storeCheckPatience)
	defer cancel()
	err := s.tier.Ready(ctx)
	if errors.Is(err, store.ErrUnavailable) || errors.Is(err, store.ErrFull) || err != nil && ctx.Err() != nil {
		s.log.Warn("the store is down: existing logs work, and tiering starts once it answers", "error", err)
		return nil
	}
	return err
}
