package config

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestABrokersSettingsFileGetsOneLineForKafkasKeys(t *testing.T) {
	kafkaKeys := strings.Fields(`advertised.listeners controller.listener.names controller.quorum.bootstrap.servers
		inter.broker.listener.name listener.security.protocol.map listeners log.retention.check.interval.ms node.id
		num.io.threads num.network.threads num.recovery.threads.per.data.dir offsets.topic.replication.factor process.roles
		share.coordinator.state.topic.min.isr socket.send.buffer.bytes ssl.key.password transaction.state.log.min.isr`)
	file := writeFile(t, strings.Join(kafkaKeys, "=secret\n")+"=1\nlog.retention.hours=168\n"+
		"log.cleanup.policy=delete,compact\nlog.segmnet.bytes=1\n")
	static, err := Load(Sources{File: file})
	require.NoError(t, err)
	assert.Equal(t, []string{
		file + " line 19: log.cleanup.policy: compact is not supported, since Tiercel never compacts a hosted log",
		file + ` line 20: unknown setting "log.segmnet.bytes" (did you mean log.segment.bytes?)`,
		"these settings of Kafka's do not apply to Tiercel, and are ignored: " + strings.Join(kafkaKeys, ", "),
	}, static.Warnings())
}

func TestAlteringATopicToCompactIsRefusedByName(t *testing.T) {
	_, err := applyChanges(true, nil, map[string]string{"cleanup.policy": "compact"}, nil)
	assert.ErrorContains(t, err, "compact is not supported")
}
