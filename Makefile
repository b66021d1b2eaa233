# `make help` lists the targets.
SHELL := bash
.SHELLFLAGS := -eu -o pipefail -c
export PATH := $(PATH):$(CURDIR)/.tools/env/bin
export TIERCEL_TEST_SKIPS := $(CURDIR)/.tools/skipped.txt
# The linter's cache holds absolute paths, so it gives false findings when two checkouts share it.
export GOLANGCI_LINT_CACHE := $(CURDIR)/.tools/golangci-lint
# A release is built without cgo. Doing the same everywhere lets the linters, the tests
# and the image's build share compiled packages.
export CGO_ENABLED := 0

COMPOSE ?= docker compose

# `make test` must fit in 25 minutes on two cores, so it leaves these to `make test-slow`.
SLOW := ^Test(Large(Listings|64GiB|Rollback|2000Partitions|EveryStep|PartitionIsCheap)
SLOW := $(SLOW)|Kafka(TiersAOnce|WritesWhat|OpensWhat|SurvivesLosing|DirectoriesAre|DeletesLeave))
LARGE_PACKAGES = $(shell grep -rl --include='*_test.go' '^func TestLarge' . | xargs -n1 dirname | sort -u)

.PHONY: help build image plugin lint generate
.PHONY: test test-quick test-large test-deploy test-kafka test-kafka-all test-seaweedfs test-compose
.PHONY: test-race test-slow test-scale test-model test-clients test-producers test-drill test-aiven test-tier soak

help: ## List the targets
	@grep -hE '^[a-z-]+:.*##' $(MAKEFILE_LIST) | sed -E 's/:.*## /\t/' | expand -t 18

build: ## Build bin/tiercel
	go build -o bin/tiercel ./cmd/tiercel

image: ## Build the container image; takes IMAGE and VERSION
	docker build --tag $(or $(IMAGE),tiercel) \
		--build-arg VERSION=$(or $(VERSION),$$(git describe --tags --match 'v*' --always --dirty)) .

test: ## Run the tests that CI runs, and list those that this machine cannot
	@mkdir -p .tools && : > "$$TIERCEL_TEST_SKIPS"
	@$(MAKE) --no-print-directory test-quick test-large test-deploy test-kafka
	@if [ -s "$$TIERCEL_TEST_SKIPS" ]; then \
		printf '\n!!! SKIPPED, AND SO NOT TESTED:\n'; sort -u "$$TIERCEL_TEST_SKIPS"; \
	fi

# Go's test cache cannot see the programs that a test builds and runs, so every target has -count=1.
test-quick: ## Run the quick tests
	go test -count=1 -short ./...

test-race: ## Run the quick tests with the race detector, which needs a C compiler
	CGO_ENABLED=1 go test -race -count=1 -short -timeout 30m ./...

test-slow: ## Run the large tests and the tests with brokers that `make test` leaves out
	go test -count=1 -p 1 -timeout 30m -run '$(SLOW)' $(LARGE_PACKAGES) ./integration/kafka

test-large: ## Run the tests that write gigabytes (20 GiB of free disk)
	go test -count=1 -p 1 -timeout 20m -run '^TestLarge' -skip '$(SLOW)' $(LARGE_PACKAGES)

test-deploy: ## Run the image's build steps, and check the manifests against Kubernetes' schema
	go -C integration/deploy test -count=1 ./...

test-kafka: ## Run the plugin's tests, and those with real brokers of one Kafka version
	$(if $(shell command -v mvn),mvn -B -q -f plugin package)
	go test -count=1 -timeout 30m -run '^TestKafka' -skip '$(SLOW)' ./integration/kafka

test-kafka-all: ## Run all of them with Kafka 3.9, 4.0 and 4.4, and with mixed clusters
	TIERCEL_TEST_KAFKA=all go test -count=1 -timeout 60m -run '^TestKafka' ./integration/kafka

test-clients: ## Read a killed broker's topic from the listener with real clients
	scripts/clients.sh
	go test -count=1 -timeout 30m -run '^TestClients' ./integration/kafka

test-producers: ## Write with Kafka's tools and real clients, one segment past 4 GiB included (15 GiB of free disk)
	scripts/clients.sh
	go test -count=1 -timeout 40m -run '^TestProducers' ./integration/kafka
	scripts/franz-go.sh

test-drill: ## Lose a cluster of two brokers, and recover it by the manual's commands
	go test -count=1 -timeout 30m -run '^TestDrill' ./integration/kafka

test-aiven: ## Tier with Aiven's plugin on a real broker, and switch to Tiercel's
	go test -count=1 -timeout 30m -run '^TestAiven' ./integration/kafka

test-seaweedfs: ## Run the store conformance suite on SeaweedFS
	TIERCEL_TEST_SEAWEEDFS=1 go test -count=1 -run SeaweedFS ./store ./internal/storeclient

test-compose: ## Run the suite against the MinIO of integration/docker-compose.yml
	trap '$(COMPOSE) -f integration/docker-compose.yml down --volumes' EXIT; \
	$(COMPOSE) -f integration/docker-compose.yml up --build --detach --wait; \
	TIERCEL_TEST_S3_ENDPOINT=http://127.0.0.1:$${MINIO_PORT:-9000} \
	TIERCEL_TEST_S3_ACCESS_KEY=tiercel TIERCEL_TEST_S3_SECRET_KEY=tiercel-secret $(MAKE) test

test-scale: ## Count the requests that reading a partition of 10,000 segments takes
	TIERCEL_TEST_SCALE=1 go test -count=1 -v -timeout 30m -run '^TestLargePartitionIsCheap' ./internal/sidecar
	go test -count=1 -v -timeout 30m -run '^TestRequestsDoNotGrow' ./internal/hosted -tail.partitions=5000

test-model: ## Run 100,000 schedules of the model of hosted logs; takes SCHEDULES
	go test -count=1 -v -timeout 60m -run '^TestModel' ./internal/hosted -model.schedules=$(or $(SCHEDULES),100000)

test-tier: ## Run the model of three replicas, and tier a segment past 4 GiB (18 GiB of free disk); takes SEEDS
	TIERCEL_TEST_TIER=1 go test -count=1 -v -timeout 60m -run '^(TestModel|TestSegmentPast4GiB)$$' ./tier -model.seeds=$(or $(SEEDS),200)

soak: ## Kill a busy sidecar 200 times behind a faulty store, and 1,000 times with lost disks
	TIERCEL_SOAK_KILLS=200 go test -count=1 -v -timeout 60m -run '^TestLargeSoak$$' ./integration/soak
	TIERCEL_SOAK_KILLS=1000 go test -count=1 -v -timeout 60m -run '^TestLargeSoakWithLostDisks' ./integration/soak

.PHONY: bench bench-sidecar bench-localog bench-kafka bench-listener

BENCH := go test -run '^$$' -timeout 90m

bench: ## Measure everything beside its peers (two hours, 50 GiB of free disk)
	@$(MAKE) --no-print-directory -j1 bench-sidecar bench-localog bench-kafka bench-listener

bench-sidecar: ## Measure copies and fetches; takes ROWS, SCALE and ROUNDS
	$(BENCH) -benchtime 1x -bench '$(or $(ROWS),.)' ./integration/bench -scale $(or $(SCALE),1) -rounds $(or $(ROUNDS),5)

bench-localog: ## Measure the local log
	$(BENCH) -benchtime 5x -bench 'DD|GroupCommit|RollLatency' ./localog
	$(BENCH) -benchtime 1x -bench 'AfterKill|SegmentSizes' ./localog

bench-kafka: ## Measure against Kafka's own log, and through a broker
	$(BENCH) -benchtime 1x -bench Kafka ./integration/kafka

bench-listener: ## Measure the Kafka listener against a broker; takes ROWS and SCALE
	$(BENCH) -benchtime 1x -bench 'Listener$(ROWS)' ./integration/kafka -scale $(or $(SCALE),1)

plugin: ## Build plugin/target/tiercel-kafka.jar
	mvn -B -q -f plugin package

.PHONY: dist api-baseline fixtures

dist: ## Build a release into dist/; takes VERSION and PLATFORMS
	scripts/dist.sh

api-baseline: ## Record the present gRPC and Go API, flags, settings, JSON and metrics as released
	scripts/api.sh write
	go test -count=1 -run '^TestReleased.*Remain$$|^TestMetricsFollowTheWork$$' ./integration/release -write-names

fixtures: ## Write the stored-format fixtures of a release: make fixtures VERSION=v1.2.3
	go test -count=1 -run '^Test(Large)?Fixtures' ./integration/release \
		-write-fixtures=$(or $(VERSION),$(error name the release with VERSION))

generate: ## Regenerate the code and descriptors of proto/
	buf format --write
	buf generate
	buf build --as-file-descriptor-set --output internal/grpcapi/api.binpb

lint: ## Run the linters, and check that generated files are current
	go vet ./...
	golangci-lint run
	go test -count=1 -run '^TestImportsFollow' ./integration
	cd integration/deploy && golangci-lint run && go mod tidy -diff
	cd integration/clients && golangci-lint run && go mod tidy -diff
	buf lint
	mvn -B -q -f plugin spotless:check
	mvn -B -q -f integration/kafka/java spotless:check
	scripts/api.sh check
	git ls-files -z '.ci/*' '*.sh' | xargs -0 shellcheck
	$(MAKE) --no-print-directory generate
	git diff --exit-code -- proto internal/grpcapi/api.binpb
	go mod tidy -diff
