package sidecar

import (
	"context"
	"fmt"
	"net"
	"strconv"
	"strings"
	"sync"

	"github.com/tiercel/tiercel/internal/auth"
	"github.com/tiercel/tiercel/internal/fetch"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/kafkaapi"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

// serveKafka starts the Kafka listener, if kafka.listen asks for one.
func (s *sidecar) serveKafka(guard *auth.Guard) error {
	settings := s.settings.Config()
	if settings.Kafka.Listen == "" {
		return nil
	}
	s.metrics.WatchGroups(s.groups)
	listener, err := listenTCP(settings.Kafka.Listen)
	if err != nil {
		return fmt.Errorf("kafka.listen=%s: %w", settings.Kafka.Listen, err)
	}
	s.onClose(func() error { _ = listener.Close(); return nil })
	// gRPC's readers get all that the bucket has, and Kafka's only what their cluster had not deleted.
	reader := fetch.New(s.logs, s.tier, s.budget, s.priority)
	reader.DeletedBefore = func(p ids.Partition) int64 { return s.snapshots.Last().Start(p) }
	s.onClose(reader.Close)
	options := kafkaapi.Options{
		Settings: s.settings, Logs: s.logs, Tier: s.tier, Reader: reader, Budget: s.budget, Guard: guard,
		Log: s.log, Metrics: s.metrics.NewKafka(), ClusterID: s.id, Snapshots: s.snapshots, Groups: s.groups,
	}
	options.Host, options.Port = advertised(settings.Kafka.AdvertisedAddress, settings.Kafka.Listen, listener.Addr())
	server := kafkaapi.Start(listener, options)
	// Waiting requests end when shutdown begins, and not only once gRPC's calls have.
	shutDown := sync.OnceFunc(func() { server.Shutdown(settings.ShutdownTimeout) })
	stopWatching := context.AfterFunc(s.stopping, shutDown)
	s.onClose(func() error { stopWatching(); shutDown(); return nil })

	address, told := listener.Addr().String(), net.JoinHostPort(options.Host, strconv.Itoa(int(options.Port)))
	s.kafkaStatus = func() *pb.KafkaListenerStatus {
		connections, problem := server.Status()
		status := &pb.KafkaListenerStatus{Address: address, AdvertisedAddress: told, Connections: connections}
		if problem != nil {
			status.LastError = strings.ReplaceAll(strings.ToValidUTF8(problem.Err.Error(), "\ufffd"), "\n", "; ")
			status.LastErrorTimestampMs = problem.At.UnixMilli()
		}
		return status
	}
	s.log.Info("listening for Kafka clients", "address", address, "advertised", told)
	return nil
}

// advertised returns the address that clients are told. Port 0 stands for the one that was bound.
func advertised(address, listen string, bound net.Addr) (host string, port int32) {
	if address == "" {
		address = listen
	}
	host, portText, _ := net.SplitHostPort(address)
	number, _ := strconv.Atoi(portText)
	if number == 0 {
		number = bound.(*net.TCPAddr).Port
	}
	return host, int32(number)
}
