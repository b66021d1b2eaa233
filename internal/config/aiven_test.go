package config

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestAivensPrefixIsKeptExactly(t *testing.T) {
	for given, want := range map[string]string{
		"s3://b": "s3://b/", "S3://b/": "s3://b/", "s3://b/tiered/": "s3://b/tiered/", "s3://b/a/kafka-": "s3://b/a/kafka-",
		"file:///": "file:///", "file:///data//tiered/": "file:///data/tiered/", "file:///data/kafka-": "file:///data/kafka-",
	} {
		static, err := Load(Sources{Set: []string{"store.aiven.url=" + given}})
		require.NoError(t, err)
		require.Equal(t, want, static.Config().Store.AivenURL)
	}
	for setting, want := range map[string]string{
		"store.aiven.url=s3://b//tiered/": "an empty name", "store.aiven.url=gs://b/": "key.prefix",
		"store.aiven.keys=/key.pem": "id=path", "store.aiven.keys=a=/key.pem": "needs store.aiven.url",
	} {
		_, err := Load(Sources{Set: []string{setting}})
		require.ErrorContains(t, err, want)
	}
}

func TestTopicsAreNotCreatedByDefaultBesideAivensBucket(t *testing.T) {
	for _, test := range []struct {
		settings []string
		want     bool
	}{
		{nil, true}, {[]string{"store.aiven.url=s3://b/"}, false},
		{[]string{"store.aiven.url=s3://b/", "auto.create.topics.enable=true"}, true},
	} {
		static, err := Load(Sources{Set: test.settings})
		require.NoError(t, err)
		require.Equal(t, test.want, static.Config().Kafka.AutoCreateTopics, test.settings)
	}
}
