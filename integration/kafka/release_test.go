// Package kafka_test runs Tiercel with real Apache Kafka: brokers, clients, log
// code and tools, from the jars that Maven resolves into java/target.
//
// The tests use the newest supported release. TIERCEL_TEST_KAFKA=all runs them
// with 3.9 and 4.0 too, and mixes the oldest and the newest in clusters of two
// brokers; a version number picks one release. TIERCEL_TEST_KAFKA_LOGS names a
// directory that keeps every process's log, and TIERCEL_TEST_KAFKA_SEED sets the
// seed of the test that writes at random.
package kafka_test

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tiercel/tiercel/internal/testenv"
)

// release is a version of Kafka. Each minor version needs a Release.java.
type release string

// tested is oldest first. The plugin is compiled against the first.
var tested = []release{"3.9.2", "4.0.2", "4.4.0"}

// quickJVM starts fast and stays small, at the price of peak speed.
var quickJVM = []string{"-Xmx512m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-XX:-UsePerfData"}

// releases returns those under test, oldest first, with their jars in place.
func releases(t testing.TB) []release {
	t.Helper()
	if testing.Short() {
		t.Skip("starts JVMs: run without -short")
	}
	for _, program := range []string{"java", "javac", "mvn"} {
		if _, err := exec.LookPath(program); err != nil {
			testenv.Missing(t, "a JDK (17 or later) and Maven")
		}
	}
	chosen := []release{cmp.Or(release(os.Getenv("TIERCEL_TEST_KAFKA")), tested[len(tested)-1])}
	if chosen[0] == "all" {
		chosen = tested
	}
	for _, r := range chosen {
		once, _ := prepared.LoadOrStore(r, sync.OnceValue(r.prepare))
		require.NoError(t, once.(func() error)())
	}
	return chosen
}

var prepared sync.Map

func eachRelease(t *testing.T, test func(*testing.T, release)) {
	for _, r := range releases(t) {
		t.Run(string(r), func(t *testing.T) { test(t, r) })
	}
}

func (r release) minor() string { return strings.TrimSuffix(string(r), filepath.Ext(string(r))) }

// tinySegments returns the topic setting for segments under 1 MiB, which has another name from 4.1.
func (r release) tinySegments(size int) string {
	if r.minor() < "4.1" {
		return fmt.Sprint("segment.bytes=", size)
	}
	return fmt.Sprint("internal.segment.bytes=", size)
}

func (r release) path(name string) string { return javaPath("target", string(r), name) }

func (r release) libs() string { return r.path("libs/*") }

func javaPath(names ...string) string {
	return filepath.Join(testenv.ModuleDir(), "integration", "kafka", "java", filepath.Join(names...))
}

// prepare resolves the release's jars and compiles the driver against them.
func (r release) prepare() error {
	err := remake(r.path("resolved"), []string{javaPath("pom.xml")},
		"mvn", "--batch-mode", "--quiet", "--file", javaPath(), "-Dkafka.version="+string(r))
	if err != nil {
		return err
	}
	sources, err := filepath.Glob(javaPath("src", "*.java"))
	if err != nil {
		return err
	}
	sources = append(sources, javaPath(r.minor(), "Release.java"))
	javac := []string{"javac", "-Xlint:all,-path,-classfile", "-Werror", "-proc:none", "-cp", r.libs(), "-d", r.path("classes")}
	return remake(r.path("compiled"), sources, append(javac, sources...)...)
}

var pluginJar = sync.OnceValues(func() (string, error) {
	plugin := filepath.Join(testenv.ModuleDir(), "plugin")
	sources, err := filepath.Glob(filepath.Join(testenv.ModuleDir(), "proto", "tiercel", "v1", "*.proto"))
	if err != nil {
		return "", err
	}
	sources = append(sources, filepath.Join(plugin, "pom.xml"), filepath.Join(plugin, "src", "main"))
	jar := filepath.Join(plugin, "target", "tiercel-kafka.jar")
	return jar, remake(jar, sources, "mvn", "--batch-mode", "--quiet", "--file", plugin, "-Dmaven.test.skip", "package")
})

// remake runs a command unless target is newer than everything under sources.
// If the command does not write target, target is created empty, to record the time.
func remake(target string, sources []string, command ...string) error {
	if built, err := os.Stat(target); err == nil {
		for _, source := range sources {
			err = errors.Join(err, filepath.Walk(source, func(_ string, info fs.FileInfo, err error) error {
				if err == nil && info.ModTime().After(built.ModTime()) {
					return errors.New("stale")
				}
				return err
			}))
		}
		if err == nil {
			return nil
		}
	}
	if err := os.RemoveAll(target); err != nil {
		return err
	}
	if output, err := exec.Command(command[0], command[1:]...).CombinedOutput(); err != nil {
		return fmt.Errorf("%s: %w\n%s", strings.Join(command, " "), err, output)
	}
	stamp, err := os.OpenFile(target, os.O_CREATE|os.O_WRONLY, 0o600)
	if err != nil {
		return err
	}
	return stamp.Close()
}
