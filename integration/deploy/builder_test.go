package deploy

import (
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/moby/patternmatcher"
	"github.com/moby/patternmatcher/ignorefile"
	"github.com/stretchr/testify/require"
)

const repository = "../.."

// baseImageFiles are the files that a later stage may copy although no step wrote them.
var baseImageFiles = []string{"/etc/ssl/certs/ca-certificates.crt"}

func readFile(t *testing.T, path ...string) string {
	content, err := os.ReadFile(filepath.Join(path...))
	require.NoError(t, err)
	return string(content)
}

func writeFile(t *testing.T, path, content string, mode fs.FileMode) {
	require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o750))
	require.NoError(t, os.WriteFile(path, []byte(content), mode))
}

// run runs a program that must succeed, and returns its output without the last line ending.
func run(t *testing.T, dir string, env []string, command ...string) string {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), command[0], command[1:]...)
	cmd.Dir, cmd.Env = dir, append(os.Environ(), env...)
	output, err := cmd.CombinedOutput()
	require.NoError(t, err, "%s\n%s", cmd, output)
	return strings.TrimSuffix(string(output), "\n")
}

// copyContext copies the files of a directory that the repository's .dockerignore allows, and returns their names.
func copyContext(t *testing.T, from, to string) (names []string) {
	patterns, err := ignorefile.ReadAll(strings.NewReader(readFile(t, repository, ".dockerignore")))
	require.NoError(t, err)
	matcher, err := patternmatcher.New(patterns)
	require.NoError(t, err)
	require.NoError(t, fs.WalkDir(os.DirFS(from), ".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil || !entry.Type().IsRegular() {
			return err
		}
		ignored, err := matcher.MatchesOrParentMatches(name)
		if err == nil && !ignored {
			writeFile(t, filepath.Join(to, name), readFile(t, from, name), 0o600)
			names = append(names, name)
		}
		return err
	}))
	return names
}

// builder runs the Dockerfile's steps with this machine's Go and git in place of the base image's. Each stage is a
// directory. RUN is not confined to that directory, so the Dockerfile's commands must use relative paths.
type builder struct {
	t         *testing.T
	context   string
	arguments map[string]string
	// stagesDir has each stage's directory. Reusing it lets Go's build cache serve a second build.
	stagesDir string

	root, workDir string
	env           []string
}

// build returns the directory that stands for the image's file system.
func (b *builder) build() (image string) {
	b.arguments["TARGETOS"], b.arguments["TARGETARCH"] = runtime.GOOS, runtime.GOARCH
	require.NoError(b.t, os.RemoveAll(b.stagesDir))
	for line := range strings.Lines(strings.ReplaceAll(readFile(b.t, repository, "Dockerfile"), "\\\n", "")) {
		instruction, rest, _ := strings.Cut(strings.TrimSpace(line), " ")
		switch instruction {
		case "FROM":
			_, name, _ := strings.Cut(rest, " AS ")
			b.root, b.workDir, b.env = b.stage(name), b.stage(name), nil
		case "WORKDIR":
			b.workDir = filepath.Join(b.root, rest)
			require.NoError(b.t, os.MkdirAll(b.workDir, 0o750))
		case "ARG":
			b.env = append(b.env, rest+"="+b.arguments[rest])
		case "ENV":
			b.env = append(b.env, rest)
		case "COPY":
			b.copy(strings.Fields(rest))
		case "RUN":
			run(b.t, b.workDir, b.env, "sh", "-c", rest)
		case "", "#", "USER", "VOLUME", "EXPOSE", "ENTRYPOINT", "CMD":
		default:
			b.t.Fatalf("this test cannot run the instruction %s", instruction)
		}
	}
	return b.root
}

func (b *builder) stage(name string) string { return filepath.Join(b.stagesDir, "stage-"+name) }

func (b *builder) copy(args []string) {
	from := b.context
	for ; strings.HasPrefix(args[0], "--"); args = args[1:] {
		if name, ok := strings.CutPrefix(args[0], "--from="); ok {
			from = b.stage(name)
		}
	}
	sources, target := args[:len(args)-1], args[len(args)-1]
	to := filepath.Join(b.workDir, target)
	if filepath.IsAbs(target) {
		to = filepath.Join(b.root, target)
	}
	for _, source := range sources {
		if from != b.context && slices.Contains(baseImageFiles, source) {
			continue
		}
		info, err := os.Stat(filepath.Join(from, source))
		require.NoError(b.t, err, "COPY %s", source)
		switch {
		case info.IsDir():
			require.NoError(b.t, os.MkdirAll(to, 0o750))
			run(b.t, "", nil, "cp", "-R", filepath.Join(from, source)+"/.", to)
		case strings.HasSuffix(target, "/"):
			writeFile(b.t, filepath.Join(to, info.Name()), readFile(b.t, from, source), info.Mode())
		default:
			writeFile(b.t, to, readFile(b.t, from, source), info.Mode())
		}
	}
}
