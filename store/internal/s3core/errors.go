package s3core

import (
	"errors"
	"fmt"
	"net/http"
	"strings"
	"unicode"

	"github.com/aws/aws-sdk-go-v2/aws"

	"github.com/tiercel/tiercel/store"
)

// notS3 is the code that we give to a reply that is not in S3's format.
const notS3 = "NotS3"

// The codes of failures to get credentials, for which no request reaches the store.
const (
	noCredentials          = "NoCredentials"
	credentialsRefused     = "CredentialsRefused"
	credentialsUnavailable = "CredentialsUnavailable"
)

// replyError is an error reply. kind is the matching error of package store, if there is one.
type replyError struct {
	kind                  error
	status                int
	code, message, region string
}

func (e *replyError) Error() string {
	text := e.message
	if e.code != notS3 {
		text = strings.TrimSuffix(e.code+": "+text, ": ")
	}
	if e.status != 0 {
		text += fmt.Sprintf(" (HTTP %d)", e.status)
	}
	if e.kind != nil {
		text = e.kind.Error() + ": " + text
	}
	return text
}

func (e *replyError) Unwrap() error { return e.kind }

// ErrorCode returns S3's name for the error.
func (e *replyError) ErrorCode() string { return e.code }

// BucketRegion returns the bucket's region, if the store named it.
func (e *replyError) BucketRegion() string { return e.region }

// CredentialFault reports whether there are no credentials that the store accepts, whatever the request.
func (e *replyError) CredentialFault() bool {
	return e.code == noCredentials || e.code == credentialsRefused || refusesCredentials(e.code)
}

func kindOf(status int, code string) error {
	switch code {
	case "NoSuchKey":
		return store.ErrNotFound
	case "NoSuchBucket":
		return store.ErrNoBucket
	case "NoSuchUpload":
		return store.ErrNoUpload
	case "PreconditionFailed":
		return store.ErrExists
	case "InvalidRange":
		return store.ErrRange
	case "BadDigest", "InvalidDigest", "XAmzContentChecksumMismatch":
		return store.ErrChecksum
	case "InvalidPart", "InvalidPartOrder", "EntityTooSmall":
		return store.ErrInvalidPart
	case "QuotaExceeded", "XMinioStorageFull", "XMinioAdminBucketQuotaExceeded":
		return store.ErrFull
	case "NotImplemented":
		return errors.ErrUnsupported
	case "InternalError", "SlowDown", "ServiceUnavailable", "RequestTimeout", "IncompleteBody",
		"ConditionalRequestConflict", "OperationAborted", "KMS.ThrottlingException":
		return store.ErrUnavailable
	}
	switch {
	case status == http.StatusPreconditionFailed:
		return store.ErrExists
	case status == http.StatusRequestedRangeNotSatisfiable:
		return store.ErrRange
	case status == http.StatusInsufficientStorage:
		return store.ErrFull
	case status == http.StatusNotImplemented:
		return errors.ErrUnsupported
	case status == http.StatusUnauthorized, status == http.StatusForbidden, code == "AccessDenied", refusesCredentials(code):
		return store.ErrDenied
	case status >= 500, status == http.StatusRequestTimeout, status == http.StatusTooManyRequests:
		return store.ErrUnavailable
	case status < 300 && code != notS3:
		// The store failed after it had sent its status line.
		return store.ErrUnavailable
	}
	return nil
}

func refusesCredentials(code string) bool {
	switch code {
	case "ExpiredToken", "InvalidToken", "InvalidTokenId", "TokenRefreshRequired", "InvalidAccessKeyId", "SignatureDoesNotMatch":
		return true
	}
	return false
}

// refusesForm reports whether the store may have rejected the request because of
// its checksum headers. Stores have no common error code for that.
func refusesForm(err error) bool {
	reply, ok := errors.AsType[*replyError](err)
	return ok && (errors.Is(err, errors.ErrUnsupported) || (reply.status == http.StatusBadRequest && reply.kind == nil))
}

// printable makes text from a server fit for a log: short, on one line, and
// without the credentials that it may have echoed.
func printable(text string, credentials aws.Credentials) string {
	for _, secret := range []string{credentials.SessionToken, credentials.SecretAccessKey, credentials.AccessKeyID} {
		// Anything shorter would match ordinary words.
		if len(secret) >= 8 {
			text = strings.ReplaceAll(text, secret, "[hidden]")
		}
	}
	return fmt.Sprintf("%.300s", strings.Join(strings.FieldsFunc(text, func(r rune) bool {
		return r == ' ' || !unicode.IsPrint(r)
	}), " "))
}
