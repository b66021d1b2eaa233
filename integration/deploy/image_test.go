package deploy

import (
	"debug/elf"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"testing"

	"github.com/stretchr/testify/require"
)

// newClone returns a git repository with one commit, and that commit's short name.
func newClone(t *testing.T) (dir, commit string) {
	dir = t.TempDir()
	env := []string{"GIT_CONFIG_GLOBAL=" + os.DevNull, "GIT_CONFIG_NOSYSTEM=1"}
	run(t, dir, env, "git", "init", "--quiet", "--initial-branch=main")
	run(t, dir, env, "git", "-c", "user.name=test", "-c", "user.email=test@example.com",
		"commit", "--quiet", "--allow-empty", "--message=test")
	return dir, run(t, dir, env, "git", "rev-parse", "--short=12", "HEAD")
}

func TestImageBuildsFromItsContextAndKnowsItsVersion(t *testing.T) {
	b := builder{t: t, context: t.TempDir(), stagesDir: t.TempDir(), arguments: map[string]string{"VERSION": "v1.2.3"}}
	copyContext(t, repository, b.context)
	program := filepath.Join(b.build(), "usr/local/bin/tiercel")
	require.Equal(t, "tiercel v1.2.3", run(t, "", nil, program, "--version"))
	require.Contains(t, readFile(t, repository, "Dockerfile"), `ENTRYPOINT ["/usr/local/bin/tiercel"]`)
	if runtime.GOOS == "linux" {
		file, err := elf.Open(program)
		require.NoError(t, err)
		require.Nil(t, file.Section(".interp"), "the image has no dynamic loader")
		require.NoError(t, file.Close())
	}

	// This repository may be a linked worktree or a source archive, so another one supplies .git.
	clone, commit := newClone(t)
	require.NoError(t, os.RemoveAll(filepath.Join(b.context, ".git")))
	copyContext(t, clone, b.context)
	delete(b.arguments, "VERSION")
	b.build()
	require.Equal(t, "tiercel "+commit, run(t, "", nil, program, "--version"))
}

func TestBaseImageHasTheGoReleaseOfTheModule(t *testing.T) {
	release := regexp.MustCompile(`(?m)^go (\d+\.\d+)`).FindStringSubmatch(readFile(t, repository, "go.mod"))[1]
	require.Contains(t, readFile(t, repository, "Dockerfile"), " golang:"+release+" ")
}

func TestContextHasNoDataOrKeys(t *testing.T) {
	clone, _ := newClone(t)
	for _, name := range []string{
		"keyring", "aws.env", "tiercel-data/metadata.db", "cmd/tiercel/tiercel-data/metadata.db", "cmd/tiercel/main.go",
	} {
		writeFile(t, filepath.Join(clone, name), "", 0o600)
	}
	// .git/config is left out too, since a remote's URL can hold a password.
	require.Equal(t, []string{".git/HEAD", ".git/refs/heads/main", "cmd/tiercel/main.go"},
		copyContext(t, clone, t.TempDir()))
}
