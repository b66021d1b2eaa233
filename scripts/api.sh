#!/usr/bin/env bash
# "check" fails if the gRPC or the exported Go API breaks a user of the last
# release. "write" makes the present API the baseline.
set -euo pipefail
cd "$(dirname "$0")/.."

baseline=integration/release/testdata/api
apidiff=$(go tool -modfile=tools/go.mod -n apidiff)
module=$(go list -m)

# Prints the packages that other modules can import.
public_packages() {
	go list -f '{{if and .GoFiles (ne .Name "main")}}{{.ImportPath}}{{end}}' ./... |
		grep -Ev '/(internal|integration)(/|$)'
}

case ${1:-} in
check)
	buf breaking --against "$baseline/proto.binpb"
	broken=
	for file in "$baseline"/*.export; do
		# The file's first line is the import path. apidiff exits with 0 even when it finds
		# a break, so its output decides.
		package=$(head -n 1 "$file")
		changes=$("$apidiff" -incompatible "$file" "$package")
		if [ -n "$changes" ]; then
			printf '%s breaks its released API:\n%s\n' "$package" "$changes" >&2
			broken=1
		fi
	done
	[ -z "$broken" ]
	;;
write)
	packages=$(public_packages)
	rm -rf "$baseline"
	mkdir -p "$baseline"
	buf build --exclude-source-info --output "$baseline/proto.binpb"
	for package in $packages; do
		name=${package#"$module"/}
		# Without -trimpath, the file would hold this machine's directories.
		CGO_ENABLED=0 GOFLAGS=-trimpath "$apidiff" -w "$baseline/${name//\//-}.export" "$package"
	done
	;;
*)
	echo "usage: $0 check|write" >&2
	exit 2
	;;
esac
