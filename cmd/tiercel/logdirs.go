package main

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

// The JSON of kafka-log-dirs.sh. A partition's error and segments are additions.
type (
	logDirsReport struct {
		Brokers []logDirsBroker `json:"brokers"`
		Version int             `json:"version"`
	}
	logDirsBroker struct {
		Broker  int32         `json:"broker"`
		LogDirs []*logDirsDir `json:"logDirs"`
	}
	logDirsDir struct {
		Partitions []logDirsPartition `json:"partitions"`
		Error      *string            `json:"error"`
		LogDir     string             `json:"logDir"`
	}
	logDirsPartition struct {
		Partition string           `json:"partition"`
		Size      int64            `json:"size"`
		OffsetLag int64            `json:"offsetLag"`
		IsFuture  bool             `json:"isFuture"`
		Error     string           `json:"error,omitempty"`
		Segments  []logDirsSegment `json:"segments,omitempty"`
	}
	logDirsSegment struct {
		BaseOffset  int64  `json:"baseOffset"`
		Size        int64  `json:"size"`
		IndexFormat string `json:"indexFormat"`
	}
)

func newLogDirsCommand() *cobra.Command {
	var (
		c       client
		request pb.DescribeLogDirsRequest
		brokers []string
		asJSON  bool
	)
	cmd := &cobra.Command{
		Use:   "log-dirs --describe",
		Short: "List the hosted logs on each disk, as kafka-log-dirs.sh does",
		Example: `  tiercel log-dirs --describe --topic-list events,orders
  tiercel log-dirs --describe --segments --json | jq .`,
		Args: cobra.NoArgs,
	}
	flags := cmd.Flags()
	flags.Bool("describe", false, "describe the log directories, which is also the default")
	flags.StringSliceVar(&request.Topics, "topic-list", nil, "only these `topics`")
	flags.StringSliceVar(&brokers, "broker-list", nil, "fail unless the sidecar has these broker `ids`")
	flags.BoolVar(&request.IncludeSegments, "segments", false, "also list each local segment, with its index format")
	flags.BoolVar(&asJSON, "json", false, "leave out the two status lines")
	c.registerAsKafkaTool(cmd, func(ctx context.Context, _ []string) error {
		if _, err := c.checkBroker(ctx, brokers...); err != nil {
			return err
		}
		for i, topic := range request.Topics {
			request.Topics[i] = strings.TrimSpace(topic)
		}
		var broker logDirsBroker
		err := eachPage(func(token string) (string, error) {
			request.PageToken = token
			page, err := c.admin.DescribeLogDirs(ctx, &request)
			broker.add(page)
			return page.GetNextPageToken(), err
		})
		if err != nil {
			return err
		}
		if !asJSON {
			fmt.Fprintf(cmd.OutOrStdout(), "Querying brokers for log directories information\nReceived log directory information from brokers %d\n", broker.Broker)
		}
		return printJSON(cmd.OutOrStdout(), logDirsReport{Brokers: []logDirsBroker{broker}, Version: 1})
	})
	return cmd
}

func (b *logDirsBroker) add(page *pb.DescribeLogDirsResponse) {
	b.Broker = page.GetBrokerId()
	for _, dir := range page.GetLogDirs() {
		i := slices.IndexFunc(b.LogDirs, func(seen *logDirsDir) bool { return seen.LogDir == dir.Path })
		if i < 0 {
			i, b.LogDirs = len(b.LogDirs), append(b.LogDirs, &logDirsDir{LogDir: dir.Path, Partitions: []logDirsPartition{}})
		}
		if dir.Error != "" {
			b.LogDirs[i].Error = &dir.Error
		}
		for _, p := range dir.Partitions {
			partition := logDirsPartition{Partition: partitionName(p.Topic, p.Partition), Size: p.SizeInBytes, Error: p.Error}
			for _, s := range p.Segments {
				format := "32-bit"
				if s.IndexType == pb.IndexType_INDEX_TYPE_OFFSET_64 {
					format = "64-bit"
				}
				partition.Segments = append(partition.Segments, logDirsSegment{BaseOffset: s.BaseOffset, Size: s.SizeInBytes, IndexFormat: format})
			}
			b.LogDirs[i].Partitions = append(b.LogDirs[i].Partitions, partition)
		}
	}
}
