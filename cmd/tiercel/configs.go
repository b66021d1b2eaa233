package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

type configsOptions struct {
	client
	entityType, entityName string
	entityDefault          bool
	topic, broker          string
	brokerDefaults         bool

	describe, all, asJSON bool
	alter, validateOnly   bool
	add, del              []string
	addFile               string
}

func newConfigsCommand() *cobra.Command {
	var o configsOptions
	cmd := &cobra.Command{
		Use:   "configs (--describe | --alter)",
		Short: "Describe and alter settings, as kafka-configs.sh does",
		Long: `Describes and alters the settings of a topic or of the sidecar, with the flags and
output of kafka-configs.sh. A change is durable, and in force without a restart.
"brokers" means the one sidecar that is called, with or without --entity-default.`,
		Example: `  tiercel configs --topic events --alter --add-config segment.bytes=16GiB
  tiercel configs --topic events --describe --all
  tiercel configs --entity-type brokers --entity-default --alter --add-config fetch.max.bytes=8MiB
  tiercel configs --broker-defaults --alter --delete-config fetch.max.bytes`,
		Args: cobra.NoArgs,
	}
	flags := cmd.Flags()
	addChoiceFlag(cmd, &o.entityType, "entity-type", "", []string{"topics", "brokers"}, "topics or brokers")
	flags.StringVar(&o.entityName, "entity-name", "", "the topic's `name`, or the broker's id")
	flags.BoolVar(&o.entityDefault, "entity-default", false, "with --entity-type brokers, in place of an id")
	addFlag(cmd, &o.topic, "topic", "name", "", parseTopic, "short for --entity-type topics --entity-name")
	flags.StringVar(&o.broker, "broker", "", "short for --entity-type brokers --entity-name `id`")
	flags.BoolVar(&o.brokerDefaults, "broker-defaults", false, "short for --entity-type brokers --entity-default")
	flags.BoolVar(&o.describe, "describe", false, "list the altered settings")
	flags.BoolVar(&o.all, "all", false, "with --describe, list every setting")
	addJSONFlag(cmd, &o.asJSON)
	flags.BoolVar(&o.alter, "alter", false, "change settings, all or none")
	flags.StringArrayVar(&o.add, "add-config", nil, "the settings to set, as `k=v,k2=v2`")
	flags.StringVar(&o.addFile, "add-config-file", "", "a properties `file` of settings to set")
	flags.StringSliceVar(&o.del, "delete-config", nil, "the `keys` to return to their start-up values")
	flags.BoolVar(&o.validateOnly, "validate-only", false, "with --alter, check the changes without making them")
	cmd.MarkFlagsOneRequired("describe", "alter")
	cmd.MarkFlagsOneRequired("entity-type", "topic", "broker", "broker-defaults")
	for _, exclusive := range [][]string{
		{"entity-type", "topic", "broker", "broker-defaults"},
		{"entity-name", "entity-default", "topic", "broker", "broker-defaults"},
		{"describe", "alter"}, {"describe", "add-config", "add-config-file"}, {"describe", "delete-config"}, {"describe", "validate-only"},
		{"alter", "all"}, {"alter", "json"},
	} {
		cmd.MarkFlagsMutuallyExclusive(exclusive...)
	}
	o.registerAsKafkaTool(cmd, func(ctx context.Context, _ []string) error { return o.run(ctx, cmd) })
	return cmd
}

func (o *configsOptions) run(ctx context.Context, cmd *cobra.Command) error {
	name := cmp.Or(o.entityName, o.topic, o.broker)
	isTopic, isDefault := o.entityType == "topics" || o.topic != "", o.entityDefault || o.brokerDefaults
	switch {
	case isTopic && isDefault:
		return errors.New("topics have no --entity-default: their defaults are settings of --entity-type brokers")
	case o.alter && name == "" && !isDefault:
		return errors.New("--alter needs --entity-name, or for brokers --entity-default")
	case isTopic && name == "":
		return o.describeEveryTopic(ctx, cmd.OutOrStdout())
	case isTopic && o.alter:
		return o.alterEntity(ctx, cmd, name, "config for topic "+name)
	case isTopic:
		return o.describeEntity(ctx, cmd.OutOrStdout(), name, "Dynamic", "topic "+name)
	case isDefault && o.alter:
		return o.alterEntity(ctx, cmd, "", "default config for brokers in the cluster")
	case isDefault:
		return o.describeEntity(ctx, cmd.OutOrStdout(), "", "Default", "brokers in the cluster")
	}
	own, err := o.checkBroker(ctx, strings.Fields(name)...)
	if err != nil {
		return err
	}
	if o.alter {
		return o.alterEntity(ctx, cmd, "", "config for broker "+name)
	}
	return o.describeEntity(ctx, cmd.OutOrStdout(), "", "Dynamic", "broker "+cmp.Or(name, own))
}

func (o *configsOptions) describeEveryTopic(ctx context.Context, w io.Writer) error {
	s, err := o.status(ctx, "")
	if err != nil {
		return err
	}
	for _, p := range slices.CompactFunc(s.Partitions, func(a, b *pb.PartitionStatus) bool { return a.Topic == b.Topic }) {
		if err := o.describeEntity(ctx, w, p.Topic, "Dynamic", "topic "+p.Topic); err != nil {
			return err
		}
	}
	return nil
}

func (o *configsOptions) describeEntity(ctx context.Context, w io.Writer, topic, heading, entity string) error {
	reply, err := o.admin.DescribeConfigs(ctx, &pb.DescribeConfigsRequest{Topic: topic})
	if err != nil {
		return err
	}
	altered := pb.ConfigSource_CONFIG_SOURCE_DYNAMIC_TOPIC_CONFIG
	if topic == "" {
		altered = pb.ConfigSource_CONFIG_SOURCE_DYNAMIC_BROKER_CONFIG
	}
	if o.all {
		heading = "All"
	} else {
		reply.Configs = slices.DeleteFunc(reply.Configs, func(entry *pb.ConfigEntry) bool { return entry.Source != altered })
	}
	if o.asJSON {
		object := jsonObject(reply.ProtoReflect())
		object["topic"] = topic
		return printJSON(w, object)
	}
	err = printLine(w, "%s configs for %s are:", heading, entity)
	for _, entry := range reply.Configs {
		err = cmp.Or(err, printLine(w, "  %s", formatConfig(entry)))
	}
	return err
}

func formatConfig(entry *pb.ConfigEntry) string {
	shown := func(value string) string {
		if entry.Sensitive {
			return "null"
		}
		return value
	}
	var synonyms []string
	for _, s := range entry.Synonyms {
		synonyms = append(synonyms, fmt.Sprintf("%s:%s=%s", strings.TrimPrefix(s.Source.String(), "CONFIG_SOURCE_"), s.Name, shown(s.Value)))
	}
	return fmt.Sprintf("%s=%s sensitive=%t synonyms={%s}", entry.Name, shown(entry.Value), entry.Sensitive, strings.Join(synonyms, ", "))
}

func (o *configsOptions) alterEntity(ctx context.Context, cmd *cobra.Command, topic, what string) error {
	request := &pb.AlterConfigsRequest{Topic: topic, ValidateOnly: o.validateOnly}
	var err error
	if o.addFile != "" {
		request.Set, err = readPropertyMap(o.addFile)
	} else {
		request.Set, err = parseAddConfig(strings.Join(o.add, ","))
	}
	if err != nil {
		return err
	}
	for _, key := range o.del {
		request.Delete = append(request.Delete, strings.TrimSpace(key))
	}
	if len(request.Set)+len(request.Delete) == 0 {
		return errors.New("--alter needs a setting in --add-config, --add-config-file or --delete-config")
	}
	reply, err := o.admin.AlterConfigs(ctx, request)
	if err != nil {
		return err
	}
	for _, warning := range reply.Warnings {
		note(cmd, "warning: %s", warning)
	}
	if o.validateOnly {
		return printLine(cmd.OutOrStdout(), "The %s is valid. Nothing was changed.", what)
	}
	return printLine(cmd.OutOrStdout(), "Completed updating %s.", what)
}

// parseAddConfig reads k=v,k2=[a,b], where brackets protect commas.
func parseAddConfig(text string) (map[string]string, error) {
	bracketed := false
	pairs := strings.FieldsFunc(text, func(r rune) bool {
		bracketed = r == '[' || bracketed && r != ']'
		return r == ',' && !bracketed
	})
	set := map[string]string{}
	for _, pair := range pairs {
		key, value, ok := strings.Cut(pair, "=")
		if !ok {
			return nil, fmt.Errorf("--add-config %q: want key=value", pair)
		}
		value = strings.TrimSpace(value)
		if strings.HasPrefix(value, "[") && strings.HasSuffix(value, "]") {
			value = value[1 : len(value)-1]
		}
		set[strings.TrimSpace(key)] = value
	}
	return set, nil
}
