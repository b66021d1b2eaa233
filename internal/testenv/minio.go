package testenv

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/gofrs/flock"
)

// KMSKeyID is the SSE-KMS key of each MinIO process that this package starts.
const KMSKeyID = "tiercel-test"

var errNoTool = errors.New("not installed")

// MinIO returns a fresh bucket on a server that this process's tests share. It uses the first server of these:
//
//   - TIERCEL_TEST_S3_ENDPOINT, with TIERCEL_TEST_S3_ACCESS_KEY, _SECRET_KEY and optionally _REGION
//   - minio on PATH
//   - the compose file's, if a Docker engine answers
//   - conda-forge's build, installed by micromamba
func MinIO(t testing.TB) S3 {
	t.Helper()
	server, err := sharedMinIO()
	if errors.Is(err, errNoTool) {
		Missing(t, "MinIO: set TIERCEL_TEST_S3_ENDPOINT, or install minio, Docker or micromamba")
	}
	must(t, err)
	return server.withBucket(t)
}

var sharedMinIO = sync.OnceValues(func() (S3, error) {
	if endpoint := os.Getenv("TIERCEL_TEST_S3_ENDPOINT"); endpoint != "" {
		return serverFromEnv(endpoint)
	}
	if _, err := exec.LookPath("minio"); err != nil && dockerAnswers() {
		return composeMinIO()
	}
	program, err := findTool("minio", "minio-server")
	if err != nil {
		return S3{}, err
	}
	server, err := startServer(defaultRegion, minioLauncher(program))
	if err != nil {
		return S3{}, err
	}
	return server.S3, nil
})

// OwnMinIO returns a MinIO process, with a fresh bucket, that only this test
// uses.
func OwnMinIO(t testing.TB) *Server {
	t.Helper()
	return OwnMinIOInRegion(t, defaultRegion)
}

// OwnMinIOInRegion is OwnMinIO for a server that refuses every other region.
func OwnMinIOInRegion(t testing.TB, region string) *Server {
	t.Helper()
	return ownServer(t, region, minioLauncher(Tool(t, "minio", "minio-server")))
}

func minioLauncher(program string) launcher {
	return func(s S3, dir string) (command, env []string, err error) {
		command = []string{program, "server", "--quiet", "--certs-dir", filepath.Join(dir, "certs"),
			"--address", strings.TrimPrefix(s.Endpoint, "http://"), filepath.Join(dir, "data")}
		env = []string{
			"MINIO_ROOT_USER=" + s.AccessKey,
			"MINIO_ROOT_PASSWORD=" + s.SecretKey,
			"MINIO_SITE_REGION=" + s.Region,
			"MINIO_BROWSER=off", "MINIO_UPDATE=off", "MINIO_CALLHOME_ENABLE=off",
			"MINIO_KMS_SECRET_KEY=" + KMSKeyID + ":" + strings.Repeat("A", 43) + "=",
			// Deleted objects would otherwise fill the disk for minutes.
			"MINIO_API_DELETE_CLEANUP_INTERVAL=2s",
		}
		return command, env, nil
	}
}

func serverFromEnv(endpoint string) (S3, error) {
	if !strings.Contains(endpoint, "://") {
		endpoint = "http://" + endpoint
	}
	s := S3{
		Endpoint:  strings.TrimSuffix(endpoint, "/"),
		AccessKey: os.Getenv("TIERCEL_TEST_S3_ACCESS_KEY"),
		SecretKey: os.Getenv("TIERCEL_TEST_S3_SECRET_KEY"),
		Region:    cmp.Or(os.Getenv("TIERCEL_TEST_S3_REGION"), defaultRegion),
	}
	if s.AccessKey == "" || s.SecretKey == "" {
		return S3{}, errors.New(
			"TIERCEL_TEST_S3_ENDPOINT needs TIERCEL_TEST_S3_ACCESS_KEY and TIERCEL_TEST_S3_SECRET_KEY",
		)
	}
	return s, nil
}

func dockerAnswers() bool {
	ctx, cancel := context.WithTimeout(context.Background(), 10*time.Second)
	defer cancel()
	return exec.CommandContext(ctx, "docker", "info").Run() == nil &&
		exec.CommandContext(ctx, "docker", "compose", "version").Run() == nil
}

// composeMinIO starts the compose file's MinIO under a new project name, so that it shares nothing with another run.
func composeMinIO() (S3, error) {
	// The server is shared, so its port stays reserved until this process ends.
	port, _, err := reservePort()
	if err != nil {
		return S3{}, err
	}
	s := newAccount(port, defaultRegion)
	env := []string{
		"MINIO_PORT=" + strconv.Itoa(port),
		"MINIO_ROOT_USER=" + s.AccessKey,
		"MINIO_ROOT_PASSWORD=" + s.SecretKey,
	}
	project := randomName()
	compose := func(args ...string) []string {
		file := filepath.Join(ModuleDir(), "integration", "docker-compose.yml")
		return append([]string{"docker", "compose", "--file", file, "--project-name", project}, args...)
	}
	if _, err := atExit(env, compose("down", "--volumes")...); err != nil {
		return S3{}, err
	}
	if err := run("", env, compose("up", "--detach", "minio")...); err != nil {
		return S3{}, err
	}
	return s, s.await(func() error { return nil })
}

// Tool returns the path of a program. If the program is not on PATH, micromamba installs its conda-forge package
// into .tools. Without micromamba either, Tool calls Missing.
func Tool(t testing.TB, program, condaPackage string) string {
	t.Helper()
	path, err := findTool(program, condaPackage)
	if errors.Is(err, errNoTool) {
		Missing(t, program+" or micromamba on PATH")
	}
	must(t, err)
	return path
}

func findTool(program, condaPackage string) (string, error) {
	if path, err := exec.LookPath(program); err == nil {
		return path, nil
	}
	if _, err := exec.LookPath("micromamba"); err != nil {
		return "", errNoTool
	}
	prefix := filepath.Join(ModuleDir(), ".tools", condaPackage)
	if err := os.MkdirAll(filepath.Dir(prefix), 0o750); err != nil {
		return "", err
	}
	// Each package's tests run in a process of their own, and several may want the tool at once.
	lock := flock.New(prefix + ".lock")
	if err := lock.Lock(); err != nil {
		return "", err
	}
	defer lock.Close()
	path := filepath.Join(prefix, "bin", program)
	if _, err := os.Stat(path); err == nil {
		return path, nil
	}
	if err := run("", nil, "micromamba", "create", "--yes", "--quiet", "--prefix", prefix,
		"--override-channels", "--channel", "conda-forge", condaPackage); err != nil {
		return "", fmt.Errorf("install %s: %w", program, err)
	}
	return path, nil
}
