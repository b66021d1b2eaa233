package release_test

import (
	"encoding/binary"
	"encoding/json"
	"flag"
	"fmt"
	"hash/crc32"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tiercel/tiercel/internal/testenv"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

var writeNames = flag.Bool("write-names", false, "record the present flags, settings, JSON and metrics as released")

// checkReleasedNames fails if a line of testdata/names/<kind>.txt is not among the current names.
func checkReleasedNames(t *testing.T, kind string, current []string) {
	path := filepath.Join("testdata", "names", kind+".txt")
	if *writeNames {
		sorted := slices.Compact(slices.Sorted(slices.Values(current)))
		require.NoError(t, os.WriteFile(path, []byte(strings.Join(sorted, "\n")+"\n"), 0o600))
	}
	released := captures(`(?m)^([^\r\n]+)`, string(readFile(t, path)))
	require.NotEmpty(t, released)
	gone := slices.DeleteFunc(released, func(name string) bool { return slices.Contains(current, name) })
	require.Empty(t, gone, "these names in %s were released, so programs may depend on them", path)
}

func TestReleasedFlagsRemain(t *testing.T) {
	t.Parallel()
	var names []string
	var visit func(command ...string)
	visit = func(command ...string) {
		help := run(t, "", slices.Concat([]string{testenv.Binary(t)}, command, []string{"--help"})...)
		prefix := strings.Join(append([]string{"tiercel"}, command...), " ")
		names = append(names, prefix)
		for _, pattern := range []string{`(?m)^  (-\w), `, `(?m)^  (?:-\w,|   ) (--[\w.-]+)`, `(\$TIERCEL_\w+)`} {
			for _, name := range captures(pattern, help) {
				names = append(names, prefix+" "+name)
			}
		}
		if strings.Contains(help, prefix+" [command]") && prefix != "tiercel help" {
			completions := run(t, "",
				slices.Concat([]string{testenv.Binary(t), "__complete"}, command, []string{""})...)
			for _, child := range captures(`(?m)^([a-z][\w-]*)\t`, completions) {
				visit(append(slices.Clone(command), child)...)
			}
		}
	}
	visit()
	checkReleasedNames(t, "flags", names)
}

func TestReleasedSettingsRemain(t *testing.T) {
	t.Parallel()
	var names []string
	s := start(t, noStore, t.TempDir())
	for scope, topic := range map[string]string{"sidecar": "", "topic": "events"} {
		described, err := s.DescribeConfigs(t.Context(), &pb.DescribeConfigsRequest{Topic: topic})
		require.NoError(t, err)
		for _, entry := range described.Configs {
			names = append(names, scope+" "+entry.Name)
			if !entry.ReadOnly {
				names = append(names, scope+" "+entry.Name+" can be altered")
			}
		}
	}
	// DescribeConfigs leaves out keys such as log.roll.hours. The manual is generated from the table that has them.
	for _, key := range captures("<br>or `([^`]+)`", checkedIn(t, "docs/settings.md")) {
		names = append(names, "sidecar "+key)
	}
	pluginSettings := checkedIn(t, "plugin/src/main/java/tiercel/kafka/Settings.java")
	for _, key := range captures(`static final String \w+ = "([a-z.]+)";`, pluginSettings) {
		names = append(names, "plugin "+key)
	}
	checkReleasedNames(t, "settings", names)
}

func TestReleasedJSONFieldsRemain(t *testing.T) {
	t.Parallel()
	dataDir, root, keyring := t.TempDir(), t.TempDir(), filepath.Join(t.TempDir(), "keyring")
	run(t, "", testenv.Binary(t), "keyring", "init", keyring)
	s := start(t, noStore, dataDir, "segment.roots="+root, "store.encryption.keyring="+keyring)
	s.append("hosted", noisyBatches(0, 1, 10))
	s.roll("hosted")
	s.awaitSegment("hosted", 0)
	s.alter("hosted", map[string]string{"retention.bytes": "1GiB"})
	_, err := s.copy(brokerSegment(t, root, "open", 0, openTransaction()))
	require.NoError(t, err)

	var names []string
	record := func(command string, args ...string) {
		cmd := exec.CommandContext(t.Context(), testenv.Binary(t), slices.Concat(strings.Fields(command), args)...)
		cmd.Env = slices.Concat(os.Environ(), noStore.Env(), []string{"TIERCEL_SERVER=" + s.target})
		// The exit status does not matter: verify prints its findings, and then fails.
		output, _ := cmd.Output()
		var printed any
		require.NoError(t, json.Unmarshal(output, &printed), "%s printed %q", cmd, output)
		names = append(names, jsonFields(command+" ", printed)...)
	}
	record("status --json")
	record("segments list --json")
	record("segments show --json", "--topic=hosted", "--offset=0")
	record("configs --describe --json", "--topic=hosted")
	record("log-dirs --describe --json", "--segments")
	s.stop()

	store, keys := "--set=data.dir="+dataDir, "--set=store.encryption.keyring="+keyring
	record("restore --json", store, keys, "--topic=open", "--to="+t.TempDir())
	// Without the keyring the data cannot be checked, and a segment without its indexes is damaged.
	record("verify --json", store, "--deep")
	segments, err := filepath.Glob(filepath.Join(dataDir, "remote", "open", "*", "0", "*"))
	require.NoError(t, err)
	require.NoError(t, os.Remove(filepath.Join(segments[0], "indexes")))
	record("verify --json", store)
	// A segment without its manifest is a leftover, which is too recent to remove unless the grace period is 0.
	require.NoError(t, os.Remove(filepath.Join(segments[0], "manifest.json")))
	record("gc --json", store)
	record("gc --json", store, "--grace=0")
	checkReleasedNames(t, "json", names)
}

// jsonFields returns the path of every field in a decoded value, and that path with the value's type unless it is null.
func jsonFields(path string, value any) (fields []string) {
	switch value := value.(type) {
	case nil:
	case map[string]any:
		for name, field := range value {
			fields = append(append(fields, path+"."+name), jsonFields(path+"."+name, field)...)
		}
	case []any:
		for _, item := range value {
			fields = append(fields, jsonFields(path+"[]", item)...)
		}
	case float64:
		fields = append(fields, path+" is a number")
	default:
		fields = append(fields, fmt.Sprintf("%s is a %T", path, value))
	}
	return fields
}

// openTransaction returns a transactional batch of producer 7, which no marker follows.
func openTransaction() []byte {
	const crcAt, attributesAt, producerAt, transactional = 17, 21, 43, 0x10
	raw := noisyBatches(0, 1, 10)
	binary.BigEndian.PutUint16(raw[attributesAt:], transactional)
	// The producer's id is followed by its epoch and its first sequence number.
	copy(raw[producerAt:], []byte{0, 0, 0, 0, 0, 0, 0, 7, 0, 0, 0, 0, 0, 0})
	binary.BigEndian.PutUint32(raw[crcAt:], crc32.Checksum(raw[attributesAt:], crc32.MakeTable(crc32.Castagnoli)))
	return raw
}
