package release_test

import (
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
)

// Kafka's cleaner leaves a .log file of 0 bytes when it removes all of a segment's records. The release cannot store
// such a segment, but it must read past one that the current binary has stored.
func TestLargeReleaseReadsPastAnEmptySegment(t *testing.T) {
	eachCoding(t, func(c *cluster) {
		t, before, after := c.t, textRecords("broker", 0, 4), textRecords("broker", 10, 4)
		dir, records := partitionDir(t, brokerTopic, before, after), slices.Concat(before, after)
		require.NoError(t, os.WriteFile(filepath.Join(dir, "00000000000000000004.log"), nil, 0o600))
		writer := c.start(c.current, t.TempDir())
		writer.call(c.current, "upload", "--all", dir)
		writer.stop()

		c.requireGCRemovesOnlyALeftover(c.released)
		for _, binary := range []string{c.current, c.released} {
			require.Equal(t, 3, c.verify(binary))
			c.start(binary, t.TempDir()).requireConsumes(binary, brokerTopic, records)
			c.requireRestores(binary, brokerTopic, records)
		}
	})
}
