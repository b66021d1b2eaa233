package sidecar

import (
	"fmt"
	"time"

	"github.com/tiercel/tiercel/internal/background"
	"github.com/tiercel/tiercel/internal/cluster"
)

// openCluster starts to record the cluster, if cluster.bootstrap.servers names one.
func (s *sidecar) openCluster() error {
	s.snapshots = cluster.NewStored(s.tier.Catalog, func() time.Duration { return s.settings.Config().TaskInterval })
	s.onClose(s.snapshots.Close)
	settings := s.settings.Config().Cluster
	if len(settings.BootstrapServers) == 0 {
		return nil
	}
	client, err := cluster.Dial(settings.BootstrapServers, settings.ClientConfig)
	if err != nil {
		return fmt.Errorf("cluster.client.config: %w", err)
	}
	s.recorder = &cluster.Recorder{Client: client, Stored: s.snapshots, Interval: settings.SnapshotInterval, Log: s.log}
	work := background.NewGroup()
	work.Go(s.recorder.Run)
	s.onClose(func() error { work.Stop(); client.Close(); return nil })
	s.metrics.WatchCluster(s.recorder)
	return nil
}
