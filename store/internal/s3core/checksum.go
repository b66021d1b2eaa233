package s3core

import (
	"context"
	"crypto/md5"
	"encoding/base64"
	"errors"
	"io"
	"strings"
	"sync/atomic"

	"github.com/tiercel/tiercel/internal/storeclient/progress"
	"github.com/tiercel/tiercel/store"
	"github.com/tiercel/tiercel/store/internal/rules"
)

// checksumSupport records how the store treats CRC32C headers in one kind of request.
type checksumSupport struct {
	// refused is set while the store wants requests without CRC32C.
	refused atomic.Bool
	// ignored is set once the store has taken a CRC32C and not confirmed it.
	ignored atomic.Bool
}

// negotiate sends a request in the form that last worked and, if the store
// refuses that, in the other. It goes both ways, since an upload that was
// started in one form has to be continued in it.
func (d *checksumSupport) negotiate(send func(withCRC bool) error) error {
	withCRC := !d.refused.Load()
	err := send(withCRC)
	if !refusesForm(err) {
		return err
	}
	other := send(!withCRC)
	if other == nil || errors.Is(other, store.ErrExists) {
		d.refused.Store(withCRC)
	}
	if refusesForm(other) && !errors.Is(other, errors.ErrUnsupported) {
		return err
	}
	return other
}

// sendChecked sends a body so that the store cannot accept a damaged one. The
// caller's CRC32C alone does that once the store has shown, by repeating one in
// a reply, that it checks them. Otherwise a first pass checks the CRC32C here
// and computes a Content-MD5, which every store checks.
//
// unconfirmed reports a body that the store took with neither check.
func (b *bucket) sendChecked(ctx context.Context, d *checksumSupport, source *io.SectionReader, crc uint32,
	send func(context.Context, Payload) error,
) (etag string, unconfirmed bool, err error) {
	var digest string
	err = d.negotiate(func(withCRC bool) error {
		trusted := withCRC && b.confirmsCRC.Load() && !d.ignored.Load() && source.Size() > 0
		if !trusted && digest == "" {
			hash := md5.New()
			if err := rules.CopyChecked(ctx, hash, source, crc); err != nil {
				return err
			}
			digest = base64.StdEncoding.EncodeToString(hash.Sum(nil))
		}
		x := &exchange{body: &body{source: source, moved: progress.Reporter(ctx)}}
		payload := Payload{Reader: x.body, Size: source.Size(), MD5: digest}
		if withCRC {
			payload.CRC32C = EncodeCRC(crc)
		}
		if err := b.do(ctx, x, func(ctx context.Context) error { return send(ctx, payload) }); err != nil {
			return err
		}
		etag = strings.Trim(x.reply.Header.Get("ETag"), `"`)
		switch {
		case !withCRC || source.Size() == 0:
			// Such a reply says nothing about the store.
		case x.reply.Header.Get("X-Amz-Checksum-Crc32c") == payload.CRC32C:
			b.confirmsCRC.Store(true)
		default:
			d.ignored.Store(true)
			unconfirmed = digest == ""
		}
		return nil
	})
	return etag, unconfirmed, err
}
