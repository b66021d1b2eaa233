package testenv

import (
	"context"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"sync"
	"testing"
	"time"
)

// Proxy stands in front of an S3 server. It counts what passes, and can delay
// or break it. Signatures stay valid, since it forwards the Host header.
type Proxy struct {
	// URL is the endpoint to give a client.
	URL string

	target    *url.URL
	transport *http.Transport

	mu     sync.Mutex
	hook   func(Request) Fault
	delay  time.Duration
	counts map[string]Count
}

// Request describes a request to the hook of a Proxy.
type Request struct {
	// Operation is the name of the store.Bucket method that sends such a
	// request, like "Get" or "UploadPart"; or "Head", "BulkDelete" or "Other".
	Operation string
	// Key includes the store's prefix, and not the bucket.
	Key string
	// Number counts this operation's requests since Reset, from 1.
	Number int64
	// HTTP is the request to be forwarded. A hook may change its headers.
	HTTP *http.Request
}

// Count is traffic seen by a Proxy. The bytes are those of bodies.
type Count struct {
	Requests, BytesUp, BytesDown int64
}

// NewProxy starts a proxy on loopback that forwards to the endpoint target. It stops when the test ends.
func NewProxy(t testing.TB, target string) *Proxy {
	t.Helper()
	parsed, err := url.Parse(target)
	must(t, err)
	p := &Proxy{
		target:    parsed,
		transport: &http.Transport{DisableCompression: true, MaxIdleConnsPerHost: 128},
		counts:    map[string]Count{},
	}
	ctx, release := context.WithCancel(context.Background())
	server := httptest.NewUnstartedServer(p)
	server.Config.BaseContext = func(net.Listener) context.Context { return ctx }
	server.Start()
	t.Cleanup(func() {
		release()
		server.CloseClientConnections()
		server.Close()
		p.transport.CloseIdleConnections()
	})
	p.URL = server.URL
	return p
}

// SetHook sets the function that chooses a Fault for each later request, and nil removes it. The hook is called
// before anything is forwarded. It may be called concurrently, and may block.
func (p *Proxy) SetHook(hook func(Request) Fault) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.hook = hook
}

// SetDelay holds back each later request, as a distant store would.
func (p *Proxy) SetDelay(delay time.Duration) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.delay = delay
}

// Count returns one operation's traffic since Reset.
func (p *Proxy) Count(operation string) Count {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.counts[operation]
}

// Total returns all traffic since Reset.
func (p *Proxy) Total() Count {
	p.mu.Lock()
	defer p.mu.Unlock()
	var total Count
	for _, c := range p.counts {
		total = total.plus(c)
	}
	return total
}

// Reset sets the counts to zero.
func (p *Proxy) Reset() {
	p.mu.Lock()
	defer p.mu.Unlock()
	clear(p.counts)
}

func (c Count) plus(d Count) Count {
	return Count{c.Requests + d.Requests, c.BytesUp + d.BytesUp, c.BytesDown + d.BytesDown}
}

func (p *Proxy) add(operation string, c Count) Count {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.counts[operation] = p.counts[operation].plus(c)
	return p.counts[operation]
}

// ServeHTTP lets a test put the proxy behind a listener of its own, such as
// one with TLS.
func (p *Proxy) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	out := r.Clone(r.Context())
	out.RequestURI, out.URL.Scheme, out.URL.Host = "", p.target.Scheme, p.target.Host
	_, key, _ := strings.Cut(strings.TrimPrefix(r.URL.Path, "/"), "/")
	req := Request{Operation: operationOf(r, key), Key: key, HTTP: out}
	req.Number = p.add(req.Operation, Count{Requests: 1}).Requests
	if r.ContentLength != 0 {
		out.Body = io.NopCloser(counted{r.Body, func(n int64) { p.add(req.Operation, Count{BytesUp: n}) }})
	}

	p.mu.Lock()
	hook, delay := p.hook, p.delay
	p.mu.Unlock()
	var fault Fault
	if hook != nil {
		fault = hook(req)
	}
	fault.Delay += delay
	p.forward(w, req, fault)
}

func operationOf(r *http.Request, key string) string {
	query := r.URL.Query()
	var names map[string]string
	switch {
	case query.Has("uploadId"):
		names = map[string]string{
			"PUT":    "UploadPart",
			"GET":    "ListParts",
			"POST":   "CompleteUpload",
			"DELETE": "AbortUpload",
		}
	case query.Has("uploads"):
		names = map[string]string{"POST": "CreateUpload", "GET": "ListUploads"}
	case query.Has("delete"):
		return "BulkDelete"
	case query.Has("list-type"), query.Has("prefix"):
		return "List"
	case key != "":
		names = map[string]string{"PUT": "Put", "GET": "Get", "HEAD": "Head", "DELETE": "Delete"}
	}
	if name, ok := names[r.Method]; ok {
		return name
	}
	return "Other"
}

type counted struct {
	io.Reader
	add func(int64)
}

func (c counted) Read(p []byte) (int, error) {
	n, err := c.Reader.Read(p)
	c.add(int64(n))
	return n, err
}
