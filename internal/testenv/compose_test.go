package testenv

import (
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
)

// docker-compose can check the file without a Docker engine.
func TestComposeFileIsValidAndPublishesOnLoopbackOnly(t *testing.T) {
	cmd := exec.CommandContext(t.Context(), Tool(t, "docker-compose", "docker-compose"),
		"--file", filepath.Join(ModuleDir(), "integration", "docker-compose.yml"), "config", "--format", "json")
	cmd.Env = append(os.Environ(), "MINIO_IMAGE=another", "MINIO_PORT=19000", "MINIO_ROOT_PASSWORD=chosen-secret")
	cmd.Stderr = t.Output()
	output, err := cmd.Output()
	require.NoError(t, err)
	var project struct {
		Services map[string]struct {
			Image       string
			Build       struct{ Context, Dockerfile string }
			Environment map[string]string
			Ports       []struct {
				HostIP    string `json:"host_ip"`
				Published string
			}
		}
	}
	require.NoError(t, json.Unmarshal(output, &project))

	for name, service := range project.Services {
		for _, port := range service.Ports {
			require.Equal(t, "127.0.0.1", port.HostIP, name)
		}
	}
	minio, sidecar := project.Services["minio"], project.Services["tiercel"]
	require.Equal(t, "another", minio.Image)
	require.Equal(t, "another", project.Services["bucket"].Image)
	require.Equal(t, "19000", minio.Ports[0].Published)
	require.Equal(t, "chosen-secret", minio.Environment["MINIO_ROOT_PASSWORD"])
	require.Equal(t, "chosen-secret", sidecar.Environment["AWS_SECRET_ACCESS_KEY"])
	require.FileExists(t, filepath.Join(sidecar.Build.Context, sidecar.Build.Dockerfile))
}
