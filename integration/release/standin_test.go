package release_test

import (
	"testing"

	"github.com/tiercel/tiercel/internal/testenv"
)

// standInCluster returns the address of another sidecar's listener, which answers as a cluster with one tiered topic does.
func standInCluster(t *testing.T) string {
	address := testenv.ReserveAddress(t)
	s := start(t, testenv.S3{}, t.TempDir(), "kafka.listen="+address)
	s.append("elsewhere", noisyBatches(0, 1, 10))
	s.alter("elsewhere", map[string]string{"remote.storage.enable": "true"})
	return address
}
