package testenv

import (
	"fmt"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

// SeaweedFS returns a SeaweedFS process, with a fresh bucket, that only this
// test uses.
func SeaweedFS(t testing.TB) *Server {
	t.Helper()
	program := Tool(t, "weed", "seaweedfs")
	return ownServer(t, defaultRegion, func(s S3, dir string) (command, env []string, err error) {
		endpoint, err := url.Parse(s.Endpoint)
		if err != nil {
			return nil, nil, err
		}
		identities := filepath.Join(dir, "identities.json")
		if err := os.WriteFile(identities, fmt.Appendf(nil, `{"identities": [{"name": "test", "actions": ["Admin"],
			"credentials": [{"accessKey": %q, "secretKey": %q}]}]}`, s.AccessKey, s.SecretKey), 0o600); err != nil {
			return nil, nil, err
		}
		command = []string{
			program,
			"server",
			"-dir=" + dir,
			"-ip=127.0.0.1",
			"-ip.bind=127.0.0.1",
			"-master.telemetry=false",
			"-master.peers=none",
			"-master.volumeSizeLimitMB=1024",
			"-volume.max=64",
			"-s3",
			"-s3.config=" + identities,
			"-s3.ip.bind=127.0.0.1",
			"-s3.port=" + endpoint.Port(),
			"-s3.port.iceberg=0",
			"-s3.localSocket=" + filepath.Join(dir, "s3.sock"),
			"-filer.localSocket=" + filepath.Join(dir, "filer.sock"),
		}
		for _, flag := range []string{
			"master.port", "master.port.grpc", "volume.port", "volume.port.grpc",
			"filer.port", "filer.port.grpc", "s3.port.grpc",
		} {
			port := strings.TrimPrefix(ReserveAddress(t), "127.0.0.1:")
			command = append(command, fmt.Sprintf("-%s=%s", flag, port))
			if service, ok := strings.CutSuffix(flag, ".port.grpc"); ok {
				// No flag moves these sockets, and a killed server leaves them behind.
				t.Cleanup(func() { os.Remove(fmt.Sprintf("/tmp/seaweedfs-%s-grpc-%s.sock", service, port)) })
			}
		}
		return command, nil, nil
	})
}
