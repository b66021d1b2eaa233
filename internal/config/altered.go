package config

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"

	"github.com/tiercel/tiercel/internal/durable"
	"github.com/tiercel/tiercel/internal/ids"
)

// Version is the version of the file of altered settings.
const Version = 1

const alteredFileName = "settings.json"

// alteredFile is the settings changed at run time, as they are stored.
type alteredFile struct {
	Version int                          `json:"version"`
	Broker  map[string]string            `json:"broker,omitempty"`
	Topics  map[string]map[string]string `json:"topics,omitempty"`
}

// readAltered refuses a file that it cannot wholly understand: falling back to
// a shorter retention would delete data.
func readAltered(path string) (alteredFile, error) {
	content, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return alteredFile{Version: Version}, nil
	}
	if err != nil {
		return alteredFile{}, fmt.Errorf("reading the altered settings: %w", err)
	}
	file, err := decodeAltered(content)
	if err != nil {
		return alteredFile{}, fmt.Errorf("%s: %w; correct the file, or remove it to drop every altered setting", path, err)
	}
	return file, nil
}

func decodeAltered(content []byte) (file alteredFile, err error) {
	err = json.Unmarshal(content, &file)
	if file.Version > Version || err == nil && file.Version != Version {
		return file, fmt.Errorf("it has format version %d, and this release reads version %d", file.Version, Version)
	}
	if err != nil {
		return file, err
	}
	strict := json.NewDecoder(bytes.NewReader(content))
	strict.DisallowUnknownFields()
	if err := strict.Decode(&file); err != nil {
		return file, err
	}
	if file.Broker, err = applyChanges(false, nil, file.Broker, nil); err != nil {
		return file, err
	}
	for name, overrides := range file.Topics {
		if err := ids.CheckTopic(name); err != nil {
			return file, err
		}
		if file.Topics[name], err = applyChanges(true, nil, overrides, nil); err != nil {
			return file, fmt.Errorf("topic %s: %w", name, err)
		}
	}
	return file, nil
}

// with returns a copy in which a topic, or the sidecar for "", has these overrides.
func (f alteredFile) with(topic string, overrides map[string]string) alteredFile {
	if topic == "" {
		f.Broker = overrides
		return f
	}
	topics := map[string]map[string]string{}
	maps.Copy(topics, f.Topics)
	topics[topic] = overrides
	if len(overrides) == 0 {
		delete(topics, topic)
	}
	f.Topics = topics
	return f
}

func (f alteredFile) write(path string) error {
	content, err := json.MarshalIndent(f, "", "  ")
	if err != nil {
		return err
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	return durable.WriteFile(path, append(content, '\n'))
}
