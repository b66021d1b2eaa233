package kafkaapi

import (
	"encoding/binary"
	"time"

	"github.com/twmb/franz-go/pkg/kbin"
	"github.com/twmb/franz-go/pkg/kmsg"
)

func (c *connection) send(correlationID int32, reply kmsg.Response) error {
	frame := kbin.AppendInt32(make([]byte, 4, 256), correlationID)
	// A client reads the header of ApiVersions before it knows which versions are spoken.
	if reply.IsFlexible() && kmsg.Key(reply.Key()) != kmsg.ApiVersions {
		frame = append(frame, 0)
	}
	frame = reply.AppendTo(frame)
	binary.BigEndian.PutUint32(frame, uint32(len(frame)-4))
	_ = c.stream.SetWriteDeadline(time.Now().Add(c.Settings.Config().ClientStallTimeout))
	_, err := c.stream.Write(frame)
	return err
}
