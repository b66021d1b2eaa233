package main

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestDumpLogTakesAListOrAShellPattern(t *testing.T) {
	const stem = "../../localog/testdata/kafka/00000000000000000100"
	out, err := runOffline(t, newDumpLogCommand(), "--print-data-log", "--files", stem+".log,"+stem+".index", stem+".timeindex")
	require.NoError(t, err)
	require.Equal(t, 3, strings.Count(out, "Dumping "))
	require.Contains(t, out, "key: k payload: héllo\n")
	_, err = runOffline(t, newDumpLogCommand())
	require.ErrorContains(t, err, "--files")
}
