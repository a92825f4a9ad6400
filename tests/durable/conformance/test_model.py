"""Applies random operations to each store and to an in-memory model, and compares them after every step."""

import random

import pytest

from tests.durable.conformance.model import MAX_ATTEMPTS, Model, Timer
from tickwheel import GiveUp, Retry

TOPICS = ["t", "u", "v"]
KEYS = "abcd"
STEP_COUNT = 500


class Simulation:
    """Applies each operation to both `timers` and the topic's `Model`, and asserts that they return the same result."""

    def __init__(self, timers, seed):
        self.timers = timers
        self.models = {topic: Model() for topic in TOPICS}
        self.rng = random.Random(seed)
        self.deliveries = []  # every delivery claimed so far, including those whose lease has ended
        self.limited_claim_count = 0  # claims that had to divide their limit among several topics

    def run_step(self, step_index):
        """Return the topics that the step may have changed."""
        (topic,) = self.rng.choices(TOPICS, weights=[3, 2, 1])
        model = self.models[topic]
        key = self.rng.choice(KEYS)
        is_due = self.rng.random() < 0.8
        delay = 0 if is_due else "1d"
        sample = self.rng.random()
        if sample < 0.3:
            self.schedule_timer(topic, key, step_index, is_due, delay)
        elif sample < 0.36:
            assert self.timers.reset(topic, key, delay=delay) == model.reset(key, is_due)
        elif sample < 0.42:
            assert self.timers.cancel(topic, key) == model.cancel(key)
        elif sample < 0.46:
            assert self.timers.replay(topic) == model.replay()
        elif sample < 0.48:
            state = self.rng.choice(["pending", "dead", "running" if model.leases else "all"])
            assert self.timers.purge(topic, state) == model.purge(state)
        elif sample < 0.53:
            model.is_paused = self.rng.random() < 0.2
            (self.timers.pause if model.is_paused else self.timers.resume)(topic)
        elif sample < 0.7 or not self.deliveries:
            return self.claim_timers()
        else:
            topic = self.renew_or_end_lease(renewal_expires_immediately=is_due)
        return [topic]

    def schedule_timer(self, topic, key, payload, is_due, delay):
        is_repeat = self.rng.random() < 0.3
        replace = self.rng.random() < 0.8
        timing = {"every": "9d", "first": delay} if is_repeat else {"delay": delay}
        retry = Retry(MAX_ATTEMPTS, delay=0)
        record = self.timers.schedule(topic, payload, key=key, retry=retry, replace=replace, **timing)
        assert record.payload == self.models[topic].schedule(key, Timer(payload, is_due, is_repeat), replace)

    def claim_timers(self):
        topics = self.rng.sample(TOPICS, self.rng.choice([1, 2, 3, 3, 3]))
        limit = self.rng.choice([1, 2, 2, 3, 100])
        if any(self.models[topic].has_expired_lease() for topic in topics):
            limit = 100  # the model could not tell which expired leases a smaller claim ends
        due_keys = {topic: self.models[topic].start_claim() for topic in topics}
        due_count = sum(map(len, due_keys.values()))
        self.limited_claim_count += limit < due_count and sum(map(bool, due_keys.values())) > 1

        deliveries = self.timers.claim(topics if len(topics) > 1 else topics[0], limit=limit, lease="1h")
        assert len(deliveries) == min(limit, due_count)
        for delivery in deliveries:
            due_keys[delivery.topic].remove(delivery.key)
            timer = self.models[delivery.topic].lease(delivery.key, delivery.receipt)
            assert delivery.payload == timer.payload
            assert delivery.attempt == timer.attempt
        counts = {topic: sum(delivery.topic == topic for delivery in deliveries) for topic in topics}
        for topic in topics:
            assert not due_keys[topic] or counts[topic] >= max(counts.values()) - 1, "the limit was divided unevenly"
        self.deliveries += sorted(deliveries, key=lambda delivery: (delivery.topic, delivery.key))
        return topics

    def choose_delivery(self):
        """Usually one that holds its lease, and otherwise a recent one, which may be stale."""
        leased = [item for item in self.deliveries if self.models[item.topic].holds_lease(item.key, item.receipt)]
        return self.rng.choice(leased if self.rng.random() < 0.8 and leased else self.deliveries[-4:])

    def renew_or_end_lease(self, renewal_expires_immediately):
        """Return the lease's topic."""
        delivery = self.choose_delivery()
        model = self.models[delivery.topic]
        action = self.rng.choice(["ack", "fail", "fail", "give_up", "release", "renew"])
        match action:
            case "renew":
                stale_receipts = self.timers.renew(delivery, "1us" if renewal_expires_immediately else "1h")
                assert stale_receipts == model.renew(delivery.key, delivery.receipt, renewal_expires_immediately)
                return delivery.topic
            case "ack":
                stale_receipts = self.timers.ack(delivery)
            case "fail":
                stale_receipts = self.timers.fail(delivery, "no")
            case "give_up":
                stale_receipts = self.timers.fail(delivery, GiveUp())
            case "release":
                stale_receipts = self.timers.release(delivery)
        assert stale_receipts == model.end_lease(delivery.key, delivery.receipt, action)
        return delivery.topic

    def assert_records_match_model(self, topic):
        records = [(record.key, record.state, record.payload, record.attempt) for record in self.timers.list(topic)]
        assert sorted(records) == self.models[topic].list_records()

    def assert_stats_match_models(self):
        stats_by_topic = self.timers.stats()
        for topic, model in self.models.items():
            stats = stats_by_topic[topic]
            expected_states = [state for _, state, _, _ in model.list_records()]
            assert stats.pending == expected_states.count("pending")
            assert stats.running == expected_states.count("running")
            assert stats.dead == expected_states.count("dead")
            assert stats.paused == model.is_paused
            assert stats.claims == model.claim_count
            assert (stats.lateness > 0) == (model.claim_count > 0)


@pytest.fixture
def store(store):
    """`list` and `stats` query every shard after every step, so a cluster gets one for each node instead of 24."""
    return f"{store}&shards=3" if store.startswith("redis+cluster:") else store


@pytest.mark.parametrize(
    ("transport", "seed"), [("blocking", 0), ("asyncio", 1), pytest.param("blocking", 2, marks=pytest.mark.stress)]
)
def test_store_matches_the_model(timers, seed):
    simulation = Simulation(timers, seed)
    for step_index in range(STEP_COUNT):
        for topic in simulation.run_step(step_index):
            simulation.assert_records_match_model(topic)
        simulation.assert_stats_match_models()
    assert len(simulation.deliveries) > 40
    assert simulation.limited_claim_count > 0
