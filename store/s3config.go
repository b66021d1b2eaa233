package store

// S3Config says where a driver finds its bucket, and how it writes there.
// Credentials come from the standard AWS chain, and refresh.
type S3Config struct {
	Bucket string
	// Prefix goes before every key, with a slash between. It may be empty.
	Prefix string
	// Endpoint is an http or https URL with no path, at which buckets are
	// addressed by path. Empty means the AWS configuration's, or else AWS.
	Endpoint string
	// Region is never discovered. Empty means the AWS configuration's, or else
	// us-east-1.
	Region string
	// CAFile holds PEM certificates to trust as well as the system's. Empty
	// means AWS_CA_BUNDLE.
	CAFile string
	// ServerSideEncryption is empty for the bucket's default, or a value of
	// S3's x-amz-server-side-encryption header: "AES256" or "aws:kms".
	ServerSideEncryption string
	// KMSKeyID chooses the key for "aws:kms".
	KMSKeyID string
	// StorageClass applies to each write that names no class itself. Empty means the store's default.
	StorageClass string
}
