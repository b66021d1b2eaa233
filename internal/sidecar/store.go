package sidecar

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/tiercel/tiercel/internal/aiven"
	"github.com/tiercel/tiercel/internal/cache"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/keyring"
	"github.com/tiercel/tiercel/internal/limit"
	"github.com/tiercel/tiercel/internal/remote"
	"github.com/tiercel/tiercel/internal/remote/catalog"
	"github.com/tiercel/tiercel/internal/segment"
	"github.com/tiercel/tiercel/internal/storeclient"
	"github.com/tiercel/tiercel/metadata"
	"github.com/tiercel/tiercel/store"
)

// storeCheckTimeout is how long start-up waits for a store that does not answer.
const storeCheckTimeout = 10 * time.Second

func (s *sidecar) openTier(faults faults) error {
	c, health := s.settings.Config(), new(storeclient.Health)
	keys, err := keyring.Open(c.Store.Keyring)
	if err != nil {
		return fmt.Errorf("store.encryption.keyring: %w", err)
	}
	options := storeclient.OptionsOf(c.Store)
	options.Observe = func(operation string, bytes int64, took time.Duration, err error) {
		health.Observe(err)
		s.metrics.StoreRequest(operation, bytes, took, err)
	}
	foreign, err := aiven.Open(s.stopping, c, options)
	if err != nil {
		return err
	}
	s.onClose(foreign.Close)
	// A read-only sidecar creates no store, but it needs none of its own to serve Aiven's segments.
	if foreign != nil && c.Store.IsDefault {
		if err := os.MkdirAll(filepath.Join(c.DataDir, "remote"), 0o700); err != nil {
			return fmt.Errorf("data.dir: %w", err)
		}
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
	objects = foreign.Over(objects)

	// The default store lies inside data.dir, so it stays the same store when data.dir moves.
	source := strings.TrimRight(c.Store.URL, "/")
	if c.Store.URL == "file://"+filepath.Join(c.DataDir, "remote") {
		source = "default"
	}
	meta, err := metadata.Open(metadata.Options{
		Path: filepath.Join(c.DataDir, "metadata.db"), Source: source, Server: storeclient.Server(opened), Log: s.log,
	})
	if err != nil {
		return err
	}
	s.onClose(meta.Close)

	copyQuota, fetchQuota := new(limit.Quota), new(limit.Quota)
	setQuotas := func() {
		copyQuota.Set(s.settings.Config().CopyBytesPerSecond)
		fetchQuota.Set(s.settings.Config().FetchBytesPerSecond)
		s.priority.Enable(s.settings.Config().LivePriority)
	}
	setQuotas()
	s.settings.OnChange(setQuotas)
	// A copy of the disk has the same sidecar id, but is on another host or path.
	host, _ := os.Hostname()
	uploaderID := ids.HashID(fmt.Appendf(nil, "%q %q %q", s.id, host, c.DataDir))
	s.tier, err = remote.New(remote.Options{
		Options: catalog.Options{
			Uploader: segment.Uploader{
				Bucket: objects, Compression: c.Store.Compression, Keyring: keys, PartBytes: c.Store.PartBytes,
				Concurrency: c.Store.UploadConcurrency, SpoolDir: s.spoolDir, Quota: copyQuota, ID: uploaderID,
				StorageClass: c.Store.StorageClass,
			},
			Metadata: meta, ReadOnly: c.Store.ReadOnly, Health: health, RefreshPages: c.RefreshPages,
			Check: func(ctx context.Context) (bool, error) {
				report, err := storeclient.Check(ctx, opened, options)
				if err == nil {
					err = s.checkAiven(ctx, foreign)
				}
				if err == nil {
					s.log.Info("the store passed its check")
				}
				if err == nil && !report.ConditionalWrites && !c.Store.ReadOnly {
					s.log.Warn("the store lacks conditional writes, so two sidecars that write one key at the same moment are not kept apart")
				}
				return report.ConditionalWrites, err
			},
			Interval: func() time.Duration { return s.settings.Config().TaskInterval },
			Log:      s.log, AroundWrite: faults.aroundMetadataWrite,
		},
		Cache: cache.Options{
			Budget: s.budget, Quota: fetchQuota, Priority: s.priority,
			MemoryBytes: c.CacheMemoryBytes, DiskBytes: c.CacheDiskBytes,
			DiskDir: c.CacheDir, ReadAheadBytes: c.ReadAheadBytes,
		},
		CopyThreads: c.CopyThreads, Observe: s.metrics.Attempted,
	})
	if err != nil {
		return err
	}
	s.onClose(func() error { s.tier.Close(); return nil })
	return nil
}

func (s *sidecar) checkAiven(ctx context.Context, source *aiven.Source) error {
	empty, err := source.Check(ctx)
	if empty {
		s.log.Warn("there is no segment of Aiven's plugin under store.aiven.url: check it against the plugin's key.prefix, "+
			"or remove the setting if retention has deleted them all", "store.aiven.url", s.settings.Config().Store.AivenURL)
	}
	return err
}

// checkStore runs the start-up check. It fails only if the store is set up wrongly and store.check.required is true.
// After any other failure, each background pass repeats the check until it passes.
func (s *sidecar) checkStore() error {
	c := s.settings.Config().Store
	if c.IsDefault && !c.ReadOnly {
		s.log.Warn("the store is a directory that shares the local disk, so it is no second copy: "+
			"set store.url=s3://bucket/prefix for real use", "store.url", c.URL)
	}
	ctx, cancel := context.WithTimeout(s.stopping, storeCheckTimeout)
	defer cancel()
	err := s.tier.Catalog.Ready(ctx)
	switch {
	case err == nil:
	case errors.Is(err, store.ErrUnavailable), errors.Is(err, store.ErrFull), ctx.Err() != nil:
		s.log.Warn("the store or its source of credentials is down: "+
			"existing logs work, and tiering starts once it answers", "error", err)
	case c.CheckRequired:
		return err
	default:
		s.log.Error("the store failed its check: the sidecar stays up because store.check.required is false, "+
			"and tiering starts once the check passes", "error", err)
	}
	return nil
}
