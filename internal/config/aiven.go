package config

import (
	"errors"
	"slices"
	"strings"
)

var (
	aivenURLSyntax = syntax{"s3://bucket/ or file:///path/, followed by Aiven's key.prefix", parseAivenURL}
	aivenKeySyntax = syntax{"id=path", parseAivenKey}
)

// parseAivenURL keeps what follows the last slash, because Aiven's plugin adds no slash after its prefix.
func parseAivenURL(text string) (string, error) {
	whole, err := parseStoreURL(text)
	if err != nil {
		return "", err
	}
	_, rest, _ := strings.Cut(text, "://")
	if strings.HasPrefix(whole, "s3://") {
		bucket, prefix, _ := strings.Cut(rest, "/")
		names := strings.Split(prefix, "/")
		if slices.ContainsFunc(names[:len(names)-1], func(name string) bool { return strings.Trim(name, ".") == "" }) {
			return "", errors.New("a prefix with an empty name between its slashes cannot be read")
		}
		return "s3://" + bucket + "/" + prefix, nil
	}
	if strings.HasSuffix(rest, "/") {
		return strings.TrimSuffix(whole, "/") + "/", nil
	}
	return whole, nil
}

func parseAivenKey(text string) (string, error) {
	id, path, _ := strings.Cut(text, "=")
	id = strings.TrimSpace(id)
	if id == "" {
		return "", errRefused
	}
	path, err := parsePath(strings.TrimSpace(path))
	return id + "=" + path, err
}
