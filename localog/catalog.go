package localog

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/tiercel/tiercel/internal/kafkafile"
)

// With several log directories, each keeps a catalog of where every log is. If a directory fails, its logs are then
// known to be offline, and are not created again, empty, in another directory.

func (m *Manager) writeCatalogs() {
	if len(m.dirs) == 1 {
		return
	}
	m.catalogMu.Lock()
	defer m.catalogMu.Unlock()
	var lines []string
	m.mu.Lock()
	for p, entry := range m.logs {
		lines = append(lines, p.String()+" "+strconv.Quote(entry.dir.path))
	}
	m.mu.Unlock()
	slices.Sort(lines)
	for _, d := range m.dirs {
		if d.err != nil {
			continue
		}
		if err := m.pool.ReplaceFile(filepath.Join(d.path, catalogFile), kafkafile.FormatList(lines)); err != nil {
			m.logger.Warn("could not write the list of partitions", "error", err)
		}
	}
}

func (m *Manager) readCatalogs() {
	for _, source := range m.dirs {
		text, err := m.pool.ReadFile(filepath.Join(source.path, catalogFile), maxTextBytes)
		if source.err != nil || errors.Is(err, os.ErrNotExist) {
			continue
		}
		places, parseErr := parseCatalog(text)
		if err = cmp.Or(err, parseErr); err != nil {
			m.logger.Warn("could not read the list of partitions", "dir", source.path, "error", err)
		}
		for p, path := range places {
			i := slices.IndexFunc(m.dirs, func(d *logDir) bool { return d.path == path && d.err != nil })
			if _, known := m.logs[p]; !known && i >= 0 {
				m.logs[p] = logEntry{dir: m.dirs[i], err: m.dirs[i].failure()}
			} else if !known {
				m.logger.Warn("a log is no longer in its directory: is the drive mounted?", "partition", p.String(), "dir", path)
			}
		}
	}
}

func parseCatalog(text []byte) (map[Partition]string, error) {
	lines, err := kafkafile.ParseList(text)
	places := map[Partition]string{}
	for _, line := range lines {
		name, quoted, _ := strings.Cut(line, " ")
		p, ok := parsePartition(name)
		path, err := strconv.Unquote(quoted)
		if !ok || err != nil {
			return nil, fmt.Errorf("line %.300q is not a partition and a directory", line)
		}
		places[p] = path
	}
	return places, err
}
