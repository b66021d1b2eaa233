package localog

import (
	"fmt"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/tiercel/tiercel/internal/kafkafile"
	"github.com/tiercel/tiercel/localog/internal/files"
	"github.com/tiercel/tiercel/localog/internal/index"
)

// logFile is a segment as a directory listing shows it.
type logFile struct {
	path  string
	base  int64
	after int64 // where the segment before must end; -1 once the file has its ".log" name
}

// listing is what a partition directory holds.
type listing struct {
	dir   string
	names []string
	logs  []logFile // by base offset
}

func (e *env) list(dir string) (listing, error) {
	names, err := e.pool.List(dir)
	found := listing{dir: dir, names: names}
	for _, name := range names {
		base, suffix, ok := kafkafile.ParseName(name)
		if !ok {
			continue
		}
		path := filepath.Join(dir, name)
		if strings.HasSuffix(suffix, ".swap") {
			return found, fmt.Errorf("%s is from a compaction that Kafka did not finish: start Kafka on it once", path)
		}
		if suffix == logSuffix {
			found.logs = append(found.logs, logFile{path, base, -1})
		} else if digits, ok := strings.CutPrefix(suffix, rolledSuffix); ok {
			if after, err := strconv.ParseUint(digits, 10, 63); err == nil {
				found.logs = append(found.logs, logFile{path, base, int64(after)})
			}
		}
	}
	return found, err
}

func (d listing) has(path string) bool {
	_, ok := slices.BinarySearch(d.names, filepath.Base(path))
	return ok
}

var temporaryFiles = []string{
	epochsFile + files.TempSuffix, metadataFile + files.TempSuffix, checkpointFile + files.TempSuffix, journalFile + files.TempSuffix,
	restartFile, restartFile + files.TempSuffix,
}

// leftovers returns the files that none of the segments needs.
func (d listing) leftovers(segments []*segment) (paths []string) {
	byBase := make(map[int64]*segment, len(segments))
	for _, s := range segments {
		byBase[s.base] = s
	}
	for _, name := range d.names {
		base, suffix, ok := kafkafile.ParseName(name)
		if ok && isLeftover(suffix, byBase[base]) || slices.Contains(temporaryFiles, name) {
			paths = append(paths, filepath.Join(d.dir, name))
		}
	}
	return paths
}

// isLeftover reports whether a file with this suffix can be removed. s is its segment, or nil if there is none.
func isLeftover(suffix string, s *segment) bool {
	if strings.HasSuffix(suffix, deletedSuffix) || strings.HasSuffix(suffix, kafkafile.Cleaned) {
		return true
	}
	for _, format := range index.Formats {
		stale := s == nil || s.offsets.Wide != format.Wide
		if suffix == format.Suffix() {
			return stale
		} else if suffix == format.Suffix()+files.TempSuffix {
			return stale || !s.offsets.Staged() && !s.times.Staged()
		}
	}
	return suffix == reindexSuffix && (s == nil || !s.offsets.Staged() && !s.times.Staged()) || suffix == txnSuffix && s == nil
}
