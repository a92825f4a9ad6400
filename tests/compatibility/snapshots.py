"""Reads a store into JSON values, the same way when a fixture is written and when it is checked."""

import msgspec

# Declaring these again must change nothing, which pins the stored hash of each kind of schedule.
REPEAT_DECLARATIONS = [
    {"key": "every", "every": "1h"},
    {"key": "fractional", "every": 1234.567891},
    {"key": "first", "every": "1d", "first": "36500d"},
    {"key": "aligned", "every": "15m", "align": True},
    {"key": "fixed delay", "every": "90s", "fixed_delay": True},
    {"key": "jitter", "every": "1h", "jitter": "10m", "on_missed": "skip"},
    {"key": "cron", "cron": "0 9 * * mon-fri", "tz": "Europe/Paris", "on_missed": "all"},
    {"key": "cron with seconds", "cron": "30 0 9 L * *", "jitter": "5s"},
    {"key": "cron macro", "cron": "@yearly", "payload": [1], "retry": {"max_attempts": 2}},
]


def read_store(timers):
    """Every record and counter. `overdue` is left out, because it depends on the current time."""
    stats = msgspec.to_builtins(dict(timers.stats()))
    for counters in stats.values():
        del counters["overdue"]
    records = [record for topic in stats for record in timers.list(topic)]
    records.sort(key=lambda record: (record.topic, record.key, record.state))
    return {"stats": stats, "records": msgspec.to_builtins(records)}


def claim_due_timers(timers):
    """The deliveries of the `due.*` topics, without their receipts, which are random."""
    deliveries = [each for topic in timers.stats() if topic.startswith("due.") for each in timers.claim(topic)]
    deliveries.sort(key=lambda delivery: (delivery.topic, delivery.key))
    return [msgspec.to_builtins(delivery) | {"receipt": ""} for delivery in deliveries]


def dump_redis(client):
    """The commands that recreate each key without a TTL, as Latin-1 text. Unlike DUMP, they load on any version."""
    commands = []
    for key in sorted(client.keys()):
        if client.ttl(key) >= 0:
            continue
        if client.type(key) == b"string":
            commands.append([b"SET", key, client.get(key)])
        elif client.type(key) == b"hash":
            commands += [[b"HSET", key, *item] for item in sorted(client.hgetall(key).items())]
        else:
            members = client.zrange(key, 0, -1, withscores=True)
            commands += [[b"ZADD", key, b"%d" % score, member] for member, score in members]
    return [[argument.decode("latin-1") for argument in command] for command in commands]


def load_redis(client, commands):
    for command in commands:
        client.execute_command(*[argument.encode("latin-1") for argument in command])
