// Package testskip skips a test loudly. It stands apart from testenv for the tests of localog, because whatever those
// import ends up in the go.sum of every module that uses localog.
package testskip

import (
	"fmt"
	"os"
	"testing"

	"github.com/stretchr/testify/require"
)

// Skip skips a test, and adds what it needs to the file named by TIERCEL_TEST_SKIPS, which make test prints.
func Skip(t testing.TB, what string) {
	t.Helper()
	line := fmt.Sprintf("SKIPPED %s: needs %s\n", t.Name(), what)
	fmt.Fprint(os.Stderr, line)
	if name := os.Getenv("TIERCEL_TEST_SKIPS"); name != "" {
		f, err := os.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
		require.NoError(t, err)
		defer f.Close()
		_, err = f.WriteString(line)
		require.NoError(t, err)
	}
	t.Skip("needs " + what)
}
