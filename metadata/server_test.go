package metadata

import (
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestPendingDeletesStayWithTheirServer(t *testing.T) {
	path := filepath.Join(t.TempDir(), "metadata.db")
	// pendingAt opens the file for a server, lets use change it, and returns how many deletes are pending.
	pendingAt := func(server string, use func(*Store) error) int {
		s, err := Open(Options{Path: path, Source: "s3://bucket", Server: server})
		require.NoError(t, err)
		require.NoError(t, use(s))
		pending, err := s.PartitionDeletes()
		require.NoError(t, err)
		require.NoError(t, s.Close())
		return len(pending)
	}
	unused := func(*Store) error { return nil }
	// The first release names no server, and compares only the source.
	require.Equal(t, 1, pendingAt("", func(s *Store) error { return s.StartPartitionDelete(newPartition("t", 0)) }))
	require.Equal(t, 1, pendingAt("a", unused), "an upgrade")
	require.Equal(t, 1, pendingAt("", unused), "a rollback")

	require.Zero(t, pendingAt("typo", unused))
	require.Zero(t, pendingAt("another typo", unused))
	require.Equal(t, 1, pendingAt("a", unused), "the typo is corrected")

	require.Zero(t, pendingAt("b", func(s *Store) error { return s.SetComplete(s.Generation()) }))
	require.Zero(t, pendingAt("a", unused), "b may be another name for a, and may have stored the segments again")
}
