package testenv

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"regexp"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	v4 "github.com/aws/aws-sdk-go-v2/aws/signer/v4"
)

// Fault is what a Proxy does to one request. The zero Fault forwards it.
type Fault struct {
	// Delay is how long the proxy waits before it does anything else.
	Delay time.Duration
	// If Status is set, the proxy answers in the store's place with an S3 error of
	// this Code and Message. Status may be 200, since S3 also sends errors that way.
	Status        int
	Code, Message string
	// Reset breaks the connection, and Stall leaves it open but silent. Either happens
	// after After bytes of the body: the request's for Put and UploadPart, and otherwise
	// the reply's. If After is 0, the store never sees the request.
	Reset, Stall bool
	After        int64
	// DropReply lets the request take effect, and then breaks the connection.
	DropReply bool
	// IgnoreRange answers with the whole object.
	IgnoreRange bool
	// Resign repairs the signature after a hook has changed signed headers.
	Resign bool
	// EditReply may change the store's reply.
	EditReply func(*http.Response)
}

// SlowDown returns the error with which S3 throttles a client.
func SlowDown() Fault { return Fault{Status: http.StatusServiceUnavailable, Code: "SlowDown"} }

// Deny returns the error with which a bucket policy refuses a request.
func Deny() Fault { return Fault{Status: http.StatusForbidden, Code: "AccessDenied"} }

// longestStall ends a stall. While a request's body is unread, the proxy cannot notice that its client has gone.
const longestStall = 10 * time.Minute

func (p *Proxy) forward(w http.ResponseWriter, req Request, fault Fault) {
	out := req.HTTP
	ctx := out.Context()
	sleep(ctx, fault.Delay)
	if fault.Status != 0 {
		_, _ = io.Copy(io.Discard, out.Body)
		w.Header().Set("Content-Type", "application/xml")
		w.WriteHeader(fault.Status)
		fmt.Fprintf(w, "<Error><Code>%s</Code><Message>%s</Message></Error>", fault.Code, fault.Message)
		return
	}
	hangUp := func() {
		if fault.Stall {
			sleep(ctx, longestStall)
		}
		panic(http.ErrAbortHandler)
	}
	cut := fault.Reset || fault.Stall
	if cut && fault.After == 0 {
		hangUp()
	}
	cutRequest := cut && out.Method == http.MethodPut
	if cutRequest {
		out.Body = io.NopCloser(io.LimitReader(out.Body, fault.After))
	}
	if fault.IgnoreRange {
		out.Header.Del("Range")
	}
	if fault.IgnoreRange || fault.Resign {
		if err := resign(out); err != nil {
			http.Error(w, err.Error(), http.StatusTeapot)
			return
		}
	}

	reply, err := p.transport.RoundTrip(out)
	if err != nil {
		hangUp()
	}
	defer reply.Body.Close()
	if fault.DropReply || cutRequest {
		_, _ = io.Copy(io.Discard, reply.Body)
		hangUp()
	}
	if fault.EditReply != nil {
		fault.EditReply(reply)
	}
	maps.Copy(w.Header(), reply.Header)
	w.WriteHeader(reply.StatusCode)
	var body io.Reader = reply.Body
	if cut {
		body = io.LimitReader(body, fault.After)
	}
	_, err = io.Copy(w, counted{body, func(n int64) { p.add(req.Operation, Count{BytesDown: n}) }})
	if err != nil || cut {
		_ = http.NewResponseController(w).Flush()
		hangUp()
	}
}

func sleep(ctx context.Context, d time.Duration) {
	if d > 0 {
		select {
		case <-ctx.Done():
		case <-time.After(d):
		}
	}
}

var credentialScope = regexp.MustCompile(`Credential=([^/]+)/\d+/([^/]*)/`)

func resign(r *http.Request) error {
	scope := credentialScope.FindStringSubmatch(r.Header.Get("Authorization"))
	if scope == nil {
		return errors.New("the proxy found no signature to repair")
	}
	secret, ok := secrets.Load(scope[1])
	if !ok {
		return errors.New("the proxy can sign only for servers from this package")
	}
	r.Header.Del("Content-Length")
	signer := v4.NewSigner(func(o *v4.SignerOptions) { o.DisableURIPathEscaping = true })
	return signer.SignHTTP(r.Context(), aws.Credentials{AccessKeyID: scope[1], SecretAccessKey: secret.(string)},
		r, r.Header.Get("X-Amz-Content-Sha256"), "s3", scope[2], time.Now())
}
