"""Forecasts that need no training. Each gives (windows, 24, quantiles) in GW."""

import numpy as np
from numpy.typing import ArrayLike

from refnet.datasets.electricity import Electricity
from refnet.forecasting.data import WEEK, hours_to_forecast
from refnet.forecasting.scores import QUANTILES


def same_hour_last_week(data: Electricity, starts: ArrayLike) -> np.ndarray:
    """The one value serves for every quantile."""
    hours = hours_to_forecast("same_hour_last_week", data, starts, WEEK)
    return np.stack([data.demand[hours - WEEK]] * len(QUANTILES), axis=-1)


def four_week_quantiles(data: Electricity, starts: ArrayLike) -> np.ndarray:
    """The quantiles of the same hour in each of the last four weeks."""
    hours = hours_to_forecast("four_week_quantiles", data, starts, 4 * WEEK)
    weeks = [data.demand[hours - back * WEEK] for back in (1, 2, 3, 4)]
    return np.moveaxis(np.quantile(weeks, QUANTILES, axis=0), 0, -1)
