package storeclient

import (
	"strings"

	"github.com/tiercel/tiercel/internal/config"
)

// OptionsOf returns the options that the store's settings stand for.
func OptionsOf(c config.Store) Options {
	// With the default store, an endpoint is meant for Aiven's bucket alone.
	if c.IsDefault && strings.HasPrefix(c.AivenURL, "s3://") {
		c.Endpoint = ""
	}
	return Options{
		URL: c.URL, Endpoint: c.Endpoint, Region: c.Region, Driver: c.Driver, CAFile: c.CAFile, SSE: c.SSE, KMSKeyID: c.KMSKeyID,
		StorageClass: c.StorageClass, ReadOnly: c.ReadOnly, StallTimeout: c.StallTimeout,
	}
}
