#!/usr/bin/env bash
# Runs franz-go's own integration tests against a sidecar's Kafka listener.
#
# Left out, because the listener refuses or does not offer what they test:
#   TestTxnEtl                                      transactions
#   TestShareGroup*, TestConsumeRegexShare*         share groups
#   Test848*                                        the newer consumer protocol
#   TestConsumeRegex                                the topic __consumer_offsets
#   TestSCRAMAuth*, TestOAuthAuth                   SASL
# The package's other tests need no broker.
set -euo pipefail
cd "$(dirname "$0")/.."
export AWS_EC2_METADATA_DISABLED=true

work=$(mktemp -d)
trap 'kill ${sidecar:-} 2>/dev/null; wait; rm -rf "$work"' EXIT
go build -o "$work/tiercel" ./cmd/tiercel
go test -c -o "$work/kgo.test" github.com/twmb/franz-go/pkg/kgo

"$work/tiercel" serve --set "data.dir=$work/data" --set listen=127.0.0.1:0 --set kafka.listen=127.0.0.1:0 2>"$work/log" &
sidecar=$!
until grep -q msg=serving "$work/log"; do
	kill -0 "$sidecar"
	sleep 0.1
done
address=$(sed -n 's/.*listening for Kafka clients" address=\([^ ]*\).*/\1/p' "$work/log")

tests='Group(ETL|Simple)|Issue.*|PauseIssue.*|Consume(TopicRetrieval.*|MaxDecompressBatchBytes)|Client_Produce.*'
tests+='|DirectPartitionPurge|AddRemovePartitions|Pooling|HookPollStart|PollWaitStateNoUnderflow|LookbackMilli'
tests+='|UnknownGroupOffsetFetchPinned|Ping'
KGO_SEEDS=$address KGO_TEST_RF=1 KGO_TEST_RECORDS=${RECORDS:-20000} KGO_LOG_LEVEL=none \
	"$work/kgo.test" -test.v -test.timeout 20m -test.run "^Test($tests)\$"
