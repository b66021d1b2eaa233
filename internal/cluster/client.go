package cluster

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"os"
	"regexp"
	"strings"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/sasl"
	"github.com/twmb/franz-go/pkg/sasl/plain"
	"github.com/twmb/franz-go/pkg/sasl/scram"

	"github.com/tiercel/tiercel/internal/config"
)

// requestTimeout bounds the retries of one request, so that one dead broker does not use up a round.
const requestTimeout = 10 * time.Second

// Client calls a Kafka cluster.
type Client struct {
	kafka *kgo.Client
	admin *kadm.Client
}

// Dial makes no connection yet. propertiesFile is a Kafka client's, or "".
func Dial(servers []string, propertiesFile string) (*Client, error) {
	options, err := securityOptions(propertiesFile)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", propertiesFile, err)
	}
	kafka, err := kgo.NewClient(append(options, kgo.SeedBrokers(servers...), kgo.ClientID("tiercel"),
		kgo.RetryTimeout(requestTimeout), kgo.MetadataMinAge(100*time.Millisecond), kgo.DisableClientMetrics())...)
	if err != nil {
		return nil, err
	}
	return &Client{kafka, kadm.NewClient(kafka)}, nil
}

// Close drops the connections.
func (c *Client) Close() { c.kafka.Close() }

type properties map[string]string

func securityOptions(path string) (options []kgo.Opt, _ error) {
	if path == "" {
		return nil, nil
	}
	entries, err := config.ReadProperties(path)
	if err != nil {
		return nil, err
	}
	p := properties{}
	for _, entry := range entries {
		p[entry.Key] = strings.TrimSpace(entry.Value)
	}
	transport, withSASL := strings.CutPrefix(strings.ToUpper(p["security.protocol"]), "SASL_")
	switch transport {
	case "", "PLAINTEXT":
	case "SSL":
		settings, err := p.tls()
		if err != nil {
			return nil, err
		}
		options = append(options, kgo.DialTLSConfig(settings))
	default:
		return nil, errors.New("security.protocol must be PLAINTEXT, SSL, SASL_PLAINTEXT or SASL_SSL")
	}
	if withSASL {
		mechanism, err := p.sasl()
		return append(options, kgo.SASL(mechanism)), err
	}
	return options, nil
}

func (p properties) tls() (*tls.Config, error) {
	settings := &tls.Config{MinVersion: tls.VersionTLS12}
	const onlyPEM = "only PEM files are read, and keys must have no passphrase"
	if path := p["ssl.truststore.location"]; path != "" {
		text, err := os.ReadFile(path)
		if err != nil {
			return nil, fmt.Errorf("ssl.truststore.location: %w", err)
		}
		settings.RootCAs = x509.NewCertPool()
		if !settings.RootCAs.AppendCertsFromPEM(text) {
			return nil, fmt.Errorf("ssl.truststore.location: %q has no certificate: %s", path, onlyPEM)
		}
	}
	if path := p["ssl.keystore.location"]; path != "" {
		pair, err := tls.LoadX509KeyPair(path, path)
		if err != nil {
			return nil, fmt.Errorf("ssl.keystore.location: %w: %s", err, onlyPEM)
		}
		settings.Certificates = []tls.Certificate{pair}
	}
	return settings, nil
}

// jaasOption matches name="value", name='value' and name=value.
var jaasOption = regexp.MustCompile(`(\w+)\s*=\s*(?:"((?:[^"\\]|\\.)*)"|'((?:[^'\\]|\\.)*)'|([^\s;]+))`)

var jaasEscape = regexp.MustCompile(`\\(.)`)

// sasl never shows sasl.jaas.config, which holds the password.
func (p properties) sasl() (sasl.Mechanism, error) {
	login := map[string]string{}
	for _, match := range jaasOption.FindAllStringSubmatch(p["sasl.jaas.config"], -1) {
		login[match[1]] = jaasEscape.ReplaceAllString(match[2]+match[3], "$1") + match[4]
	}
	user, password := login["username"], login["password"]
	var mechanism sasl.Mechanism
	switch strings.ToUpper(p["sasl.mechanism"]) {
	case "PLAIN":
		mechanism = plain.Auth{User: user, Pass: password}.AsMechanism()
	case "SCRAM-SHA-256":
		mechanism = scram.Auth{User: user, Pass: password}.AsSha256Mechanism()
	case "SCRAM-SHA-512":
		mechanism = scram.Auth{User: user, Pass: password}.AsSha512Mechanism()
	default:
		return nil, errors.New("sasl.mechanism must be PLAIN, SCRAM-SHA-256 or SCRAM-SHA-512")
	}
	if user == "" || password == "" {
		return nil, errors.New("sasl.jaas.config must give a username and a password")
	}
	return mechanism, nil
}
