"""On a made-up year. tests/peers has the real one."""

import numpy as np
import pytest

from refnet import forecasting
from refnet.datasets.electricity import Electricity
from tests.helpers import assert_close

HOURS = np.arange(8760)


def year(demand):
    day = HOURS // 24
    return Electricity(demand, 15 + np.sin(day), HOURS % 24, day % 7, 1 * (day % 7 < 5))


def test_the_months_do_not_overlap():
    def date(hour):
        return str(np.datetime64("2014-01-01T00") + np.timedelta64(int(hour), "h"))

    parts = forecasting.split(year(HOURS + 1.0))
    assert [(date(part.actual.min() - 1), date(part.actual.max() - 1)) for part in parts] == [
        ("2014-01-08T00", "2014-09-30T23"),
        ("2014-10-01T00", "2014-10-31T23"),
        ("2014-11-01T00", "2014-12-31T23"),
    ]
    assert [len(part.starts) for part in parts[1:]] == [31, 61]


def test_a_window_sees_the_demand_of_its_past_week_and_no_other(rng):
    demand = rng.uniform(3, 6, 8760)
    honest = forecasting.windows(year(demand), [1000])
    blinded = forecasting.windows(year(np.where(abs(HOURS - 915.5) < 84, demand, np.nan)), [1000])
    for got, expected in zip(blinded.inputs, honest.inputs, strict=True):
        assert np.array_equal(got, expected)
    assert_close(honest.in_gigawatts(honest.target[..., None]), demand[None, 1000:1024, None])


@pytest.mark.parametrize(
    ("starts", "kind", "message"),
    [
        ([167], ValueError, "holds 167; expected hours from 168 to 8736"),
        ([8737], ValueError, "holds 8737"),
        ([200.0], TypeError, "expected a list of whole hours"),
    ],
)
def test_a_window_must_lie_in_the_year(starts, kind, message):
    with pytest.raises(kind, match=message):
        forecasting.windows(year(HOURS + 1.0), starts)


def test_baselines_by_hand():
    data = year(HOURS // 168 * 10.0)  # 40 in the week to forecast
    assert_close(forecasting.same_hour_last_week(data, [700]), np.full((1, 24, 3), 30))
    assert_close(forecasting.four_week_quantiles(data, [700]), [[[3, 15, 27]] * 24])


def test_scores_by_hand():
    forecast, actual = [[1, 2, 3], [1, 2, 3]], [2.5, -7.5]
    pinball = np.array([0.1 * 1.5 + 0.9 * 8.5, 0.5 * 0.5 + 0.5 * 9.5, 0.1 * 0.5 + 0.1 * 10.5])
    assert_close(forecasting.q_risk(forecast, actual), 2 * pinball / 10)
    assert forecasting.coverage(forecast, actual) == 0.5
    with pytest.raises(ValueError, match=r"forecast has shape \(2, 3\); expected \(2, 1, 3\)"):
        forecasting.q_risk(forecast, [[1], [2]])


@pytest.mark.thorough
def test_a_daily_cycle_is_learned():
    training, october, _ = forecasting.split(year(4 + np.sin(2 * np.pi * HOURS / 24)))
    model, calls = forecasting.new_model(width=8), []
    losses = forecasting.fit(
        model, training, 30, batch_size=1, lr=0.1, after_step=lambda: calls.append(1)
    )
    assert len(losses) == len(calls) == 30
    constant = np.abs(october.actual - 4).mean() / 4
    assert forecasting.q_risk(forecasting.predict(model, october), october.actual)[1] < constant / 2
