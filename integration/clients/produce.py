"""Produces each line of its input with one of Python's Kafka libraries: produce.py LIBRARY ADDRESS TOPIC CODEC."""

import asyncio
import sys

library, address, topic, codec = sys.argv[1:]
values = sys.stdin.buffer.read().splitlines()
python_settings = {"bootstrap_servers": address, "compression_type": None if codec == "none" else codec}


def confluent_kafka() -> None:
    from confluent_kafka import Producer

    producer = Producer({"bootstrap.servers": address, "enable.idempotence": True, "compression.codec": codec})
    for value in values:
        producer.produce(topic, value)
    sys.exit(producer.flush(60))


def kafka_python() -> None:
    from kafka import KafkaProducer

    producer = KafkaProducer(**python_settings)
    for sent in [producer.send(topic, value) for value in values]:
        sent.get(60)
    producer.close()


async def aiokafka() -> None:
    from aiokafka import AIOKafkaProducer

    async with AIOKafkaProducer(enable_idempotence=True, **python_settings) as producer:
        await asyncio.gather(*[await producer.send(topic, value) for value in values])


{
    "confluent-kafka": confluent_kafka,
    "kafka-python": kafka_python,
    "aiokafka": lambda: asyncio.run(aiokafka()),
}[library]()
