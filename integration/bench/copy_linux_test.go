package bench

import (
	"fmt"
	"os/exec"
	"path/filepath"
	"testing"
)

// copyBy is a side that copies p with a new sidecar, after prepare.
func (r *rig) copyBy(name string, p partition, atOnce int, prepare func(*testing.B)) side {
	return side{name, func() figures {
		prepare(r.b)
		s := r.sidecar(fmt.Sprint("remote.log.manager.copier.thread.pool.size=", atOnce))
		defer r.empty(p.size)
		defer s.stop()
		return s.measure(p.size, func() { s.copy(p, atOnce) })
	}}
}

func (r *rig) copyByPeer(name string, p partition, command func() *exec.Cmd) side {
	return side{name, func() figures {
		p.warm(r.b)
		defer r.empty(p.size)
		return r.measure(p.size, command())
	}}
}

// BenchmarkCopy copies a segment of 2 GiB from the page cache. The peers have
// their defaults, and are spared the indexes.
func BenchmarkCopy(b *testing.B) {
	size := scaled[int64](2 * gib)
	r := newRig(b, 3*size)
	p := writePartition(b, r.root, "events", 1, size)
	log, key := p.logs[0], r.s3.Bucket+"/segment.log"
	t := compare(b, *rounds,
		r.copyBy("tiercel", p, 1, p.warm),
		r.copyByPeer("mc", p, func() *exec.Cmd { return r.mc("cp", log, "store/"+key) }),
		r.copyByPeer("s5cmd", p, func() *exec.Cmd { return r.s5cmd("cp", log, "s3://"+key) }),
		r.copyByPeer("rclone", p, func() *exec.Cmd { return r.rclone("copyto", log, ":s3:"+key) }))
	for _, peer := range []string{"mc", "s5cmd", "rclone"} {
		t.ratio(speed, "tiercel", peer)
		t.ratio(cpuPerGiB, "tiercel", peer)
	}
}

// BenchmarkCopyTenfold copies segments of 2 and 20 GiB from the disk.
func BenchmarkCopyTenfold(b *testing.B) {
	size := scaled[int64](2 * gib)
	r := newRig(b, 22*size)
	small, large := writePartition(b, r.root, "small", 1, size), writePartition(b, r.root, "large", 1, 10*size)
	t := compare(b, min(*rounds, 3), r.copyBy("single", small, 1, small.evict), r.copyBy("tenfold", large, 1, large.evict))
	t.ratio(seconds, "tenfold", "single")
	t.ratio(peakRSS, "tenfold", "single")
}

// BenchmarkCopySmall copies 1,000 segments of 1 MiB and their indexes, 16 at once.
func BenchmarkCopySmall(b *testing.B) {
	count := scaled[int64](1000)
	r := newRig(b, 3*count*mib)
	p := writePartition(b, r.root, "events", count, mib)
	t := compare(b, *rounds,
		r.copyBy("tiercel", p, 16, p.warm),
		r.copyByPeer("s5cmd", p, func() *exec.Cmd {
			return r.s5cmd("--numworkers", "16", "cp", filepath.Join(p.dir, "0*"), "s3://"+r.s3.Bucket+"/")
		}))
	t.ratio(speed, "tiercel", "s5cmd")
}
