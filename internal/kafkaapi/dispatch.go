package kafkaapi

import (
	"context"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/tiercel/tiercel/internal/auth"
	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/metrics"
)

// api is one row of the table of requests.
type api struct {
	key            kmsg.Key
	oldest, newest int16
	// parks is true if the handler may wait long for other clients, as JoinGroup does. Such a
	// request is not charged to the memory budget once it is decoded, so the handler must bound
	// what it keeps. Its context also ends when shutdown begins.
	parks  bool
	handle func(*Server, *call, kmsg.Request) (kmsg.Response, error)
}

// apis is what the listener offers. Each family of requests adds its rows in an init function.
var apis = map[kmsg.Key]api{}

// offer adds a row. The handler's reply gets the request's version. A nil reply sends nothing,
// and an error closes the connection: a failure that the client can act on belongs in the reply.
func offer[R kmsg.Request](row api, handle func(*Server, *call, R) (kmsg.Response, error)) {
	row.handle = func(s *Server, c *call, request kmsg.Request) (kmsg.Response, error) {
		return handle(s, c, request.(R))
	}
	apis[row.key] = row
}

// call is what a handler knows of its caller.
type call struct {
	// ctx ends when the connection does.
	ctx      context.Context
	clientID string
	// clientHost is an IP address.
	clientHost string
	rights     auth.Rights
	// request is the name of its kind, such as Fetch.
	request    string
	connection *connection
}

func (c *connection) answer(r *request) error {
	rights, err := c.Guard.RightsOf(c.tls)
	if err != nil {
		r.dropFrame()
		r.release()
		return &fault{err, metrics.Unauthenticated}
	}
	c.Metrics.Requested(r.api.key.Name())
	caller := &call{
		ctx: c.open, clientID: r.clientID, clientHost: c.host, rights: rights, request: r.api.key.Name(), connection: c,
	}
	if r.api.key == kmsg.Produce {
		return c.answerProduce(caller, r)
	}
	defer r.release()
	defer c.watch()()
	// Replies go in order, and a request sees what earlier ones have written.
	c.pipeline.unanswered.Wait()
	if r.body == nil {
		return c.send(r.correlationID, unsupportedAPIVersions())
	}
	ctx, cancel := context.WithCancel(c.open)
	defer cancel()
	if r.api.parks {
		defer context.AfterFunc(c.stopping, cancel)()
	}
	caller.ctx = ctx
	reply, err := r.api.handle(c.Server, caller, r.body)
	if err != nil || reply == nil {
		return err
	}
	r.release()
	reply.SetVersion(r.body.GetVersion())
	return c.send(r.correlationID, reply)
}

// answerProduce writes a Produce request's batches, which may be acknowledged later.
func (c *connection) answerProduce(caller *call, r *request) error {
	var reply kmsg.Response
	err := errkind.Catch(func() (err error) {
		reply, err = r.api.handle(c.Server, caller, r.body)
		return err
	})
	r.dropFrame()
	r.body = nil
	if err != nil {
		r.release()
		return err
	}
	return c.acknowledge(pipelined{reply.(*production), r})
}
