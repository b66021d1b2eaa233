package kafka_test

import (
	"fmt"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// tool returns the command that one of Kafka's scripts runs.
func (r release) tool(class string, args ...string) *exec.Cmd {
	return exec.Command("java", slices.Concat(quickJVM, []string{
		"-Dorg.slf4j.simpleLogger.defaultLogLevel=warn", "-cp", r.libs(), "org.apache.kafka.tools." + class,
	}, args)...)
}

// The main classes of kafka-topics.sh, kafka-get-offsets.sh and kafka-consumer-groups.sh.
const topicsTool, offsetsTool, groupsTool = "TopicCommand", "GetOffsetShell", "consumer.group.ConsumerGroupCommand"

// toolRun has a tool's lines in sorted order, with one space between words.
type toolRun struct {
	class, args string
	lines       []string
}

// runTools expects the groups of the clients that have read the topic.
func runTools(t *testing.T, r release, address string, topic *tieredTopic) (runs []toolRun) {
	middle := topic.partitions[endsSettled].batches[20].MaxTimestamp
	const group = " --group console-read_committed-group"
	for _, run := range []toolRun{
		{class: topicsTool, args: "--list"},
		{class: topicsTool, args: "--describe --topic history"},
		{class: offsetsTool, args: "--topic history --time earliest"},
		{class: offsetsTool, args: "--topic history --time latest"},
		{class: offsetsTool, args: "--topic history --time latest-tiered"},
		{class: offsetsTool, args: fmt.Sprint("--topic history --time ", middle)},
		{class: groupsTool, args: "--list"},
		{class: groupsTool, args: "--list --state"},
		{class: groupsTool, args: "--reset-offsets --all-topics --to-earliest --execute" + group},
		{class: groupsTool, args: "--reset-offsets --topic history:0,1 --shift-by 5 --execute" + group},
		{class: groupsTool, args: "--describe" + group},
		{class: groupsTool, args: "--delete-offsets --topic history:0" + group},
		{class: groupsTool, args: "--describe" + group},
		{class: groupsTool, args: "--delete" + group},
		{class: groupsTool, args: "--list"},
	} {
		cmd := r.tool(run.class, append([]string{"--bootstrap-server", address}, strings.Fields(run.args)...)...)
		for line := range strings.Lines(output(t, cmd)) {
			if words := strings.Fields(line); len(words) > 0 {
				run.lines = append(run.lines, strings.Join(words, " "))
			}
		}
		require.NotEmpty(t, run.lines, "%s", cmd)
		slices.Sort(run.lines)
		runs = append(runs, run)
	}
	return runs
}

func requireToolsAgree(t *testing.T, topic *tieredTopic, brokers, listeners []toolRun) {
	for i, run := range brokers {
		var want []string
		for _, line := range run.lines {
			// Kafka's internal topics are not tiered.
			if !strings.HasPrefix(line, "__") {
				want = append(want, asFromBucket(t, topic, run, line))
			}
		}
		assert.Equal(t, want, listeners[i].lines, "%s %s", run.class, run.args)
	}
}

var (
	brokerNode     = regexp.MustCompile(`(Leader|Replicas|Isr): 1`)
	topicSettings  = regexp.MustCompile(`Configs: .*`)
	eligibleLeader = regexp.MustCompile(`Elr:`)
)

// asFromBucket changes, in a line that a tool printed for the broker, what the bucket cannot have.
func asFromBucket(t *testing.T, topic *tieredTopic, run toolRun, line string) string {
	end := func(partition string) int64 { return topic.partitions[numbers(t, partition)[0]].ends[uncommitted] }
	switch words := strings.Fields(line); {
	case run.class == topicsTool:
		// The listener is node 0, has no leader elections, and does not know the broker's settings.
		line = brokerNode.ReplaceAllString(line, "$1: 0")
		line = eligibleLeader.ReplaceAllString(line, "Elr: N/A")
		return topicSettings.ReplaceAllString(line, "Configs:")
	case strings.HasSuffix(run.args, "--time latest"):
		partition := strings.Split(line, ":")[1]
		return fmt.Sprint(topic.name, ":", partition, ":", end(partition))
	case strings.HasPrefix(run.args, "--describe") && len(words) > 5 && words[1] == topic.name:
		const partition, current, logEnd, lag = 2, 3, 4, 5
		words[logEnd] = fmt.Sprint(end(words[partition]))
		words[lag] = fmt.Sprint(end(words[partition]) - numbers(t, words[current])[0])
		return strings.Join(words, " ")
	}
	return line
}
