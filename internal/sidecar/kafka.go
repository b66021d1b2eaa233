package sidecar

import (
	"fmt"
	"net"
	"strconv"

	"github.com/tiercel/tiercel/internal/auth"
	"github.com/tiercel/tiercel/internal/kafkaapi"
)

// serveKafka starts the Kafka listener, if kafka.listen asks for one.
func (s *sidecar) serveKafka(guard *auth.Guard) error {
	settings := s.settings.Config()
	if settings.Kafka.Listen == "" {
		return nil
	}
	listener, err := net.Listen("tcp", settings.Kafka.Listen)
	if err != nil {
		return fmt.Errorf("kafka.listen=%s: %w", settings.Kafka.Listen, err)
	}
	s.onClose(func() error { _ = listener.Close(); return nil })
	options := kafkaapi.Options{
		Settings: s.settings, Logs: s.logs, Tier: s.tier, Reader: s.reader, Budget: s.budget, Guard: guard,
		Log: s.log, Metrics: s.metrics.NewKafka(),
	}
	options.Host, options.Port = advertised(settings.Kafka.AdvertisedAddress, settings.Kafka.Listen, listener.Addr())
	s.kafka = kafkaapi.Start(listener, options)
	s.onClose(func() error { s.kafka.Shutdown(settings.ShutdownTimeout); return nil })
	s.log.Info("listening for Kafka clients", "address", listener.Addr().String(),
		"advertised", net.JoinHostPort(options.Host, strconv.Itoa(int(options.Port))))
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
