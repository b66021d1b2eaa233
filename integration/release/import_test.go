package release_test

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tiercel/tiercel/internal/testenv"
)

// buildImporter builds a program of testdata/importers as a module of its own. It returns the module's directory,
// and the list of packages that were linked.
func buildImporter(t *testing.T, name string) (dir, packages string) {
	const module = "github.com/tiercel/tiercel"
	dir = t.TempDir()
	require.NoError(t, os.CopyFS(dir, os.DirFS(filepath.Join("testdata", "importers", name))))
	require.NoError(t, os.WriteFile(filepath.Join(dir, "go.sum"), readFile(t, testenv.ModuleDir(), "go.sum"), 0o600))
	run(t, dir, "go", "mod", "init", "example.com/"+name)
	run(t, dir, "go", "mod", "edit", "-require="+module+"@v0.0.0", "-replace="+module+"="+testenv.ModuleDir())
	run(t, dir, "go", "build", "-mod=mod", "-buildvcs=false", "-o", "program")
	return dir, run(t, dir, "go", "list", "-buildvcs=false", "-deps")
}

func TestLargeImportFromAnotherModule(t *testing.T) {
	if testing.Short() {
		t.Skip("builds other modules")
	}
	t.Run("localog", func(t *testing.T) {
		dir, packages := buildImporter(t, "locallog")
		require.Equal(t, "hello\n", run(t, dir, "./program", filepath.Join(dir, "events-0")))
		require.Contains(t, packages, "tiercel/localog\n")
		require.NotRegexp(t, `grpc|protobuf|aws|minio|bbolt|prometheus|net/http`, packages)
		// Tidying also follows what the tests of localog import.
		run(t, dir, "go", "mod", "tidy")
		require.NotRegexp(t, `grpc|protobuf|aws|minio|bbolt|prometheus`, string(readFile(t, dir, "go.sum")))
	})
	t.Run("the generated client", func(t *testing.T) {
		dir, packages := buildImporter(t, "client")
		require.Equal(t, "1\n", run(t, dir, "./program", start(t, noStore, t.TempDir()).target))
		require.NotRegexp(t, `aws|minio|bbolt|prometheus`, packages)
	})
}
