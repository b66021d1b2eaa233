package s3core

import (
	"bytes"
	"cmp"
	"compress/gzip"
	"context"
	"encoding/xml"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"

	"github.com/aws/aws-sdk-go-v2/aws"

	"github.com/tiercel/tiercel/internal/storeclient/progress"
	"github.com/tiercel/tiercel/store"
)

// A page of 1,000 keys, each of 1,024 bytes and escaped, is a quarter of this.
const maxDocumentBytes = 16 << 20

// exchange is one request and its reply. It travels through the SDK in the context.
type exchange struct {
	// document is the root element of a good reply, or empty if that has no body.
	document string
	// stream leaves a good reply's body unread. The caller must then call cancel.
	stream bool
	body   *body

	credentials aws.Credentials
	cancel      context.CancelFunc
	reply       *http.Response
	err         error
}

type exchangeKey struct{}

func exchangeOf(ctx context.Context) *exchange { return ctx.Value(exchangeKey{}).(*exchange) }

// do gets credentials and calls send, and turns the outcome into one of package store's errors.
func (s *Session) do(ctx context.Context, x *exchange, send func(context.Context) error) (err error) {
	if x.credentials, err = s.credentials.retrieve(ctx); err != nil {
		return cmp.Or(ctx.Err(), err)
	}
	var inner context.Context
	inner, x.cancel = context.WithCancel(context.WithValue(ctx, exchangeKey{}, x))
	err = send(inner)
	if err != nil || !x.stream {
		x.cancel()
	}
	var unreadable error
	if x.body != nil {
		unreadable = x.body.detach()
	}
	switch {
	case unreadable != nil:
		return unreadable
	case err == nil && x.err == nil:
		return nil
	case ctx.Err() != nil:
		return ctx.Err()
	case x.err == nil:
		return errors.New(printable(err.Error(), x.credentials))
	}
	if reply, ok := errors.AsType[*replyError](x.err); ok && refusesCredentials(reply.code) && s.credentials.replace(ctx, x.credentials) {
		reply.kind = store.ErrUnavailable
	}
	return x.err
}

// RoundTrip sends a Client's request. Only a good reply gets back to the SDK.
func (s *Session) RoundTrip(req *http.Request) (*http.Response, error) {
	x := exchangeOf(req.Context())
	req = req.Clone(req.Context())
	// Set after signing, since proxies rewrite it.
	req.Header.Set("Accept-Encoding", "identity")
	if x.body != nil && req.ContentLength > 0 {
		// Free of the SDK's wrappers, so that conn can recognise it.
		req.Body, req.GetBody = x.body, nil
	}
	reply, err := s.transport.RoundTrip(req)
	if err != nil {
		x.err = broken(err)
	} else if x.err = x.checkReply(reply, progress.Reporter(req.Context())); x.err == nil {
		x.reply = reply
		return reply, nil
	}
	// Otherwise minio-go waits out a back-off, even after its last attempt.
	x.cancel()
	return nil, x.err
}

func broken(err error) error {
	if errors.Is(err, io.EOF) {
		// No caller may mistake this for the end of the data.
		err = io.ErrUnexpectedEOF
	}
	return fmt.Errorf("%w: %w", store.ErrUnavailable, err)
}

// checkReply returns an error unless the reply is the success that was expected.
// It reads and closes the reply's body, except for a successful download.
func (x *exchange) checkReply(reply *http.Response, moved func()) error {
	wire := reply.Body
	var content io.Reader = watched{wire, moved}
	if strings.EqualFold(reply.Header.Get("Content-Encoding"), "gzip") && reply.ContentLength != 0 {
		unzipped, err := gzip.NewReader(content)
		if err != nil {
			wire.Close()
			return broken(err)
		}
		content, reply.ContentLength, reply.Uncompressed = unzipped, -1, true
		reply.Header.Del("Content-Encoding")
		reply.Header.Del("Content-Length")
	}
	good := reply.StatusCode/100 == 2
	if good && x.stream {
		reply.Body = struct {
			io.Reader
			io.Closer
		}{content, wire}
		return nil
	}
	defer wire.Close()
	text, err := io.ReadAll(io.LimitReader(content, maxDocumentBytes))
	if err != nil {
		return broken(err)
	}
	// S3 sends spaces to keep a long completion alive.
	text = bytes.TrimSpace(text)
	reply.Body = io.NopCloser(bytes.NewReader(text))

	root := rootElement(text)
	switch {
	case root == "Error":
	case good && x.document == "" && len(text) == 0:
		if x.body == nil || reply.Header.Get("ETag") != "" {
			return nil
		}
	case good && x.document != "" && strings.EqualFold(root, x.document):
		if end := bytes.LastIndex(text, []byte("</")); end >= 0 && bytes.Contains(text[end:], []byte(root)) {
			return nil
		}
		return broken(io.ErrUnexpectedEOF)
	case good && x.document == completed && root == "":
		return broken(io.ErrUnexpectedEOF)
	}
	return x.refusal(reply, root, text)
}

func (x *exchange) refusal(reply *http.Response, root string, text []byte) error {
	var parsed struct{ Code, Message, Region string }
	if root != "Error" || xml.Unmarshal(text, &parsed) != nil || parsed.Code == "" {
		parsed.Code, parsed.Message = notS3, "the reply is not S3's"
		if excerpt := printable(string(text[:min(len(text), 8<<10)]), x.credentials); excerpt != "" {
			parsed.Message += fmt.Sprintf(": %.120s", excerpt)
		}
	}
	return &replyError{
		kind:    kindOf(reply.StatusCode, parsed.Code),
		status:  reply.StatusCode,
		code:    printable(parsed.Code, x.credentials),
		message: printable(parsed.Message, x.credentials),
		region:  printable(cmp.Or(parsed.Region, reply.Header.Get("X-Amz-Bucket-Region")), x.credentials),
	}
}

func rootElement(text []byte) string {
	decoder := xml.NewDecoder(bytes.NewReader(text))
	for {
		token, err := decoder.RawToken()
		if err != nil {
			return ""
		}
		if start, ok := token.(xml.StartElement); ok {
			return start.Name.Local
		}
	}
}

type watched struct {
	io.Reader
	moved func()
}

func (w watched) Read(p []byte) (int, error) {
	n, err := w.Reader.Read(p)
	if n > 0 {
		w.moved()
	}
	return n, err
}
