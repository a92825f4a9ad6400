"""Durations, instants, cron and backoff, checked against literal values."""

import math
import random
from datetime import UTC, datetime, timedelta, timezone
from fractions import Fraction
from zoneinfo import ZoneInfo

import pytest
from cronsim import CronSim
from hypothesis import given, settings
from hypothesis import strategies as st

from tickwheel import Retry
from tickwheel._time.cron import parse_cron
from tickwheel._time.durations import parse_duration_ns
from tickwheel._time.instants import parse_instant_ns, to_datetime
from tickwheel._time.retry import compute_retry_time_ns
from tickwheel._time.units import NEVER, NS_PER_SECOND

TEXTS_BY_SECONDS = {
    5400: ["5400", "1.5h", "1h30m", "1h 30min", "1H30M", " 90 Minutes\r\n", "PT1H30M", "pt1,5h", "1 hour, and 30 mins"],
    172800: ["2 days", "P2D", "2d", "+48hrs"],
    0.25: ["250ms", "250 MS", ".25", "250000us", "250000µs", "250000μs", "PT0.25S", "2.5e-1"],
    694861: ["1w1d1h1m1s", "P1W1DT1H1M1S"],
    -5: ["-5s", "-PT5S", "-5"],
}


@pytest.mark.parametrize(
    ("text", "seconds"), [(text, value) for value, texts in TEXTS_BY_SECONDS.items() for text in texts]
)
def test_common_duration_formats_are_parsed(text, seconds):
    assert parse_duration_ns(text) == seconds * NS_PER_SECOND


INVALID_TEXTS_BY_MESSAGE = {
    "ISO 8601": ["PT", "P", "P1S", "P12M4M", "P1DT", "PT1M1H"],
    "no fixed length": ["P1M", "P1Y", "2 months", "1y"],
    "could mean": ["1:30", "1M", " 5 M"],
    "numbers with units": ["", " ", "h", "1h30", "nan", "1,500ms", "1 500 s", "1h-30m", "--5", "1..5s", "1_000", "1h,"],
    "not a unit": ["3 fortnights"],
    "largest first": ["1m1m", "30s 1h"],
    "longer than": ["1" * 10**6],
}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        pytest.param(text, message, id=text[:20])
        for message, texts in INVALID_TEXTS_BY_MESSAGE.items()
        for text in texts
    ],
)
def test_invalid_duration_error_names_cause_and_value(text, message):
    with pytest.raises(ValueError, match=message) as raised:
        parse_duration_ns(text)
    assert len(text) > 20 or repr(text) in str(raised.value)


SECONDS_BY_UNIT = {
    "w": 604800,
    "d": 86400,
    "h": 3600,
    "m": 60,
    "s": 1,
    "ms": Fraction(1, 1000),
    "us": Fraction(1, 10**6),
}


def parse_with_reference_parser(text):
    """Sum the components of accepted text, in nanoseconds, without validation."""
    text = text.strip().lower()
    sign = -1 if text.startswith("-") else 1
    if text.lstrip("+-").startswith("p"):
        text = text.replace(",", ".")
    spaced_text = "".join(f" {symbol} " if symbol in "+-,pt" else symbol for symbol in text)
    for unit in "wdhs":
        spaced_text = spaced_text.replace(unit, unit + " ")
    total, number, unit = 0, "", ""
    for character in spaced_text + "0":
        if character in "0123456789." and unit:
            total, number, unit = total + Fraction(number) * SECONDS_BY_UNIT[unit], "", ""
        if character in "0123456789.":
            number += character
        elif character in "wdhmsu":
            unit += character
    return sign * (total or Fraction(number[:-1] or 0)) * NS_PER_SECOND


@pytest.mark.stress
@settings(max_examples=1500)
@given(st.lists(st.sampled_from([*"0159.,:- PTMH", *SECONDS_BY_UNIT, "30", "1.5"]), max_size=7).map("".join))
def test_accepted_durations_match_reference_parser(text):
    try:
        actual = parse_duration_ns(text)
    except ValueError:
        return
    assert abs(actual - max(min(parse_with_reference_parser(text), NEVER), -NEVER)) <= max(3, abs(actual) * 1e-15)


@pytest.mark.stress
@settings(max_examples=500)
@given(st.text())
def test_arbitrary_text_parses_or_raises_value_error(text):
    for parse in (parse_duration_ns, parse_instant_ns, lambda text: parse_cron(text, "UTC").get_next_occurrence_ns(0)):
        try:
            assert type(parse(text)) is int
        except ValueError:
            continue


@given(st.timedeltas(timedelta(0), timedelta(days=70_000)))
def test_timedelta_and_iso_text_convert_exactly(duration):
    expected = duration // timedelta.resolution * 1000
    assert parse_duration_ns(duration) == expected
    assert parse_duration_ns(f"P{duration.days}DT{duration.seconds}.{duration.microseconds:06}S") == expected


@pytest.mark.parametrize(
    ("value", "tz"),
    [
        ("2030-06-01T12:00:00Z", None),
        (" 2030-06-01t12:00z\n", None),
        ("2030-06-01 14:00 +02:00", None),
        ("2030-06-01 12:00:00 UTC", "Asia/Tokyo"),
        ("20300601T070000-0500", None),
        ("2030-06-01T11:59:59.999999001Z", None),
        ("2030-06-01 14:00", " europe/paris"),
        (datetime(2030, 6, 1, 13), timezone(timedelta(hours=1))),
    ],
)
def test_common_instant_formats_are_parsed(value, tz):
    assert to_datetime(parse_instant_ns(value, tz)) == datetime(2030, 6, 1, 12, tzinfo=UTC)


@pytest.mark.parametrize(
    ("value", "tz", "message"),
    [
        (datetime(2030, 1, 1), None, "no UTC offset"),
        ("2024-03-10T02:30", "America/New_York", "DST gap"),
        ("2024-11-03T01:30", "America/New_York", "DST fold"),
        ("01/02/2030", None, "not an ISO 8601 time"),
        ("2030-01-01T00:00", "../../etc/passwd", "not a known time zone"),
        (datetime.max, "Asia/Tokyo", "out of range"),
    ],
)
def test_invalid_instant_error_names_cause(value, tz, message):
    with pytest.raises(ValueError, match=message):
        parse_instant_ns(value, tz)


def list_occurrences(expression, tz, start, count):
    cron = parse_cron(expression, tz)
    occurrence_ns = parse_instant_ns(start + "Z")
    actual = []
    for _ in range(count):
        occurrence_ns = cron.get_next_occurrence_ns(occurrence_ns)
        actual.append(to_datetime(occurrence_ns).strftime("%m-%dT%H:%M:%S").removesuffix(":00"))
    return actual


@pytest.mark.parametrize(
    ("expression", "tz", "start", "expected"),
    [
        ("30 * * * *", "Europe/Helsinki", "2017-10-29T00:00", "10-29T00:30 10-29T01:30 10-29T02:30"),
        ("30 3 * * *", "Europe/Helsinki", "2017-10-28T12:00", "10-29T00:30 10-30T01:30"),
        ("30 3 * * *", "Europe/Helsinki", "2017-10-29T01:10", "10-30T01:30"),
        ("15 30 3 * * *", "Europe/Helsinki", "2017-10-28T12:00", "10-29T00:30:15 10-30T01:30:15"),
        ("*/30 3 29 10 *", "Europe/Helsinki", "2017-01-01T00:00", "10-29T00:00 10-29T00:30 10-29T01:00 10-29T01:30"),
        ("0 6 * * *", "America/New_York", "2024-03-09T00:00", "03-09T11:00 03-10T10:00 03-11T10:00"),
        ("15,45 2 * * *", "America/New_York", "2024-03-09T12:00", "03-10T07:00 03-11T06:15"),
        ("30 * * * *", "America/New_York", "2024-03-10T06:00", "03-10T06:30 03-10T07:30"),
        ("15 2 * * *", "Australia/Lord_Howe", "2024-10-05T00:00", "10-05T15:30 10-06T15:15"),
        ("45 1 * * *", "Australia/Lord_Howe", "2024-04-06T00:00", "04-06T14:45 04-07T15:15"),
        ("@daily", "America/Sao_Paulo", "2018-11-03T12:00", "11-04T03:00 11-05T02:00"),
        ("0 12 * * *", "Pacific/Apia", "2011-12-29T00:00", "12-29T22:00 12-30T10:00 12-30T22:00"),
        ("30 1 * * *", "Europe/Dublin", "2024-10-26T12:00", "10-27T00:30 10-28T01:30"),
        ("0 9 * * MON-fri", "Asia/Kathmandu", "2024-01-05T12:00", "01-08T03:15 01-09T03:15"),
        ("0 0 * * 0", "UTC", "2024-01-01T00:00", "01-07T00:00 01-14T00:00"),
        ("0 0 ? * 7", "UTC", "2024-01-01T00:00", "01-07T00:00 01-14T00:00"),
        ("0 0 13 * 5", "UTC", "2024-01-01T00:00", "01-05T00:00 01-12T00:00 01-13T00:00 01-19T00:00"),
        (" @Monthly\r\n", "utc", "2024-01-01T00:00", "02-01T00:00 03-01T00:00"),
        ("0 0 29 2 *", "UTC", "2024-03-01T00:00", "02-29T00:00"),
        ("0 9-9/2 * * *", "UTC", "2024-01-01T00:00", "01-01T09:00 01-02T09:00"),
    ],
)
def test_cron_yields_expected_occurrences(expression, tz, start, expected):
    assert list_occurrences(expression, tz, start, len(expected.split())) == expected.split()


def test_cron_matches_cronsim_across_dst_gap():
    rng, zone = random.Random(4), ZoneInfo("Europe/Berlin")
    choices = [
        ["*", "*/7", "5", "10-20/5,59"],
        ["*", "2", "*/5", "0,23"],
        ["*", "31", "*/2", "L"],
        ["*", "3,4"],
        ["*", "0"],
    ]
    for _ in range(300):
        expression = " ".join(map(rng.choice, choices))
        start = datetime(2024, 3, 30, tzinfo=UTC) + timedelta(seconds=rng.randrange(200_000))
        expected = next(CronSim(expression, start.astimezone(zone))).timestamp()
        actual_ns = parse_cron(expression, zone).get_next_occurrence_ns(parse_instant_ns(start))
        assert actual_ns == int(expected) * NS_PER_SECOND, (expression, start)


def test_cron_accepts_unhashable_timezone():
    class UnhashableZone(ZoneInfo):
        __hash__ = None

    assert list_occurrences("0 6 * * *", UnhashableZone("America/New_York"), "2024-03-09T00:00", 2) == [
        "03-09T11:00",
        "03-10T10:00",
    ]


@pytest.mark.parametrize(
    "expression", ["", "* * * *", "@reboot", "0 24 * * *", "0 0 31 2 *", "*/0 * * * *", "* " * 600]
)
def test_invalid_cron_is_rejected(expression):
    with pytest.raises(ValueError, match=r"^cron '"):
        parse_cron(expression, "UTC")


def test_default_backoff_doubles_to_three_hours_with_ten_percent_jitter():
    for attempt, delay_seconds in [(1, 1), (2, 2), (14, 8192), (15, 10800), (19, 10800)]:
        ratios = [
            compute_retry_time_ns(Retry(), attempt, OSError(), 0) / NS_PER_SECOND / delay_seconds for _ in range(300)
        ]
        assert 1 <= min(ratios) < 1.03 < 1.07 < max(ratios) <= 1.1
    assert compute_retry_time_ns(Retry(), 20, OSError(), 0) is None
    assert compute_retry_time_ns(Retry(10**9, jitter=0), 10**8, OSError(), 0) == 10800 * NS_PER_SECOND


@pytest.mark.parametrize("options", [{"max_attempts": 0}, {"factor": 0.5}, {"factor": math.nan}, {"delay": -1}])
def test_invalid_retry_options_are_rejected(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Retry(**options)
