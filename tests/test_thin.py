from hypothesis import given
from hypothesis import strategies as st

from nbgpu.analysis.thin import Thinner
from nbgpu.model.recording import Series
from nbgpu.model.records import SeriesHead


@given(
    st.lists(st.lists(st.tuples(st.floats(0, 50), st.floats(0, 100)), min_size=1, max_size=60), min_size=1, max_size=8)
)
def test_thinning_keeps_the_peak_the_trough_and_the_ends_as_a_series_grows(batches):
    series = Series(SeriesHead(0, "gpu_util", "%", "device"))
    thinner = Thinner(series, 20)
    for batch in batches:
        for step, value in batch:
            series.t.append(step + (series.t[-1] if series else 0))
            series.v.append(value)
        x, y = thinner.points()
        assert len(x) <= 20
        assert x == sorted(x)
        assert (max(y), min(y), x[0], x[-1]) == (max(series.v), min(series.v), series.t[0], series.t[-1])
