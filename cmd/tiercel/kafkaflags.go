package main

import (
	"cmp"
	"context"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/tiercel/tiercel/internal/config"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

// registerAsKafkaTool is register, plus the connection flags of Kafka's tools.
func (c *client) registerAsKafkaTool(cmd *cobra.Command, run func(ctx context.Context, args []string) error) {
	c.register(cmd, run)
	var bootstrap, commandConfig string
	cmd.Flags().StringVar(&bootstrap, "bootstrap-server", "", "the sidecar's `address`; the same as --server")
	cmd.Flags().StringVar(&commandConfig, "command-config", "", "a Kafka client's properties `file`, for security.protocol and PEM ssl.truststore.location and ssl.keystore.location")
	cmd.MarkFlagsMutuallyExclusive("server", "bootstrap-server")
	cmd.PreRunE = func(*cobra.Command, []string) error {
		c.server = cmp.Or(bootstrap, c.server)
		if commandConfig == "" {
			return nil
		}
		return c.readCommandConfig(commandConfig)
	}
}

func (c *client) readCommandConfig(path string) error {
	values, err := readPropertyMap(path)
	if err != nil {
		return fmt.Errorf("--command-config: %w", err)
	}
	switch protocol := values["security.protocol"]; strings.ToUpper(protocol) {
	case "", "PLAINTEXT":
	case "SSL":
		c.useTLS = true
		c.files.CAFile = cmp.Or(c.files.CAFile, values["ssl.truststore.location"])
		c.files.CertFile = cmp.Or(c.files.CertFile, values["ssl.keystore.location"])
		c.files.KeyFile = cmp.Or(c.files.KeyFile, values["ssl.keystore.location"])
	default:
		return fmt.Errorf("--command-config: security.protocol=%q: want PLAINTEXT or SSL", protocol)
	}
	return nil
}

func readPropertyMap(path string) (map[string]string, error) {
	entries, err := config.ReadProperties(path)
	values := map[string]string{}
	for _, entry := range entries {
		values[entry.Key] = strings.TrimSpace(entry.Value)
	}
	return values, err
}

// findConfig returns nil for a setting that is not listed.
func findConfig(reply *pb.DescribeConfigsResponse, name string) *pb.ConfigEntry {
	for _, entry := range reply.GetConfigs() {
		if entry.Name == name {
			return entry
		}
	}
	return nil
}

// checkBroker returns the sidecar's broker.id, and fails if any of ids is different. A sidecar whose broker.id was
// never set accepts any id.
func (c *client) checkBroker(ctx context.Context, ids ...string) (string, error) {
	reply, err := c.admin.DescribeConfigs(ctx, &pb.DescribeConfigsRequest{})
	if err != nil {
		return "", err
	}
	own := findConfig(reply, "broker.id")
	for _, id := range ids {
		n, err := parseCount[int32](strings.TrimSpace(id))
		if err != nil {
			return "", fmt.Errorf("broker %q: %w", id, err)
		}
		if fmt.Sprint(n) != own.GetValue() && own.GetSource() != pb.ConfigSource_CONFIG_SOURCE_DEFAULT_CONFIG {
			return "", fmt.Errorf("the sidecar at %s has broker.id=%s, and speaks only for itself: call the sidecar of broker %d", c.server, own.GetValue(), n)
		}
	}
	return own.GetValue(), nil
}
