package kafka_test

import (
	"fmt"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
)

// The plugin's timeouts are an hour here, so a call that waited for one would fail the test.
func TestKafkaIsNotHeldUpByItsSidecar(t *testing.T) {
	eachRelease(t, func(t *testing.T, r release) {
		store, c := newBucket(t), newCluster(t, r)
		b := c.brokers[0]
		s := newSidecarBeside(b, store)
		b.set("rsm.config.request.timeout.ms=3600000", "rsm.config.copy.timeout.ms=3600000")
		s.start()
		c.start()
		topicIDs := map[string]string{}
		for _, topic := range []string{"while-hung", "while-down", "kept"} {
			topicIDs[topic] = c.createTiered(topic)
			c.produce(topic, 250, 10_000)
			c.awaitTiered(b, topic)
		}
		// The broker deletes on the thread that applies metadata, which must also apply the new topic.
		deleteAndGoOn := func(topic string) {
			c.do("delete", topic)
			c.create("after-" + topic)
			// The message has what an operator needs to finish the delete.
			require.Regexp(t, `Tiercel cannot delete segment \S+ of `+topic+`-0 \(topic id `+topicIDs[topic], b.log())
		}

		t.Log("nothing listens")
		s.kill()
		deleteAndGoOn("while-down")
		require.Regexp(t, `Tiercel cannot delete .*Connection refused`, b.log())

		t.Log("the sidecar accepts connections and hangs")
		s.start()
		require.NoError(t, s.cmd.Process.Signal(syscall.SIGSTOP))
		deleteAndGoOn("while-hung")
		s.kill()

		if r.minor() == "3.9" {
			t.Log("a search by timestamp, which this release makes on a request handler thread")
			found := c.inBackground("seek", "kept", "0")
			b.awaitLog("Tiercel cannot read")
			s.start()
			require.Equal(t, []string{"0"}, found())
		} else {
			s.start()
		}

		t.Log("the segments that stayed behind are removed as docs/kafka.md says")
		for _, topic := range []string{"while-hung", "while-down"} {
			require.NotEmpty(t, store.keys(topic))
			request := fmt.Sprintf(`{"topic": %q, "partition": 0, "topic_id": %q}`, topic, topicIDs[topic])
			s.call("DeletePartition", request)
			store.awaitEmpty(topic)
		}

		t.Log("the broker stops cleanly, with a copy waiting for a sidecar that is down")
		s.kill()
		c.produce("kept", 250, 10_000)
		b.awaitLog("Tiercel will try again to copy")
		b.stop()
		require.FileExists(t, b.dir+"/.kafka_cleanshutdown")
	})
}
