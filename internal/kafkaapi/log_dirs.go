package kafkaapi

import (
	"cmp"
	"slices"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/tiercel/tiercel/internal/auth"
	"github.com/tiercel/tiercel/localog"
)

func init() {
	offer(api{key: kmsg.DescribeLogDirs, oldest: 0, newest: 4}, (*Server).describeLogDirs)
}

// describeLogDirs gives the bytes on the disk, which leaves out segments that are only in the bucket.
func (s *Server) describeLogDirs(c *call, request *kmsg.DescribeLogDirsRequest) (kmsg.Response, error) {
	wanted := map[localog.Partition]bool{}
	for _, topic := range request.Topics {
		for _, number := range topic.Partitions {
			wanted[localog.Partition{Topic: topic.Topic, Index: number}] = true
		}
	}
	reply := kmsg.NewPtrDescribeLogDirsResponse()
	if !c.rights.Any(auth.Read) {
		reply.ErrorCode = s.code(c, "log.dirs", kerr.ClusterAuthorizationFailed, nil)
		return reply, nil
	}
	for _, info := range s.Logs.Dirs() {
		dir := kmsg.DescribeLogDirsResponseDir{Dir: info.Path, TotalBytes: info.TotalBytes, UsableBytes: info.FreeBytes}
		if info.Err != nil {
			dir.ErrorCode, dir.TotalBytes, dir.UsableBytes = kerr.KafkaStorageError.Code, -1, -1
		}
		slices.SortFunc(info.Logs, func(a, b localog.LogInfo) int {
			return cmp.Or(cmp.Compare(a.Partition.Topic, b.Partition.Topic), cmp.Compare(a.Partition.Index, b.Partition.Index))
		})
		for _, log := range info.Logs {
			p := log.Partition
			if request.Topics != nil && !wanted[p] || !c.rights.Topic(auth.Read, p.Topic) || s.Logs.Deleting(p.Topic) {
				continue
			}
			if len(dir.Topics) == 0 || dir.Topics[len(dir.Topics)-1].Topic != p.Topic {
				dir.Topics = append(dir.Topics, kmsg.DescribeLogDirsResponseDirTopic{Topic: p.Topic})
			}
			topic := &dir.Topics[len(dir.Topics)-1]
			topic.Partitions = append(topic.Partitions,
				kmsg.DescribeLogDirsResponseDirTopicPartition{Partition: p.Index, Size: log.Size})
		}
		reply.Dirs = append(reply.Dirs, dir)
	}
	return reply, nil
}
