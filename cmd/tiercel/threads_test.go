package main

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestThreadsAreAddedOnlyToASmallMachineWithNoLimit(t *testing.T) {
	assert.True(t, needsThreads("", 2, 2))
	assert.False(t, needsThreads("2", 2, 2), "GOMAXPROCS is set")
	assert.False(t, needsThreads("", 2, 16), "a container's limit")
	assert.False(t, needsThreads("", 16, 16))
}
