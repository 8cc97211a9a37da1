"""The chart of accuracy against radius, laid out in SVG coordinates."""

from dataclasses import dataclass

from deepwitness.reports.region_text import RegionText

LEFT, RIGHT, TOP, BOTTOM = 52, 540, 12, 232
"""The edges of the plotting area."""


@dataclass(frozen=True)
class RadiusChart:
    series: dict[str, list[tuple[float, float]]]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    frame: tuple[int, int, int] = LEFT, RIGHT, BOTTOM


def lay_out(
    curve: list[list[float]], inputs: int, series: list[str], region: RegionText
) -> RadiusChart | None:
    """Return the chart, or None if the radius is 0.

    Each row of the `curve` holds a radius, and then a number of inputs for each of the `series`.
    """
    if len(curve) < 2 or not curve[-1][0]:
        return None

    def x(radius: float) -> float:
        return round(LEFT + radius / curve[-1][0] * (RIGHT - LEFT), 1)

    def y(share: float) -> float:
        return round(BOTTOM - share * (BOTTOM - TOP), 1)

    # Counting from the end makes sure that the largest radius has a label.
    labelled = curve[::-2] if len(curve) > 5 else curve
    return RadiusChart(
        series={
            name: [(x(row[0]), y(row[column] / inputs)) for row in curve]
            for column, name in enumerate(series, start=1)
        },
        x_ticks=[(x(row[0]), region.distance(row[0])) for row in labelled],
        y_ticks=[(y(percent / 100), f"{percent} %") for percent in range(0, 101, 25)],
    )
