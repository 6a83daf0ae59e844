"""The three kinds of panel that the dashboard is made of."""

from collections.abc import Mapping
from string import ascii_uppercase

from grafana_foundation_sdk.builders import common, prometheus, table, timeseries
from grafana_foundation_sdk.models.common import (
    DataSourceRef,
    LegendDisplayMode,
    LegendPlacement,
    SortOrder,
    StackingMode,
    TooltipDisplayMode,
    VisibilityMode,
)
from grafana_foundation_sdk.models.dashboard import DataTransformerConfig, DynamicConfigValue
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

SOURCE = DataSourceRef(type_val="prometheus", uid="${datasource}")
_LINE_COLORS = ("red", "text")


def lines(
    title: str, description: str, unit: str, queries: Mapping[str, str], width: int = 8
) -> timeseries.Panel:
    """`queries` are by legend."""
    legend = common.VizLegendOptions().show_legend(True).display_mode(LegendDisplayMode.LIST)
    tooltip = common.VizTooltipOptions().mode(TooltipDisplayMode.MULTI).sort(SortOrder.DESCENDING)
    targets = [
        _query(index, expression).range().legend_format(name)
        for index, (name, expression) in enumerate(queries.items())
    ]
    return (
        timeseries.Panel()
        .title(title)
        .description(description)
        .datasource(SOURCE)
        .targets(targets)
        .unit(unit)
        .axis_soft_min(0)
        .show_points(VisibilityMode.AUTO)
        .legend(legend.placement(LegendPlacement.BOTTOM))
        .tooltip(tooltip)
        .span(width)
        .height(8)
    )


def stack(
    title: str, description: str, parts: Mapping[str, str], against: Mapping[str, str], width: int
) -> timeseries.Panel:
    """Bytes that add up, with up to two dashed lines that aren't part of the sum."""
    panel = (
        lines(title, description, "bytes", {**parts, **against}, width)
        .stacking(common.StackingConfig().mode(StackingMode.NORMAL).group("A"))
        .fill_opacity(60)
        .show_points(VisibilityMode.NEVER)
        .height(11)
    )
    for index in range(len(against)):
        style = {
            "custom.stacking": {"mode": "none", "group": "A"},
            "custom.fillOpacity": 0,
            "custom.lineWidth": 2,
            "custom.lineStyle": {"fill": "dash", "dash": [10, 10]},
            "color": {"mode": "fixed", "fixedColor": _LINE_COLORS[index]},
        }
        properties = [DynamicConfigValue(key, value) for key, value in style.items()]
        panel.override_by_query(ascii_uppercase[len(parts) + index], properties)
    return panel


def listing(
    title: str,
    description: str,
    labels: str,
    columns: Mapping[str, str],
    height: int,
    width: int = 24,
    units: Mapping[str, str] | None = None,
) -> table.Panel:
    """A row for each value of `labels`, at the end of the time range, sorted by the first column.

    The columns are in bytes, unless they have `units`.

    Each row is one series of each column. `max` only drops its other labels, among them the
    metric's name, which would keep Grafana from merging the columns.
    """
    targets = [
        _query(index, f"max by ({labels}) ({expression})").instant().format(PromQueryFormat.TABLE)
        for index, expression in enumerate(columns.values())
    ]
    names = {f"Value #{ascii_uppercase[index]}": name for index, name in enumerate(columns)}
    layout = {
        "excludeByName": {"Time": True},
        "indexByName": {name: index for index, name in enumerate([*labels.split(", "), *names])},
        "renameByName": names,
    }
    panel = (
        table.Panel()
        .title(title)
        .description(description)
        .datasource(SOURCE)
        .targets(targets)
        .with_transformation(DataTransformerConfig("merge", options={}))
        .with_transformation(DataTransformerConfig("organize", options=layout))
        # As the panel's own unit, it would show version "1" as "1 B".
        .override_by_field_type("number", [DynamicConfigValue("unit", "bytes")])
        .sort_by([common.TableSortByFieldState().display_name(next(iter(columns))).desc(True)])
        .min_width(100)
        .filterable(True)
        .span(width)
        .height(height)
    )
    for name, unit in (units or {}).items():
        panel.override_by_name(name, [DynamicConfigValue("unit", unit)])
    return panel


def _query(index: int, expression: str) -> prometheus.Dataquery:
    return prometheus.Dataquery().ref_id(ascii_uppercase[index]).datasource(SOURCE).expr(expression)
