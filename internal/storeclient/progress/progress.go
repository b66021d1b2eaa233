// Package progress lets a driver tell its caller that a long call is still
// moving. It keeps no state outside the context.
package progress

import "context"

type key struct{}

// With returns a context under which drivers call report, from any goroutine,
// each time that they move some bytes.
func With(ctx context.Context, report func()) context.Context {
	return context.WithValue(ctx, key{}, report)
}

// Reporter returns the function given to With, or one that does nothing.
func Reporter(ctx context.Context) func() {
	if report, ok := ctx.Value(key{}).(func()); ok {
		return report
	}
	return func() {}
}
