package config

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
)

// Sources are where start-up settings come from. Set beats Environ, which beats
// File.
type Sources struct {
	File    string   // a Java properties file; "" for none
	Environ []string // as from os.Environ
	Set     []string // each key=value
}

// Static is the settings given at start-up. It never changes.
type Static struct {
	// given has each setting's start-up values, highest precedence first.
	given    map[*setting][]value
	defaults map[*setting]string
	config   Config
	warnings []string
	// kafkaKeys are the keys given that are settings of Kafka, but not of Tiercel.
	kafkaKeys []string
}

// value is what one source says about a setting.
type value struct {
	Synonym
	canonical string // in the setting's own unit
}

// assignment is a key and value that are not yet checked.
type assignment struct {
	key, text string
	origin    string // for messages: --set, the environment, or a file and line
	envName   string
}

// notSettings are the prefixes of variables that the CLI and the tests read.
var notSettings = []string{"TIERCEL_SERVER=", "TIERCEL_CLI_", "TIERCEL_TEST_"}

// Load reads and checks the settings, and reports every bad one. It creates
// nothing on disk.
func Load(sources Sources) (*Static, error) {
	layers, err := sources.read()
	if err != nil {
		return nil, err
	}
	s := &Static{given: map[*setting][]value{}, defaults: map[*setting]string{}}
	var problems []error
	for _, layer := range layers {
		problems = append(problems, s.addLayer(layer))
	}
	if err := errors.Join(problems...); err != nil {
		return nil, err
	}
	if err := s.fillDefaults(); err != nil {
		return nil, err
	}
	static := view{static: s}
	s.config = static.config()
	if err := errors.Join(checkTogether(s.config), static.checkRetention()); err != nil {
		return nil, err
	}
	if len(s.kafkaKeys) > 0 {
		s.warnings = append(s.warnings, describeKafkaKeys(slices.Compact(slices.Sorted(slices.Values(s.kafkaKeys)))))
	}
	if s.config.PprofEnable && s.config.MetricsListen == "" {
		s.warnings = append(s.warnings, "metrics.pprof.enable is ignored, since metrics.listen is off")
	}
	s.warnings = append(s.warnings, smallSegments("log.segment.bytes", s.config.TopicDefaults)...)
	return s, nil
}

// Config returns the settings without those altered at run time.
func (s *Static) Config() Config { return s.config }

// Warnings are about unknown keys, and values that are allowed but unwise.
func (s *Static) Warnings() []string { return slices.Clone(s.warnings) }

// read returns each source's assignments, in order of precedence.
func (sources Sources) read() ([][]assignment, error) {
	var set, environ, file []assignment
	for _, pair := range sources.Set {
		key, text, ok := strings.Cut(pair, "=")
		if !ok {
			return nil, invalidf("--set %.*q: want key=value", maxKeyBytes, pair)
		}
		set = append(set, assignment{key: strings.TrimSpace(key), text: text, origin: "--set"})
	}
	for _, pair := range sources.Environ {
		name, text, _ := strings.Cut(pair, "=")
		other := slices.ContainsFunc(notSettings, func(prefix string) bool { return strings.HasPrefix(pair, prefix) })
		if strings.HasPrefix(name, envPrefix) && !other {
			environ = append(environ, assignment{key: dotted(name), text: text, origin: "environment", envName: name})
		}
	}
	if sources.File != "" {
		entries, err := ReadProperties(sources.File)
		if err != nil {
			return nil, fmt.Errorf("reading settings: %w", err)
		}
		for _, e := range entries {
			file = append(file, assignment{key: e.Key, text: e.Value, origin: fmt.Sprintf("%s line %d", sources.File, e.Line)})
		}
	}
	return [][]assignment{set, environ, file}, nil
}

// addLayer adds a source of lower precedence than those before it. Within a source, the last of a repeated key wins,
// and a setting's main key wins over its alternative keys.
func (s *Static) addLayer(layer []assignment) error {
	var problems []error
	last := map[string]assignment{}
	for _, a := range layer {
		if byKey[a.key] == nil {
			problems = append(problems, s.unknown(a))
		}
		last[a.key] = a
	}
	for _, row := range settings {
		for _, name := range append([]alternative{{row.key, 1}}, row.also...) {
			a, ok := last[name.key]
			if !ok {
				continue
			}
			v, err := row.parseAs(name, a.text)
			stronger := s.given[row]
			switch {
			case err == nil:
				if len(stronger) > 0 && stronger[0].Name != v.Name {
					s.warnings = append(s.warnings, fmt.Sprintf("%s: %s is ignored, since %s is set", a.origin, v.Name, stronger[0].Name))
				}
				s.given[row] = append(stronger, v)
			case len(stronger) > 0:
				s.warnings = append(s.warnings, fmt.Sprintf("%s: overridden, but invalid: %v", a.origin, err))
			case a.envName != "":
				problems = append(problems, fmt.Errorf("%s: %w", envName(a.key), err))
			default:
				problems = append(problems, fmt.Errorf("%s: %w", a.origin, err))
			}
		}
	}
	return errors.Join(problems...)
}

// unknown warns of a key, or refuses it if a typo there could send data to the
// wrong place.
func (s *Static) unknown(a assignment) error {
	if asksForCompaction(a.key, a.text) {
		s.warnings = append(s.warnings, a.origin+": "+describeCompaction(a.key))
		return nil
	}
	if isKafkaKey(a.key) {
		s.kafkaKeys = append(s.kafkaKeys, a.key)
		return nil
	}
	name, suggestion := a.key, nearest(a.key, byKey)
	if a.envName != "" {
		name, suggestion = a.envName, envName(suggestion)
	}
	message := a.origin + ": " + describeUnknown(name, suggestion)
	key := dotted(a.key)
	if !strings.HasPrefix(key, "store.") && key != "store" {
		s.warnings = append(s.warnings, message)
		return nil
	}
	if strings.Contains(key, "access") || strings.Contains(key, "secret") || strings.Contains(key, "password") {
		return invalidf("%s; %w", message, errCredentials)
	}
	return invalidf("%s", message)
}

// parseAs checks a start-up value that was given under one of the setting's keys.
func (s *setting) parseAs(name alternative, text string) (value, error) {
	f := s.field
	if name.unit != 1 {
		f = number("a whole number", f.minimum, math.MaxInt32, parseInteger, nil)
	}
	given, err := f.check(name.key, text, s.sensitive)
	v := value{Synonym{Name: name.key, Value: given, Source: SourceStatic}, given}
	if n, _ := parseInteger(given); name.unit != 1 && n > 0 {
		v.canonical = strconv.FormatInt(n*name.unit, 10)
	}
	return v, err
}

func (s *Static) fillDefaults() error {
	dataDir := byKey["data.dir"]
	absolute, err := parsePath(dataDir.def)
	if err != nil {
		return fmt.Errorf("data.dir: %w", err)
	}
	s.defaults[dataDir] = absolute
	inForce := view{static: s}.inForce(dataDir).canonical
	if strings.Contains(inForce, ",") && len(s.given[byKey["log.dirs"]]) == 0 {
		return invalidf("data.dir=%q: want one path; with a comma in it, log.dirs must be set too", inForce)
	}
	for _, row := range settings {
		if row != dataDir {
			s.defaults[row] = strings.Replace(row.def, inData, strings.TrimSuffix(inForce, "/"), 1)
		}
	}
	return nil
}
