#!/usr/bin/env bash
# Builds a release into dist/: an archive per platform, the plugin, the licence
# and checksums. VERSION and PLATFORMS override the defaults below.
set -euo pipefail
cd "$(dirname "$0")/.."

version=${VERSION:-$(git describe --tags --match 'v*' --always --dirty)}
read -ra platforms <<<"${PLATFORMS:-linux/amd64 linux/arm64 darwin/amd64 darwin/arm64}"
if [[ ! $version =~ ^[0-9A-Za-z][0-9A-Za-z.+-]*$ ]]; then
	printf 'VERSION is %q: want letters, digits and ".+-", such as v1.2.3\n' "$version" >&2
	exit 1
fi

stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT
mkdir "$stage/dist"

# Prints the licences of the linked modules, which require that they ship with the binary.
linked_licences() {
	local module dir file
	{
		echo "Go $(go env GOROOT)"
		go list -deps -f '{{with .Module}}{{if not .Main}}{{.Path}} {{.Dir}}{{end}}{{end}}' ./cmd/tiercel | sort -u
	} | while read -r module dir; do
		for file in "$dir"/{LICEN[CS]E,COPYING,NOTICE}*; do
			if [ -f "$file" ]; then
				printf '\n======== %s: %s\n\n' "$module" "${file##*/}"
				cat "$file"
			fi
		done
	done
}

for platform in "${platforms[@]}"; do
	export CGO_ENABLED=0 GOOS=${platform%/*} GOARCH=${platform#*/}
	name=tiercel-$version-$GOOS-$GOARCH
	echo "building $name"
	go build -trimpath -ldflags "-s -w -X $(go list -m)/internal/version.release=$version" \
		-o "$stage/$name/tiercel" ./cmd/tiercel
	linked_licences >"$stage/$name/THIRD_PARTY_LICENSES"
	git ls-files -z LICENSE README.md docs deploy | tar -c --null -T - -f - | tar -x -C "$stage/$name" -f -
	tar -czf "$stage/dist/$name.tar.gz" --owner=0 --group=0 --numeric-owner -C "$stage" "$name"
done

echo "building tiercel-kafka-$version.jar"
mvn -B -q -f plugin -Dmaven.test.skip -Drevision="${version#v}" package
cp plugin/target/tiercel-kafka.jar "$stage/dist/tiercel-kafka-$version.jar"
cp LICENSE "$stage/dist"

sha256=(sha256sum)
command -v sha256sum >/dev/null || sha256=(shasum -a 256)
(cd "$stage/dist" && "${sha256[@]}" -- *) >"$stage/SHA256SUMS"
mv "$stage/SHA256SUMS" "$stage/dist"

# dist/ is replaced last, so that a failed build never leaves half a release there.
rm -rf dist
mv "$stage/dist" dist
cat dist/SHA256SUMS
