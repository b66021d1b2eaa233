// Command locallog uses the local log and nothing else.
package main

import (
	"bytes"
	"fmt"
	"os"

	"github.com/tiercel/tiercel/localog"
	"github.com/tiercel/tiercel/localog/batch"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func main() {
	log := must(localog.Open(os.Args[1], localog.Options{}))
	defer log.Close()
	must(log.Append(batch.Encode(nil, []batch.Record{{Value: []byte("hello")}}), localog.AppendOptions{}))
	found := must(log.Read(0, localog.ReadOptions{MaxBytes: 1 << 20}))
	defer found.Close()
	var batches bytes.Buffer
	must(found.WriteTo(&batches))
	for record, err := range batch.Records(batches.Bytes()) {
		fmt.Printf("%s\n", must(record, err).Value)
	}
}
