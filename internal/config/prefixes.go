package config

import (
	"errors"
	"strings"
)

var prefixSyntax = syntax{"identity=prefix", parsePrefix}

// parsePrefix splits at the last "=", since an identity that is a URI may hold one.
func parsePrefix(text string) (string, error) {
	cut := strings.LastIndexByte(text, '=')
	identity, prefix := strings.TrimSpace(text[:max(cut, 0)]), strings.TrimSpace(text[cut+1:])
	if identity == "" {
		return "", errRefused
	}
	if strings.HasSuffix(prefix, "*") {
		return "", errors.New("a prefix needs no *, and an empty one matches every name")
	}
	return identity + "=" + prefix, nil
}
