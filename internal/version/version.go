// Package version names the release that the binary was built from.
package version

import "runtime/debug"

// release is set by the linker:
// -X github.com/tiercel/tiercel/internal/version.release=v1.2.3
var release string

// String returns the linker's value, else the version that the go command
// recorded, else "devel".
func String() string {
	if release != "" {
		return release
	}
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" && info.Main.Version != "(devel)" {
		return info.Main.Version
	}
	return "devel"
}
