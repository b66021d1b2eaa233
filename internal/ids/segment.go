package ids

import (
	"fmt"
	"strconv"
	"strings"

	"github.com/tiercel/tiercel/internal/errkind"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

// SegmentID is a checked RemoteLogSegmentId.
type SegmentID struct {
	Partition
	ID ID
}

// ParseSegmentID checks an id from a request or from storage.
func ParseSegmentID(m *pb.RemoteLogSegmentId) (SegmentID, error) {
	if m == nil {
		return SegmentID{}, errkind.Invalid.Errorf("the segment's id is missing: give its topic, topic_id, partition and id")
	}
	p, err := ParsePartition(m.GetTopic(), m.GetTopicId(), m.GetPartition())
	if err != nil {
		return SegmentID{}, err
	}
	if p.TopicID.IsZero() {
		return SegmentID{}, errkind.Invalid.Errorf("topic_id is missing from the segment's id")
	}
	id, err := ParseID(m.GetId())
	if err != nil {
		return SegmentID{}, fmt.Errorf("id: %w", err)
	}
	return SegmentID{p, id}, nil
}

// Proto returns the id in its canonical form.
func (s SegmentID) Proto() *pb.RemoteLogSegmentId {
	return &pb.RemoteLogSegmentId{Topic: s.Topic, TopicId: s.TopicID.String(), Partition: s.Number, Id: s.ID.String()}
}

func (s SegmentID) String() string { return s.ID.String() + " of " + s.Partition.String() }

// Prefix is where the partition's segments lie in the bucket.
func (p Partition) Prefix() string {
	return p.Topic + "/" + p.TopicID.String() + "/" + strconv.Itoa(int(p.Number)) + "/"
}

// Dir is where the segment's objects lie in the bucket.
func (s SegmentID) Dir() string { return s.Prefix() + s.ID.String() + "/" }

// ParseDir is the inverse of Dir. It accepts only what Dir would write.
func ParseDir(dir string) (SegmentID, bool) {
	parts := strings.Split(dir, "/")
	if len(parts) != 5 {
		return SegmentID{}, false
	}
	number, err := strconv.ParseInt(parts[2], 10, 32)
	if err != nil {
		return SegmentID{}, false
	}
	id, err := ParseSegmentID(&pb.RemoteLogSegmentId{Topic: parts[0], TopicId: parts[1], Partition: int32(number), Id: parts[3]})
	return id, err == nil && id.Dir() == dir
}
