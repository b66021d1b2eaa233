package main

import (
	"bytes"
	"encoding/json"
	"errors"
	"time"
	"unicode/utf8"

	"github.com/tiercel/tiercel/localog/batch"
)

// The values of --format.
const textFormat, jsonFormat = "text", "json"

// jsonRecord is a line of --format json.
type jsonRecord struct {
	Topic       string       `json:"topic"`
	Partition   int32        `json:"partition"`
	Offset      int64        `json:"offset"`
	TimestampMs *int64       `json:"timestamp_ms"`
	Key         jsonBytes    `json:"key"`
	Value       jsonBytes    `json:"value"`
	Headers     []jsonHeader `json:"headers"`
}

type jsonHeader struct {
	Key   jsonBytes `json:"key"`
	Value jsonBytes `json:"value"`
}

// jsonBytes is null, a string if the bytes are UTF-8, or else {"base64": "..."}.
type jsonBytes []byte

type base64Object struct {
	Base64 []byte `json:"base64"`
}

func (b jsonBytes) MarshalJSON() ([]byte, error) {
	var value any = base64Object{b}
	if b == nil {
		value = nil
	} else if utf8.Valid(b) {
		value = string(b)
	}
	var out bytes.Buffer
	err := printJSON(&out, value)
	return out.Bytes(), err
}

func (b *jsonBytes) UnmarshalJSON(text []byte) error {
	var asText *string
	if json.Unmarshal(text, &asText) == nil {
		if *b = nil; asText != nil {
			*b = append([]byte{}, *asText...)
		}
		return nil
	}
	var encoded base64Object
	if err := decodeStrictly(text, &encoded); err != nil || encoded.Base64 == nil {
		return errors.New(`a key or value must be a string, null, or {"base64": "..."}`)
	}
	*b = encoded.Base64
	return nil
}

// decodeStrictly refuses what it would otherwise drop in silence.
func decodeStrictly(text []byte, into any) error {
	if !utf8.Valid(text) || !json.Valid(text) {
		return errors.New("it is not one JSON object in UTF-8")
	}
	decoder := json.NewDecoder(bytes.NewReader(text))
	decoder.DisallowUnknownFields()
	return decoder.Decode(into)
}

func newJSONRecord(p partitionFlags, r batch.Record) jsonRecord {
	line := jsonRecord{p.topic, p.number, r.Offset, &r.Timestamp, r.Key, r.Value, []jsonHeader{}}
	for _, h := range r.Headers {
		line.Headers = append(line.Headers, jsonHeader{append([]byte{}, h.Key...), h.Value})
	}
	return line
}

// parseJSONRecord ignores where the record came from.
func parseJSONRecord(text []byte) (batch.Record, error) {
	var line *jsonRecord
	if err := decodeStrictly(text, &line); err != nil {
		return batch.Record{}, err
	} else if line == nil {
		return batch.Record{}, errors.New("it is not an object")
	}
	record := batch.Record{Timestamp: time.Now().UnixMilli(), Key: line.Key, Value: line.Value}
	if line.TimestampMs != nil {
		record.Timestamp = *line.TimestampMs
	}
	for _, h := range line.Headers {
		record.Headers = append(record.Headers, batch.RecordHeader{Key: string(h.Key), Value: h.Value})
	}
	return record, nil
}
