// Package server runs a sidecar, also inside another program.
//
// A sidecar may be killed at any moment: synced appends, finished copies and
// accepted deletes survive, and interrupted copies resume. Several may run in one
// process if their directories differ.
package server

import (
	"context"
	"io"
	"net"

	"github.com/tiercel/tiercel/internal/config"
	"github.com/tiercel/tiercel/internal/sidecar"
)

// Options are the arguments of Run. The zero value runs with the defaults.
type Options struct {
	// ConfigFile is a Java properties file.
	ConfigFile string
	// Environ, as from os.Environ, beats ConfigFile. It is read for settings only:
	// the store's credentials come from the process's own environment.
	Environ []string
	// Set holds key=value settings, which beat Environ.
	Set []string
	// Log gets the log; nil means standard error.
	Log io.Writer
	// OnReady, if set, is told the gRPC address once calls are served.
	OnReady func(net.Addr)
}

// Run serves until ctx ends, and then lets calls finish for up to
// shutdown.timeout.ms.
func Run(ctx context.Context, options Options) error {
	return sidecar.Run(ctx, sidecar.Options{
		Settings: config.Sources{File: options.ConfigFile, Environ: options.Environ, Set: options.Set},
		Log:      options.Log,
		OnReady:  options.OnReady,
	})
}
