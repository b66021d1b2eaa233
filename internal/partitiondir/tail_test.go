package partitiondir

import (
	"encoding/binary"
	"io"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tiercel/tiercel/internal/segment"
	"github.com/tiercel/tiercel/localog/batch"
)

var zeros = make([]byte, 200_000)

func recoverFirst(t *testing.T, content files) (Recovered, error) {
	segments, err := List(Anywhere, writeDir(t, content))
	require.NoError(t, err)
	r, err := segments[0].Recover()
	if err == nil {
		t.Cleanup(r.Close)
	}
	return r, err
}

func TestTheNewestSegmentKeepsItsWholeBatchesWhereverAWriteStopped(t *testing.T) {
	whole, torn := offsets(0, 2), offsets(3, 3)
	// The batch's last byte is zero, so in a preallocated file it is whole without it.
	for length := range len(torn) - 1 {
		for _, padding := range [][]byte{nil, zeros} {
			r, err := recoverFirst(t, files{"0.log": slices.Concat(whole, torn[:length], padding)})
			require.NoError(t, err, length)
			require.EqualValues(t, len(whole), r.Metadata.SegmentSizeInBytes, length)
			require.EqualValues(t, 3, r.NextOffset)
			require.Equal(t, length >= 8, r.TornBytes > 0, length)
		}
	}
}

func TestDamageIsNeverTakenForATornWrite(t *testing.T) {
	one := int64(len(offsets(0, 0)))
	edited := func(edit func(second []byte)) []byte {
		log := offsets(0, 3)
		edit(log[one:])
		return log
	}
	for name, content := range map[string]files{
		"a length that runs past the end": {"0.log": edited(func(b []byte) { b[9] = 1 })},
		"the same, preallocated":          {"0.log": slices.Concat(edited(func(b []byte) { b[9] = 1 }), zeros)},
		"an unknown magic":                {"0.log": edited(func(b []byte) { b[16] = 9 })},
		"zeros between batches":           {"0.log": edited(func(b []byte) { clear(b[:one]) })},
		"a torn older segment":            {"0.log": offsets(0, 1)[:one+70], "2.log": nil},
		"zeros where records should be":   {"0.log": slices.Concat(offsets(0, 0), zeros), "2.log": nil},
	} {
		_, err := recoverFirst(t, content)
		var damage *batch.CorruptError
		require.ErrorAs(t, err, &damage, name)
		assert.Equal(t, one, damage.Position, name)
	}
}

func TestAnOlderSegmentMayEndInZerosIfNoOffsetIsMissing(t *testing.T) {
	r, err := recoverFirst(t, files{"0.log": slices.Concat(offsets(0, 1), zeros), "2.log": nil})
	require.NoError(t, err)
	assert.EqualValues(t, len(offsets(0, 1)), r.Metadata.SegmentSizeInBytes)
}

func indexesOf(t *testing.T, f *Files) map[string]string {
	found := map[string]string{}
	for _, index := range f.Indexes {
		content, err := io.ReadAll(index.Data)
		require.NoError(t, err)
		found[segment.IndexNames[index.Type]] = string(content)
	}
	return found
}

func TestPreallocatedIndexesAreTrimmedToWholeEntries(t *testing.T) {
	// Both entries end in zero bytes.
	offsetEntry := binary.BigEndian.AppendUint64(nil, 1<<32|256)
	timeEntry := binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint64(nil, 1<<40), 0)
	r, err := recoverFirst(t, files{
		"0.log": offsets(0, 3), "0.index": slices.Concat(offsetEntry, zeros), "0.timeindex": slices.Concat(timeEntry, zeros[:1200]),
	})
	require.NoError(t, err)
	assert.Equal(t, map[string]string{"index": string(offsetEntry), "timeindex": string(timeEntry)}, indexesOf(t, r.Files))
	assert.EqualValues(t, 4, r.NextOffset)
}

func TestASwappedSegmentTakesItsOwnIndexes(t *testing.T) {
	for name, content := range map[string]files{
		"before the log is renamed": {"0.log.swap": offsets(0, 1), "0.txnindex.swap": []byte("new"), "0.index": []byte("old")},
		"after the log is renamed":  {"0.log": offsets(0, 1), "0.txnindex.swap": []byte("new"), "0.txnindex.deleted": []byte("old")},
	} {
		r, err := recoverFirst(t, content)
		require.NoError(t, err, name)
		assert.Equal(t, map[string]string{"txnindex": "new"}, indexesOf(t, r.Files), name)
	}
}
