package main

import (
	"errors"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/spf13/cobra"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestEveryCommandHasExamplesAndIsDocumented(t *testing.T) {
	page, err := os.ReadFile("../../docs/cli.md")
	require.NoError(t, err)
	var check func(cmd *cobra.Command)
	check = func(cmd *cobra.Command) {
		assert.Contains(t, cmd.Example, cmd.CommandPath())
		checkCommandsIn(t, cmd.CommandPath(), cmd.Example)
		assert.Contains(t, string(page), "`"+strings.TrimPrefix(cmd.CommandPath(), "tiercel "))
		for _, child := range cmd.Commands() {
			check(child)
		}
	}
	check(newRootCommand())
}

func TestCommandsInTheManualAreAccepted(t *testing.T) {
	pages, err := filepath.Glob("../../docs/*.md")
	require.NoError(t, err)
	checked := 0
	for _, path := range append(pages, "../../README.md") {
		page, err := os.ReadFile(path)
		require.NoError(t, err)
		for _, block := range regexp.MustCompile("(?s)```sh\n(.*?)```").FindAllString(string(page), -1) {
			checked += checkCommandsIn(t, path, block)
		}
	}
	assert.Greater(t, checked, 40)
}

// shellCommand matches the arguments of a call of tiercel, up to a comment or an operator of the shell.
var shellCommand = regexp.MustCompile(`(?m)(?:^|[|(])\s*tiercel ([^\n#|&<>;)]*)`)

var idPlaceholder = regexp.MustCompile(`\b(TOPIC_)?ID\b`)

// checkCommandsIn parses each call of tiercel in a script, without running it, and returns how many there are.
func checkCommandsIn(t *testing.T, source, script string) int {
	script = idPlaceholder.ReplaceAllString(script, "AO1MfyAXBL_XabkgDU104w")
	calls := shellCommand.FindAllStringSubmatch(strings.ReplaceAll(script, "\\\n", " "), -1)
	for _, call := range calls {
		cmd, args, err := newRootCommand().Find(strings.Fields(call[1]))
		if err == nil {
			err = cmd.ParseFlags(args)
		}
		if err == nil {
			err = errors.Join(cmd.ValidateArgs(cmd.Flags().Args()), cmd.ValidateRequiredFlags(), cmd.ValidateFlagGroups())
		}
		assert.NoError(t, err, "%s: tiercel %s", source, call[1])
	}
	return len(calls)
}
