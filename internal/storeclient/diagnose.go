package storeclient

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/url"
	"strings"
	"time"

	"github.com/tiercel/tiercel/store"
)

// refusal is an error reply, as both S3 drivers give it.
type refusal interface {
	error
	ErrorCode() string
	BucketRegion() string
	CredentialFault() bool
}

// diagnose names the step of the check that failed, and adds advice on what to change.
func diagnose(ctx context.Context, err error, failed step, o Options) error {
	if reply, ok := errors.AsType[refusal](err); ok && reply.ErrorCode() == "CredentialsUnavailable" {
		return fmt.Errorf("the source of the store's credentials does not answer: %w", err)
	}
	if advice := endpointAdvice(ctx, err, o); advice != "" {
		// The cause is not wrapped: the driver may have called it an outage, but waiting will not help.
		return fmt.Errorf("%s: %s", advice, strings.Replace(err.Error(), store.ErrUnavailable.Error()+": ", "", 1))
	}
	switch {
	case errors.Is(err, store.ErrUnavailable):
		return fmt.Errorf("%s does not answer (if it should be up, check %s): %w", where(o), settingEndpoint, err)
	case errors.Is(err, context.DeadlineExceeded):
		return fmt.Errorf("%s does not answer in time: %w: %w", where(o), store.ErrUnavailable, err)
	case errors.Is(err, context.Canceled):
		return err
	}
	return fmt.Errorf("%s: %w", advice(err, failed, o), err)
}

func where(o Options) string {
	if o.Endpoint == "" {
		return "the store " + quote(o.URL)
	}
	return "the store at " + quote(o.Endpoint)
}

func endpointAdvice(ctx context.Context, err error, o Options) string {
	endpoint := settingEndpoint + " " + quote(o.Endpoint)
	if o.Endpoint == "" {
		endpoint = fmt.Sprintf("the endpoint that %s and the AWS configuration give", settingRegion)
	}
	if dns, ok := errors.AsType[*net.DNSError](err); ok && dns.IsNotFound {
		return endpoint + " names an unknown host; check its spelling"
	}
	if _, ok := errors.AsType[tls.RecordHeaderError](err); ok {
		return endpoint + " does not speak TLS; try http://"
	}
	if _, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
		return fmt.Sprintf("%s has a certificate that is not trusted; name its CA in %s, and use a host name that it covers", endpoint, settingCAFile)
	}
	text := err.Error()
	reply, isReply := errors.AsType[refusal](err)
	switch {
	case (!isReply || reply.ErrorCode() == "NotS3") && speaksTLS(ctx, o.Endpoint):
		return endpoint + " wants TLS; try https://"
	case strings.Contains(text, "malformed HTTP"), strings.Contains(text, "must be made to API port"),
		isReply && reply.ErrorCode() == "NotS3" && !errors.Is(err, store.ErrUnavailable):
		return endpoint + " is not an S3 API; check the scheme and the port (MinIO's API is on 9000, its console on 9001)"
	}
	return ""
}

// speaksTLS tries a handshake with an http:// endpoint. A TLS port has no one
// way of answering plain HTTP, and often just resets the connection.
func speaksTLS(ctx context.Context, endpoint string) bool {
	u, err := url.Parse(endpoint)
	if err != nil || u.Scheme != "http" || u.Port() == "" {
		return false
	}
	ctx, cancel := context.WithTimeout(ctx, 2*time.Second)
	defer cancel()
	conn, err := new(tls.Dialer).DialContext(ctx, "tcp", u.Host)
	if err == nil {
		conn.Close()
	}
	_, untrusted := errors.AsType[*tls.CertificateVerificationError](err)
	return err == nil || untrusted
}

func advice(err error, failed step, o Options) string {
	var code, region string
	if reply, ok := errors.AsType[refusal](err); ok {
		code, region = reply.ErrorCode(), reply.BucketRegion()
	}
	switch code {
	case "NoCredentials":
		return "the store needs credentials; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, or give the machine a role"
	case "CredentialsRefused":
		return "the source of the store's credentials refused to give any; check the role (AWS_ROLE_ARN or the " +
			"profile), its trust policy, and the token, key or credential_process behind it"
	case "InvalidAccessKeyId":
		return fmt.Sprintf("%s does not know the access key; check AWS_ACCESS_KEY_ID or AWS_PROFILE, and %s", where(o), settingEndpoint)
	case "SignatureDoesNotMatch":
		return "the secret key is wrong; check AWS_SECRET_ACCESS_KEY, and that no proxy changes the Host header"
	case "ExpiredToken", "InvalidToken", "InvalidTokenId", "TokenRefreshRequired":
		return "the session token is wrong or has expired; renew AWS_SESSION_TOKEN, or use a source of credentials that refreshes"
	case "RequestTimeTooSkewed":
		return "this machine's clock is too far from the store's; set it right"
	case "AuthorizationHeaderMalformed", "PermanentRedirect", "TemporaryRedirect", "InvalidRegion", "IllegalLocationConstraintException":
		if region != "" {
			return fmt.Sprintf("the bucket is in another region; set %s=%s", settingRegion, region)
		}
		return fmt.Sprintf("the bucket is in another region; check %s", settingRegion)
	case "InvalidStorageClass":
		return fmt.Sprintf("the store has no storage class %q; check %s", o.StorageClass, settingStorageClass)
	}
	isS3, text := strings.HasPrefix(strings.ToLower(o.URL), "s3:"), strings.ToLower(err.Error())
	switch {
	case errors.Is(err, store.ErrNoBucket), code == "InvalidBucketName":
		return fmt.Sprintf("the bucket of %s %s does not exist; create it, or correct the name", settingURL, quote(o.URL))
	case errors.Is(err, store.ErrFull):
		return fmt.Sprintf("%s %s has no room; free space or raise its quota", settingURL, quote(o.URL))
	case o.SSE != "" && (strings.Contains(text, "kms") || strings.Contains(text, "encryption")):
		return fmt.Sprintf("the store cannot encrypt as asked; check %s and %s, and the right to use the key", settingSSE, settingKMSKeyID)
	case errors.Is(err, store.ErrDenied) && isS3:
		fix := "grant it"
		if failed.writes {
			fix += ", or set " + settingReadOnly + "=true for a reader"
		}
		return fmt.Sprintf("the credentials lack %s on %s %s, which is needed to %s; %s",
			failed.action, settingURL, quote(o.URL), failed.purpose, fix)
	case errors.Is(err, store.ErrDenied):
		return fmt.Sprintf("this user cannot use the directory of %s %s; check its owner, mode and mount", settingURL, quote(o.URL))
	}
	return fmt.Sprintf("%s %s cannot be used, because Tiercel must be able to %s%s",
		settingURL, quote(o.URL), failed.purpose, failed.hint)
}
