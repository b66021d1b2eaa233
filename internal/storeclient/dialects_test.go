package storeclient

import (
	"bytes"
	"compress/gzip"
	"io"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/minio/minio-go/v7"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tiercel/tiercel/internal/testenv"
	"github.com/tiercel/tiercel/store"
)

const crcHeader = "X-Amz-Checksum-Crc32c"

func carriesData(req request) bool { return req.Operation == "Put" || req.Operation == "UploadPart" }

func TestBodiesGoUnframedAndAreHashedOnlyUntilTheStoreConfirmsCRC32C(t *testing.T) {
	onEachDriver(t, func(t *testing.T, r *rig) {
		var hashed atomic.Int64
		r.proxy.SetHook(func(req request) fault {
			if header := req.HTTP.Header; carriesData(req) {
				assert.Equal(t, "UNSIGNED-PAYLOAD", header.Get("X-Amz-Content-Sha256"))
				assert.Empty(t, header.Get("X-Amz-Trailer")+header.Get("Content-Encoding")+header.Get("Expect"))
				assert.Contains(t, header.Get("Authorization"), strings.ToLower(crcHeader))
				hashed.Add(int64(len(header.Values("Content-Md5"))))
			}
			return fault{}
		})
		r.works("dir")
		require.EqualValues(t, 1, hashed.Load())
		require.EqualValues(t, 9, r.proxy.Total().Requests)
	})
}

// flipped damages a body on its way to the store.
type flipped struct{ io.ReadCloser }

func (f flipped) Read(p []byte) (int, error) {
	n, err := f.ReadCloser.Read(p)
	if n > 0 {
		p[0] ^= 1
	}
	return n, err
}

func TestUploadsStayChecksummedWhateverTheStoreMakesOfCRC32C(t *testing.T) {
	refuse := func(status int, code string) func(request) fault {
		return func(req request) fault {
			if req.HTTP.Header.Get(crcHeader)+req.HTTP.Header.Get("X-Amz-Checksum-Algorithm") != "" {
				return fault{Status: status, Code: code}
			}
			return fault{}
		}
	}
	ignore := func(req request) fault {
		req.HTTP.Header.Del(crcHeader)
		req.HTTP.Header.Del("X-Amz-Checksum-Algorithm")
		return fault{Resign: true}
	}
	inUploads := func(hook func(request) fault) func(request) fault {
		return func(req request) fault {
			if req.Operation == "Put" {
				return fault{}
			}
			return hook(req)
		}
	}
	for name, dialect := range map[string]func(request) fault{
		"checks it":             func(request) fault { return fault{} },
		"does not implement it": refuse(501, "NotImplemented"),
		"calls it invalid":      refuse(400, "InvalidArgument"),
		"ignores it":            ignore,
		"refuses it in uploads": inUploads(refuse(400, "InvalidRequest")),
		"ignores it in uploads": inUploads(ignore),
	} {
		t.Run(name, func(t *testing.T) {
			onEachDriver(t, func(t *testing.T, r *rig) {
				r.proxy.SetHook(dialect)
				r.works("first")
				r.proxy.Reset()
				complete := r.sendParts("damaged", []byte("data"))
				require.EqualValues(t, 2, r.proxy.Total().Requests, "the store's dialect is remembered")

				r.proxy.SetHook(func(req request) fault {
					if carriesData(req) {
						req.HTTP.Body = flipped{req.HTTP.Body}
					}
					return dialect(req)
				})
				require.ErrorIs(t, r.put("damaged", []byte("data")), store.ErrChecksum)
				body, crc := bodyOf([]byte("data"))
				_, err := r.UploadPart(t.Context(), store.UploadPartRequest{Upload: complete.Upload, Number: 1, Body: body, CRC32C: crc})
				require.ErrorIs(t, err, store.ErrChecksum)

				r.proxy.SetHook(dialect)
				require.ErrorIs(t, r.Put(t.Context(), store.PutRequest{Key: "damaged", Body: body, CRC32C: crc + 1}), store.ErrChecksum)
				_, err = r.read("damaged", 0, 0)
				require.ErrorIs(t, err, store.ErrNotFound)

				// Another process, which has learnt nothing yet, finishes the upload.
				r.reopen()
				require.NoError(t, r.CompleteUpload(t.Context(), complete))
				r.reads([]byte("data"), "damaged", 0, 0)
			})
		})
	}
}

func TestFirstPartThatTheStoreDoesNotConfirmIsSentAgain(t *testing.T) {
	onEachDriver(t, func(t *testing.T, r *rig) {
		require.NoError(t, r.put("confirmed", []byte("data")))
		r.proxy.SetHook(func(req request) fault {
			req.HTTP.Header.Del(crcHeader)
			req.HTTP.Header.Del("X-Amz-Checksum-Algorithm")
			if req.Operation == "UploadPart" && req.Number == 1 {
				req.HTTP.Body = flipped{req.HTTP.Body}
			}
			return fault{Resign: true}
		})
		require.NoError(t, r.CompleteUpload(t.Context(), r.sendParts("key", []byte("data"))))
		r.reads([]byte("data"), "key", 0, 0)
	})
}

func compress(reply *http.Response) {
	if reply.StatusCode != http.StatusOK || reply.Request.Method != http.MethodGet || reply.Header.Get("Content-Encoding") != "" {
		return
	}
	var zipped bytes.Buffer
	w := gzip.NewWriter(&zipped)
	_, _ = io.Copy(w, reply.Body)
	w.Close()
	reply.Body = io.NopCloser(&zipped)
	reply.Header.Set("Content-Encoding", "gzip")
	reply.Header.Del("Content-Length")
}

func TestPathStyleStoreInItsOwnRegionBehindACompressingProxy(t *testing.T) {
	onServer(t, testenv.OwnMinIOInRegion(t, "basement-1").S3, func(t *testing.T, r *rig) {
		r.options.Region = "eu-west-1"
		r.reopen()
		_, err := r.check()
		require.ErrorContains(t, err, "set store.region=basement-1")

		// A host name, before which an SDK would put the bucket's.
		r.options.Region, r.options.Endpoint = "basement-1", strings.Replace(r.proxy.URL, "127.0.0.1", "localhost", 1)
		r.reopen()
		r.proxy.SetHook(func(req request) fault {
			assert.True(t, strings.HasPrefix(req.HTTP.URL.Path, "/"+r.server.Bucket), req.HTTP.URL)
			assert.NotContains(t, []string{"Other", "Head"}, req.Operation, "no region discovery")
			req.HTTP.Header.Set("Accept-Encoding", "gzip")
			return fault{EditReply: compress}
		})
		r.works("dir")
		_, err = r.check()
		require.NoError(t, err)
	})
}

func TestStoreWithoutConditionalWrites(t *testing.T) {
	for name, lack := range map[string]func(request) fault{
		"ignores them": func(req request) fault {
			req.HTTP.Header.Del("If-None-Match")
			return fault{Resign: true}
		},
		"ignores them in uploads": func(req request) fault {
			if req.Operation == "CompleteUpload" {
				req.HTTP.Header.Del("If-None-Match")
			}
			return fault{Resign: true}
		},
		"refuses them": func(req request) fault {
			if req.HTTP.Header.Get("If-None-Match") != "" {
				return fault{Status: 501, Code: "NotImplemented"}
			}
			return fault{}
		},
	} {
		t.Run(name, func(t *testing.T) {
			onEachDriver(t, func(t *testing.T, r *rig) {
				r.proxy.SetHook(lack)
				for range 2 {
					report, err := r.check()
					require.NoError(t, err)
					require.False(t, report.ConditionalWrites)
				}
				require.NoError(t, r.put("empty", nil))
				require.NoError(t, r.CompleteUpload(t.Context(), r.sendParts("key", []byte("first"))))
				for _, key := range []string{"key", "empty"} {
					require.ErrorIs(t, r.put(key, []byte("second")), store.ErrExists)
					require.ErrorIs(t, r.CompleteUpload(t.Context(), r.sendParts(key, []byte("second"))), store.ErrExists)
				}
				r.reads([]byte("first"), "key", 0, 0)
			})
		})
	}
}

func TestEncryptionReachesEveryObject(t *testing.T) {
	onServer(t, testenv.OwnMinIO(t).S3, func(t *testing.T, r *rig) {
		for sse, header := range map[string]string{"sse-s3": "AES256", "sse-kms": "aws:kms"} {
			r.options.SSE, r.options.KMSKeyID = sse, ""
			if sse == "sse-kms" {
				r.options.KMSKeyID = testenv.KMSKeyID
			}
			r.reopen()
			report, err := r.check()
			require.NoError(t, err)
			require.True(t, report.ConditionalWrites)
			r.works(sse)
			for _, name := range []string{"small", "large"} {
				info, err := r.server.Client(t).StatObject(t.Context(), r.server.Bucket, r.options.Driver+"/"+sse+"/"+name, minio.StatObjectOptions{})
				require.NoError(t, err)
				require.Equal(t, header, info.Metadata.Get("X-Amz-Server-Side-Encryption"))
				require.Contains(t, info.Metadata.Get("X-Amz-Server-Side-Encryption-Aws-Kms-Key-Id"), r.options.KMSKeyID)
			}
		}
		r.options.SSE, r.options.KMSKeyID = "sse-kms", "no-such-key"
		r.reopen()
		_, err := r.check()
		require.ErrorContains(t, err, settingKMSKeyID)
		require.NotErrorIs(t, err, store.ErrUnavailable)
	})
}
