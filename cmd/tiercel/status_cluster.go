package main

import (
	"fmt"

	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

// describeCluster sums up the lag of Kafka's partitions, and says how old that knowledge is.
func describeCluster(s *pb.GetStatusResponse) string {
	c := s.Cluster
	if c.OtherCluster {
		return c.Error
	}
	text := "there is no snapshot yet"
	if c.AgeMs != nil {
		var behind, bytes int64
		for _, p := range s.Partitions {
			if bytes += p.Cluster.GetLagBytes(); p.Cluster.GetBehind() {
				behind++
			}
		}
		state := "no partition is behind"
		if behind > 0 {
			state = counted(behind, "partition") + " BEHIND"
		}
		text = fmt.Sprintf("%s as of %s ago: %s, and about %s is not tiered",
			c.ClusterId, humanDuration(*c.AgeMs), state, humanBytes(bytes))
	}
	if c.Error != "" {
		text += "; the snapshot FAILS: " + c.Error
	}
	return text
}

func describeClusterLag(p *pb.ClusterPartition) string {
	switch {
	case p.Deleted:
		return "topic deleted"
	case p.LagOffsets == 0:
		return "-"
	case p.Behind:
		return fmt.Sprintf("BEHIND: %s, %s, %s", counted(p.LagOffsets, "offset"), humanBytes(p.LagBytes), humanDuration(p.LagMs))
	}
	return counted(p.LagOffsets, "offset") + ", " + humanBytes(p.LagBytes)
}
