package s3

import (
	"errors"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tiercel/tiercel/internal/testenv"
	"github.com/tiercel/tiercel/store"
	"github.com/tiercel/tiercel/store/internal/s3core"
	"github.com/tiercel/tiercel/store/minio"
)

// hostRecorder is a transport that sends nothing.
type hostRecorder struct{ host string }

func (r *hostRecorder) RoundTrip(req *http.Request) (*http.Response, error) {
	r.host = req.URL.Host
	return nil, errors.New("not sent")
}

// configure sets up the AWS environment: variables as NAME=value, and the lines of the default profile.
func configure(t *testing.T, variables, profile string) {
	testenv.S3{AccessKey: "key", SecretKey: "secret", Region: "us-east-2"}.Setenv(t)
	path := filepath.Join(t.TempDir(), "config")
	require.NoError(t, os.WriteFile(path, []byte("[default]\n"+profile+"\n"), 0o600))
	t.Setenv("AWS_CONFIG_FILE", path)
	for _, variable := range strings.Fields("AWS_USE_FIPS_ENDPOINT= AWS_USE_DUALSTACK_ENDPOINT= " + variables) {
		name, value, _ := strings.Cut(variable, "=")
		t.Setenv(name, value)
	}
}

func TestFIPSAndDualStackAreHonouredOrRefused(t *testing.T) {
	const fips, dualStack = "AWS_USE_FIPS_ENDPOINT=true ", "AWS_USE_DUALSTACK_ENDPOINT=true "
	for _, c := range []struct{ variables, profile, endpoint, host string }{
		{"", "", "", "bucket.s3.us-east-2.amazonaws.com"},
		{fips, "", "", "bucket.s3-fips.us-east-2.amazonaws.com"},
		{dualStack, "", "", "bucket.s3.dualstack.us-east-2.amazonaws.com"},
		{fips + dualStack, "", "", "bucket.s3-fips.dualstack.us-east-2.amazonaws.com"},
		{"", "use_fips_endpoint = true", "", "bucket.s3-fips.us-east-2.amazonaws.com"},
		{"", "use_dualstack_endpoint = true", "", "bucket.s3.dualstack.us-east-2.amazonaws.com"},
		{"AWS_USE_FIPS_ENDPOINT=false", "use_fips_endpoint = true", "", "bucket.s3.us-east-2.amazonaws.com"},
		{fips, "", "https://s3-fips.us-east-2.amazonaws.com", "s3-fips.us-east-2.amazonaws.com"},
	} {
		configure(t, c.variables, c.profile)
		config := store.S3Config{Bucket: "bucket", Endpoint: c.endpoint}
		session, err := s3core.NewSession(t.Context(), config)
		require.NoError(t, err)
		var transport hostRecorder
		err = newBucket(session, &transport).Delete(t.Context(), store.DeleteRequest{Key: "k"})
		require.ErrorContains(t, err, "not sent")
		require.Equal(t, c.host, transport.host, c)

		// Open sends no request.
		_, err = minio.Open(t.Context(), config)
		if c.endpoint != "" || c.host == "bucket.s3.us-east-2.amazonaws.com" {
			require.NoError(t, err)
		} else {
			require.ErrorContains(t, err, "use the aws driver")
		}
	}
	for _, variable := range []string{fips, dualStack} {
		configure(t, variable, "")
		_, err := Open(t.Context(), store.S3Config{Bucket: "bucket", Endpoint: "http://127.0.0.1:1"})
		require.ErrorContains(t, err, "set "+strings.Replace(variable, "true ", "false", 1))
	}
}

func TestEverySpellingOfAnEndpointNamesOneServer(t *testing.T) {
	type spelling struct{ endpoint, region, variables, profile string }
	// The names are stored in metadata.db, so they must never change.
	for want, spellings := range map[string][]spelling{
		"store.test": {
			{endpoint: "https://store.test"}, {endpoint: "https://Store.Test.:443/"},
			{endpoint: "http://store.test:80"},
			{variables: "AWS_ENDPOINT_URL=https://store.test"}, {variables: "AWS_ENDPOINT_URL_S3=https://store.test"},
			{profile: "endpoint_url = https://store.test"}, {endpoint: "https://store.test", region: "cn-north-1"},
		},
		"store.test:9000": {{endpoint: "http://store.test:9000"}, {endpoint: "https://store.test:9000"}},
		"AWS commercial": {
			{}, {region: "eu-west-1"}, {variables: "AWS_USE_FIPS_ENDPOINT=true"},
			{endpoint: "https://s3.amazonaws.com"}, {endpoint: "https://s3-fips.dualstack.us-east-2.amazonaws.com"},
		},
		"AWS cn": {
			{region: "cn-north-1"}, {region: "cn-north-1", endpoint: "https://s3.cn-north-1.amazonaws.com.cn"},
		},
		"AWS us-gov": {{region: "us-gov-west-1"}},

		"s3-1.us-east-2.elb.amazonaws.com": {{endpoint: "https://s3-1.us-east-2.elb.amazonaws.com"}},
	} {
		for _, s := range spellings {
			configure(t, s.variables, s.profile)
			config := store.S3Config{Bucket: "bucket", Endpoint: s.endpoint, Region: s.region}
			session, err := s3core.NewSession(t.Context(), config)
			require.NoError(t, err)
			require.Equal(t, want, session.Server(), s)
		}
	}
}
