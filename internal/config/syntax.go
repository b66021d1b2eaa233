package config

import (
	"errors"
	"net"
	"net/url"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
)

var (
	pathSyntax     = syntax{"a path", parsePath}
	hostPortSyntax = syntax{"host:port", parseHostPort}
	listenSyntax   = syntax{"host:port or unix:///path", parseListen}
	storeURLSyntax = syntax{"s3://bucket/prefix or file:///path", parseStoreURL}
	endpointSyntax = syntax{"https://host[:port] or http://host[:port]", parseEndpoint}
	nameSyntax     = syntax{"a name without spaces", parseName}
	identitySyntax = syntax{"an identity or *", func(text string) (string, error) { return text, nil }}

	bucketPattern = regexp.MustCompile(`^[A-Za-z0-9._-]{1,255}$`)

	errCredentials = errors.New("credentials come from the standard AWS chain, such as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")
)

func parsePath(text string) (string, error) {
	if text == "" {
		return "", errRefused
	}
	if text == "~" || strings.HasPrefix(text, "~/") {
		return "", errors.New("~ is not expanded")
	}
	return filepath.Abs(text)
}

func parseHostPort(text string) (string, error) {
	host, port, err := net.SplitHostPort(text)
	if err != nil || strings.ContainsAny(host, "/@ ") {
		return "", errRefused
	}
	if _, err := strconv.ParseUint(port, 10, 16); err != nil {
		return "", errors.New("a port is a number from 0 to 65535")
	}
	return text, nil
}

func parseListen(text string) (string, error) {
	path, ok := strings.CutPrefix(text, "unix://")
	if !ok {
		return parseHostPort(text)
	}
	path, err := parsePath(path)
	return "unix://" + path, err
}

func parseStoreURL(text string) (string, error) {
	scheme, rest, _ := strings.Cut(text, "://")
	switch strings.ToLower(scheme) {
	case "file":
		path, err := parsePath(rest)
		return "file://" + path, err
	case "s3":
		bucket, _, _ := strings.Cut(rest, "/")
		if strings.Contains(rest, "@") && !bucketPattern.MatchString(bucket) {
			return "", errCredentials
		}
		if strings.ContainsAny(rest, "?#") {
			return "", errors.New("options such as the region are settings of their own")
		}
		if bucketPattern.MatchString(bucket) {
			return "s3://" + strings.TrimRight(rest, "/"), nil
		}
	case "http", "https":
		return "", errors.New("the server's address goes in store.endpoint")
	}
	return "", errRefused
}

func parseEndpoint(text string) (string, error) {
	if strings.Contains(text, "@") {
		return "", errCredentials
	}
	u, err := url.Parse(text)
	if err != nil || u.Scheme != "http" && u.Scheme != "https" || u.Hostname() == "" || strings.ContainsAny(text, "?#") {
		return "", errRefused
	}
	return strings.TrimRight(text, "/"), nil
}

func parseName(text string) (string, error) {
	if strings.Contains(text, " ") {
		return "", errRefused
	}
	return text, nil
}
