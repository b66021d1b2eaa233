package kafkaapi

import (
	"context"
	"fmt"
	"slices"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/tiercel/tiercel/internal/auth"
	"github.com/tiercel/tiercel/internal/config"
	"github.com/tiercel/tiercel/internal/ids"
)

func init() {
	offer(api{key: kmsg.DescribeConfigs, oldest: 1, newest: 4}, (*Server).describeConfigs)
}

var configSources = map[config.Source]kmsg.ConfigSource{
	config.SourceTopic:   kmsg.ConfigSourceDynamicTopicConfig,
	config.SourceBroker:  kmsg.ConfigSourceDynamicDefaultBrokerConfig,
	config.SourceStatic:  kmsg.ConfigSourceStaticBrokerConfig,
	config.SourceDefault: kmsg.ConfigSourceDefaultConfig,
}

var configTypes = map[config.Kind]kmsg.ConfigType{
	config.Text: kmsg.ConfigTypeString, config.Number: kmsg.ConfigTypeLong,
	config.Boolean: kmsg.ConfigTypeBoolean, config.List: kmsg.ConfigTypeList,
}

// resource is a topic or a broker.
type resource struct {
	kind kmsg.ConfigResourceType
	name string
}

func (r resource) String() string { return fmt.Sprintf("%v %.260q", r.kind, r.name) }

// isBroker reports whether r is this broker, or with the empty name all brokers. They have the same settings.
func (r resource) isBroker() bool {
	return r.kind == kmsg.ConfigResourceTypeBroker && (r.name == "" || r.name == "0")
}

// source gives an altered setting of the sidecar to whichever broker was asked about, as the tools expect.
func (r resource) source(source config.Source) kmsg.ConfigSource {
	if source == config.SourceBroker && r.isBroker() && r.name != "" {
		return kmsg.ConfigSourceDynamicBrokerConfig
	}
	return configSources[source]
}

func (s *Server) describeConfigs(c *call, request *kmsg.DescribeConfigsRequest) (kmsg.Response, error) {
	reply := kmsg.NewPtrDescribeConfigsResponse()
	reply.Resources = make([]kmsg.DescribeConfigsResponseResource, len(request.Resources))
	local, seen, work := s.localLogs(), map[resource]bool{}, newLookups(c)
	for i, asked := range request.Resources {
		r := resource{asked.ResourceType, asked.ResourceName}
		repeated := seen[r]
		seen[r] = true
		work.start(func(ctx context.Context) {
			var entries []config.Entry
			var err error = kerr.InvalidRequest
			if !repeated {
				entries, err = s.settingsOf(ctx, c, r, len(local[r.name]) > 0)
			}
			answer := &reply.Resources[i]
			answer.ResourceType, answer.ResourceName = r.kind, r.name
			answer.ErrorCode = s.code(c, r.name, err, kerr.KafkaStorageError)
			for _, entry := range entries {
				if len(asked.ConfigNames) == 0 || slices.Contains(asked.ConfigNames, entry.Name) {
					answer.Configs = append(answer.Configs, r.describe(entry, request.IncludeSynonyms))
				}
			}
		})
	}
	return reply, work.wait()
}

// settingsOf returns none for a topic that is not hosted here, since none of this sidecar's apply to it.
func (s *Server) settingsOf(ctx context.Context, c *call, r resource, hostedHere bool) ([]config.Entry, error) {
	switch {
	case r.kind == kmsg.ConfigResourceTypeTopic:
		if err := s.may(c, auth.Read, r.name); err != nil {
			return nil, err
		}
		if !hostedHere {
			if _, err := s.locate(ctx, c, ids.Partition{Topic: r.name}); err != nil {
				return nil, err
			}
			// A topic whose creation was cut short has no log anywhere yet.
			layout, err := s.directory.Layout(ctx, r.name)
			if _, elsewhere := s.foreignLog(r.name, layout); err != nil || !layout.Hosted || elsewhere {
				return nil, err
			}
		}
		return append(s.Settings.Describe(r.name), config.FixedEntries()...), nil
	case !r.isBroker():
		return nil, kerr.InvalidRequest
	case !c.rights.Topic(auth.Read, ""):
		return nil, kerr.ClusterAuthorizationFailed
	}
	// The empty name asks for what was altered for all brokers.
	return slices.DeleteFunc(s.Settings.Describe(""), func(entry config.Entry) bool {
		return r.name == "" && entry.Source != config.SourceBroker
	}), nil
}

func (r resource) describe(entry config.Entry, withSynonyms bool) kmsg.DescribeConfigsResponseResourceConfig {
	value := func(text string) *string {
		if entry.Sensitive {
			return nil
		}
		return &text
	}
	described := kmsg.DescribeConfigsResponseResourceConfig{
		Name: entry.Name, Value: value(entry.Value), Source: r.source(entry.Source), ConfigType: configTypes[entry.Kind],
		ReadOnly: entry.ReadOnly, IsSensitive: entry.Sensitive,
	}
	for _, synonym := range entry.Synonyms {
		if withSynonyms {
			described.ConfigSynonyms = append(described.ConfigSynonyms,
				kmsg.DescribeConfigsResponseResourceConfigConfigSynonym{
					Name: synonym.Name, Value: value(synonym.Value), Source: r.source(synonym.Source),
				})
		}
	}
	return described
}
