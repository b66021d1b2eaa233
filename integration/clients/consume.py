"""Prints a topic's records with one of Python's Kafka libraries. It is used as main.go describes."""

import asyncio
import signal
import sys
import threading

library, address, topic, isolation, group = sys.argv[1:]
stop = threading.Event()
signal.signal(signal.SIGTERM, lambda *_: stop.set())


def show(partition, offset, *fields):
    print(f"Partition:{partition}\tOffset:{offset}\t{fields}", flush=True)


def show_polled(polled):
    for records in polled.values():
        for r in records:
            show(r.partition, r.offset, r.timestamp, r.timestamp_type, r.key, r.value, r.headers)


def confluent_kafka():
    from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaException, TopicPartition

    consumer = Consumer({
        "bootstrap.servers": address,
        "group.id": group or "unused",
        "enable.auto.commit": bool(group),
        "auto.offset.reset": "earliest",
        "isolation.level": isolation,
        "check.crcs": True,
    })
    if group:
        consumer.subscribe([topic])
    else:
        partitions = consumer.list_topics(topic).topics[topic].partitions
        consumer.assign([TopicPartition(topic, p, OFFSET_BEGINNING) for p in partitions])
    while not stop.is_set():
        for m in consumer.consume(500, 0.2):
            if m.error():
                raise KafkaException(m.error())
            show(m.partition(), m.offset(), m.timestamp(), m.key(), m.value(), m.headers())
    consumer.close()


python_settings = {
    "bootstrap_servers": address,
    "group_id": group or None,
    "auto_offset_reset": "earliest",
    "isolation_level": isolation,
}


def kafka_python():
    from kafka import KafkaConsumer, TopicPartition

    consumer = KafkaConsumer(**python_settings)
    if group:
        consumer.subscribe([topic])
    else:
        consumer.assign([TopicPartition(topic, p) for p in consumer.partitions_for_topic(topic)])
    while not stop.is_set():
        show_polled(consumer.poll(200))
    consumer.close()


async def aiokafka():
    from aiokafka import AIOKafkaConsumer

    # Without a group, it assigns itself every partition.
    async with AIOKafkaConsumer(topic, **python_settings) as consumer:
        while not stop.is_set():
            show_polled(await consumer.getmany(timeout_ms=200))


{
    "confluent-kafka": confluent_kafka,
    "kafka-python": kafka_python,
    "aiokafka": lambda: asyncio.run(aiokafka()),
}[library]()
