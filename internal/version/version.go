// Package version names the release that the binary was built from.
package version

import "runtime/debug"

// release is set by the linker, with this flag:
// -X github.com/tiercel/tiercel/internal/version.release=v1.2.3
var release string

// String returns the version that the linker set. Without one, it returns the module
// version that the go command recorded, or "devel" if there is none.
func String() string {
	if release != "" {
		return release
	}
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" && info.Main.Version != "(devel)" {
		return info.Main.Version
	}
	return "devel"
}
