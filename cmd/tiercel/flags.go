package main

import (
	"errors"
	"fmt"
	"math"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/tiercel/tiercel/internal/config"
	"github.com/tiercel/tiercel/internal/ids"
)

// parsedFlag is a flag whose value is checked as it is parsed.
type parsedFlag[T any] struct {
	target   *T
	typeName string
	parse    func(string) (T, error)
	text     string
}

func (f *parsedFlag[T]) Type() string   { return f.typeName }
func (f *parsedFlag[T]) String() string { return f.text }

func (f *parsedFlag[T]) Set(text string) (err error) {
	f.text = text
	*f.target, err = f.parse(strings.TrimSpace(text))
	return err
}

// addFlag adds a flag that parse reads. initial is its default as a user would type it, or "" for the zero value.
func addFlag[T any](cmd *cobra.Command, target *T, name, typeName, initial string, parse func(string) (T, error), usage string) {
	flag := &parsedFlag[T]{target: target, typeName: typeName, parse: parse}
	if initial != "" {
		must(flag.Set(initial))
	}
	cmd.Flags().Var(flag, name, usage)
	must(cmd.RegisterFlagCompletionFunc(name, cobra.NoFileCompletions))
}

// addChoiceFlag adds a flag that accepts only the choices, and offers them for shell completion.
func addChoiceFlag(cmd *cobra.Command, target *string, name, initial string, choices []string, usage string) {
	*target = initial
	parse := func(text string) (string, error) {
		for _, choice := range choices {
			if strings.EqualFold(text, choice) {
				return choice, nil
			}
		}
		return "", errors.New("want " + strings.Join(choices, " or "))
	}
	cmd.Flags().Var(&parsedFlag[string]{target, "string", parse, initial}, name, usage)
	must(cmd.RegisterFlagCompletionFunc(name, cobra.FixedCompletions(choices, cobra.ShellCompDirectiveNoFileComp)))
}

// must panics on a mistake in how the commands are built, which any test would hit.
func must(err error) {
	if err != nil {
		panic(err)
	}
}

// parseCount reads decimal numbers only. pflag would read the zero-padded offset in a segment's file name as octal.
func parseCount[T int32 | int64](text string) (T, error) {
	limit := int64(math.MaxInt64)
	if int64(T(limit)) != limit {
		limit = math.MaxInt32
	}
	n, err := strconv.ParseInt(text, 10, 64)
	if err != nil || n < 0 || n > limit {
		return 0, fmt.Errorf("want a whole number from 0 to %d", limit)
	}
	return T(n), nil
}

// parseOptionalCount is for a flag whose absence differs from 0.
func parseOptionalCount[T int32 | int64](text string) (*T, error) {
	n, err := parseCount[T](text)
	return &n, err
}

func parsePositiveSize(text string) (int64, error) {
	size, err := config.ParseSize(text)
	if err == nil && size == 0 {
		err = errors.New("want at least 1 byte")
	}
	return size, err
}

// parseDuration adds days, such as 7d or 1d12h, to Go's durations.
func parseDuration(text string) (time.Duration, error) {
	errBad := errors.New("want a duration such as 90s, 12h or 7d")
	var days time.Duration
	if count, rest, ok := strings.Cut(text, "d"); ok {
		hours, err := time.ParseDuration(count + "h")
		if err != nil || strings.Trim(count, "0123456789.") != "" || hours > math.MaxInt64/24 {
			return 0, errBad
		}
		days, text = 24*hours, rest
		if text == "" {
			return days, nil
		}
	}
	rest, err := time.ParseDuration(text)
	if err != nil || rest < 0 || days+rest < 0 {
		return 0, errBad
	}
	return days + rest, nil
}

// parseTime returns Unix milliseconds. A time with no zone is in UTC, and a duration counts back from now.
func parseTime(text string) (*int64, error) {
	if ms, err := parseCount[int64](text); err == nil {
		return &ms, nil
	}
	if ago, err := parseDuration(strings.TrimSpace(strings.TrimSuffix(text, "ago"))); err == nil {
		return new(max(time.Now().Add(-ago).UnixMilli(), 0)), nil
	}
	for _, layout := range []string{time.RFC3339, "2006-01-02T15:04:05", "2006-01-02T15:04", time.DateOnly} {
		if at, err := time.Parse(layout, strings.ToUpper(strings.Replace(text, " ", "T", 1))); err == nil {
			return new(max(at.UnixMilli(), 0)), nil
		}
	}
	return nil, errors.New("want a time such as 2026-01-31T14:00:00Z, a date, Unix milliseconds, or a duration ago such as 2h")
}

func parseTopic(text string) (string, error) { return text, ids.CheckTopic(text) }

func parseID(text string) (string, error) {
	id, err := ids.ParseID(text)
	return id.String(), err
}

// partitionFlags name one partition.
type partitionFlags struct {
	topic, topicID string
	number         int32
}

func (p *partitionFlags) register(cmd *cobra.Command) {
	p.registerOptional(cmd)
	must(cmd.MarkFlagRequired("topic"))
}

func (p *partitionFlags) registerOptional(cmd *cobra.Command) {
	addFlag(cmd, &p.topic, "topic", "name", "", parseTopic, "the topic (required)")
	addFlag(cmd, &p.number, "partition", "int", "0", parseCount[int32], "the partition (default 0)")
	addFlag(cmd, &p.topicID, "topic-id", "id", "", parseID, "the topic's id, if several topics have had its name")
}

func (p partitionFlags) String() string { return partitionName(p.topic, p.number) }

func partitionName(topic string, number int32) string {
	return ids.Partition{Topic: topic, Number: number}.String()
}

// filterFlags narrow a command to a topic, or to one of its partitions.
type filterFlags struct {
	topic     string
	partition *int32
}

func (f *filterFlags) register(cmd *cobra.Command) {
	addFlag(cmd, &f.topic, "topic", "name", "", parseTopic, "only this topic")
	addFlag(cmd, &f.partition, "partition", "int", "", parseOptionalCount[int32], "only this partition of the topic")
	cmd.PreRunE = func(*cobra.Command, []string) error {
		if f.partition != nil && f.topic == "" {
			return errors.New("--partition needs --topic")
		}
		return nil
	}
}

// settingsFlags are those of serve, and of the commands that open the store.
type settingsFlags struct {
	file string
	set  []string
}

func (s *settingsFlags) register(cmd *cobra.Command) {
	cmd.Flags().StringVar(&s.file, "config", "", "a Java properties `file` of settings")
	cmd.Flags().StringArrayVar(&s.set, "set", nil, "a setting as `key=value`, which beats the environment and the file; may be repeated")
}

func oneArgument(name string) cobra.PositionalArgs {
	return func(cmd *cobra.Command, args []string) error {
		if len(args) != 1 {
			return fmt.Errorf("want one %s, got %d arguments (see %s --help)", name, len(args), cmd.CommandPath())
		}
		return nil
	}
}
