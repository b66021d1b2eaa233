package config

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"path/filepath"
	"strings"
)

// checkTogether refuses settings that contradict each other.
func checkTogether(c Config) error {
	var problems []error
	refuse := func(format string, args ...any) { problems = append(problems, invalidf(format, args...)) }
	if (c.TLS.CertFile == "") != (c.TLS.KeyFile == "") {
		refuse("tls.cert.file and tls.key.file need each other")
	}
	if c.TLS.ClientCAFile != "" && c.TLS.CertFile == "" {
		refuse("tls.client.ca.file needs tls.cert.file and tls.key.file")
	}
	if c.TLS.ClientCAFile == "" && len(c.Auth.Read)+len(c.Auth.Write)+len(c.Auth.Admin) > 0 {
		refuse("auth.*.identities need tls.client.ca.file: without it no client has an identity, and every client may do everything")
	}
	if c.TLS.ClientCAFile == "" && len(c.Auth.TopicPrefixes)+len(c.Auth.GroupPrefixes) > 0 {
		refuse("auth.*.prefixes need tls.client.ca.file: without it no client has an identity, and none is limited")
	}
	if host, _, _ := net.SplitHostPort(cmp.Or(c.Kafka.AdvertisedAddress, c.Kafka.Listen)); c.Kafka.Listen != "" &&
		(host == "" || net.ParseIP(host).IsUnspecified()) {
		refuse("Kafka clients cannot connect to all interfaces: set kafka.advertised.address to a host and port that they reach")
	}
	if _, port, _ := net.SplitHostPort(c.Kafka.AdvertisedAddress); port != "" && strings.Trim(port, "0") == "" {
		refuse("kafka.advertised.address needs a port other than 0")
	}
	if c.Store.KMSKeyID != "" && c.Store.SSE != "sse-kms" {
		refuse("store.sse.kms.key.id needs store.sse=sse-kms")
	}
	if len(c.Store.AivenKeys) > 0 && c.Store.AivenURL == "" {
		refuse("store.aiven.keys needs store.aiven.url")
	}

	// The sidecar may delete what it finds in each of these directories, so none may lie inside another.
	type owned struct{ key, dir string }
	var dirs []owned
	for _, dir := range c.LogDirs {
		dirs = append(dirs, owned{"log.dirs", dir})
	}
	dirs = append(dirs, owned{"cache.dir", c.CacheDir})
	if storeDir, ok := strings.CutPrefix(c.Store.URL, "file://"); ok {
		dirs = append(dirs, owned{"store.url", storeDir})
	}
	for i, a := range dirs {
		for _, b := range dirs[:i] {
			if contains(a.dir, b.dir) || contains(b.dir, a.dir) {
				refuse("%s (%s) and %s (%s) overlap: give each a directory of its own", b.key, b.dir, a.key, a.dir)
			}
		}
	}
	return errors.Join(problems...)
}

func contains(dir, path string) bool {
	relative, err := filepath.Rel(dir, path)
	return err == nil && filepath.IsLocal(relative)
}

// checkRetention refuses a local retention that was set above the total retention. A value that
// is only inherited, from the default or by a topic from the sidecar, is capped instead.
func (v view) checkRetention() error {
	for _, unit := range []string{"bytes", "ms"} {
		local, total := v.inForce(byKey["log.local.retention."+unit]), v.inForce(byKey["log.retention."+unit])
		if local.Source == SourceDefault || v.topic != nil && local.Source != SourceTopic {
			continue
		}
		localLimit, _ := parseInteger(local.canonical)
		totalLimit, _ := parseInteger(total.canonical)
		if exceeds(localLimit, totalLimit) {
			return invalidf("%s=%s is more than %s=%s: want 0 to %d, or -2 for the same", local.Name, local.Value, total.Name, total.Value, totalLimit)
		}
	}
	return nil
}

func smallSegments(key string, t Topic) []string {
	if t.SegmentBytes >= mib {
		return nil
	}
	return []string{fmt.Sprintf("%s=%d is below 1 MiB: expect many files and store requests, and no batch can be larger than a segment", key, t.SegmentBytes)}
}
